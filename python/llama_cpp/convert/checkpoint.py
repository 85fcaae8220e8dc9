"""What an architecture describes its conversion with. Shapes are in NumPy order."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..architectures import ROPE_NONE, Edit
from ..constants import GGML_TYPE_MXFP4
from ..errors import ModelFileError, UnsupportedError
from ..fields import Fields
from ..hyperparams import LAYER_NORM_EPS_KEY, RMS_EPS_KEY, Hyperparams
from . import stacks
from .config import read_config, read_hyperparams
from .files import CONFIG, MODULES
from .names import bare_name
from .safetensors import StoredTensor, read_tensors

Floats: TypeAlias = NDArray[np.float32]

SLICE_VALUES = 1 << 20  # 4 MB as F32, so that a slice and its copies stay small
MAX_EXPERTS = 4096


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    slices: Callable[[], Iterator[Floats]]  # its rows, in order


@dataclass(frozen=True)
class PackedTensor:
    """One that is stored quantized, and keeps its format whatever type is asked for."""

    name: str
    shape: tuple[int, ...]
    type: int
    blocks: Callable[[], Iterator[NDArray[np.uint8]]]


class Checkpoint:
    """A transformers folder, and the GGUF keys and tensors that its architecture makes of it. A `TensorMap`.

    Only headers are read here, so a folder that does not fit its config fails before anything is written.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings, self.architecture = read_config(folder)
        self.config = Fields(self.settings, str(folder / CONFIG))  # sees later changes to `settings`
        self.keys: dict[str, Any] = {}  # without the architecture's prefix
        self.tensors: list[PlannedTensor | PackedTensor] = []
        self._unused: dict[str, StoredTensor] = {}  # by bare name
        for name, stored in read_tensors(folder).items():
            if (twin := self._unused.setdefault(bare_name(name), stored)) is not stored:
                raise ModelFileError(f"'{folder}' has one tensor twice, as '{twin.name}' and as '{name}'.")
        assert self.architecture.read_config and self.architecture.map_tensors
        hyperparams = self.architecture.read_config(self)
        self.n_vocab = hyperparams.n_vocab
        self.architecture.map_tensors(self, hyperparams)
        self.ignore("*.rotary_emb.inv_freq")  # older checkpoints store what RoPE computes
        if self._unused:
            raise UnsupportedError(
                f"'{folder}' has {len(self._unused)} tensor(s) that its architecture does not use, such as "
                f"'{min(each.name for each in self._unused.values())}'. "
                "Converting without them would give wrong answers."
            )

    # Settings

    def require(self, key: str, *supported: object, section: Fields | None = None) -> None:
        """Refuse a config whose `key`, if it has one, is none of `supported`."""
        value = (section or self.config).get(key)
        if value is not None and value not in supported:
            raise UnsupportedError(
                f"'{self.config.origin}' has {key} = {value!r:.80}, but only {supported[0]!r} is supported."
            )

    def assume(self, **defaults: object) -> None:
        """What transformers takes for the keys that are absent. A null is not absent."""
        self.settings |= {key: value for key, value in defaults.items() if key not in self.settings}

    def alias(self, **others: str) -> None:
        """For each usual key, the name that this family may give it."""
        self.settings |= {key: self.settings[other] for key, other in others.items() if other in self.config}

    def forget(self, *keys: str) -> None:
        """Usual keys that mean nothing in this family. transformers saves whatever it was given."""
        for key in keys:
            self.settings.pop(key, None)

    def read_hyperparams(
        self,
        *,
        has_window: bool = False,
        has_long_rope: bool = False,
        has_partial_rope: bool = False,
        layer_norm_eps: float | None = None,
    ) -> Hyperparams:
        """Carry over the usual sizes and RoPE settings. Without `layer_norm_eps`, norms are RMS norms."""
        hyperparams, factors = read_hyperparams(
            self.config,
            has_window=has_window,
            has_long_rope=has_long_rope,
            has_partial_rope=has_partial_rope,
            eps=layer_norm_eps,
        )
        eps_key = LAYER_NORM_EPS_KEY if layer_norm_eps else RMS_EPS_KEY
        self.keys |= hyperparams._to_keys(eps_key, has_rope=self.architecture.rope_type != ROPE_NONE)
        if not self.architecture.is_causal:
            self.keys["attention.causal"] = False
        for name, values in factors.items():
            self.add(name, values)
        return replace(hyperparams, _keys=Fields(self.keys, self.config.origin))

    def read_experts(self, n_experts: int, usual_n_used: int) -> None:
        if n_experts > MAX_EXPERTS:
            raise UnsupportedError(
                f"'{self.config.origin}' has {n_experts:,} experts. The limit is {MAX_EXPERTS:,}."
            )
        self.keys["expert_count"] = n_experts
        self.keys["expert_used_count"] = self.config.count(
            "num_experts_per_tok", usual_n_used, most=n_experts
        )

    def read_window_layers(self, usual: list[bool]) -> None:
        """Carry over which layers have the window. llama.cpp reads only a period, so that comes first."""
        flags = self.layers_of_kind("sliding_attention", usual)
        self.keys["attention.sliding_window_pattern"] = self.period(flags) or flags

    def layers_of_kind(self, kind: str, usual: list[bool]) -> list[bool]:
        """For each layer, whether it is of this kind. The others must have full attention."""
        kinds, n = ("full_attention", kind), len(usual)
        stated = self.config.checked(
            "layer_types",
            [kinds[flag] for flag in usual],
            lambda v: isinstance(v, list) and len(v) == n and all(each in kinds for each in v),
            f"one of {kinds} for each layer",
        )
        return [each == kind for each in stated]

    @staticmethod
    def period(flags: list[bool]) -> int | None:
        """n, if all flags are set but each nth."""
        n = [*flags, False].index(False) + 1
        return n if flags == [(i + 1) % n > 0 for i in range(len(flags))] else None

    # Tensors

    def add(self, name: str, values: Floats) -> None:
        """A weight that is computed from the config."""
        self.tensors.append(PlannedTensor(f"{name}.weight", values.shape, [values].__iter__))

    def copy(
        self,
        name: str,
        source: str,
        *shape: int,
        edit: Edit | None = None,
        group: int = 1,
        order: Sequence[range] = (),
        columns: Sequence[range] = (),
        transposed: bool = False,
    ) -> None:
        order = order or [range(shape[0])]
        stored = self._take(f"{source}.weight", shape[::-1] if transposed else shape)
        if transposed:
            self.tensors.append(PlannedTensor(f"{name}.weight", shape, lambda: _columns(stored)))
        else:
            self._plan(f"{name}.weight", shape, [(stored, rows) for rows in order], edit, group, columns)
        if bare_name(f"{source}.bias") in self._unused:
            bias = self._take(f"{source}.bias", shape[:1])
            self._plan(f"{name}.bias", shape[:1], [(bias, rows) for rows in order], edit, group)

    def parameter(
        self, name: str, source: str, *shape: int, edit: Edit | None = None, order: Sequence[range] = ()
    ) -> None:
        squeezed = (shape[0], *(size for size in shape[1:] if size > 1))
        stored = replace(self._take(source, shape), shape=squeezed)
        self._plan(name, squeezed, [(stored, rows) for rows in order or [range(shape[0])]], edit)

    def experts(self, block: str, source: str, n_experts: int, d_ff: int, d: int) -> None:
        """A checkpoint has a module for each expert, or two stacks with each gate above its up matrix."""
        shapes = {"gate": (d_ff, d), "up": (d_ff, d), "down": (d, d_ff)}
        parts: dict[str, list[tuple[StoredTensor, range]]] = {}
        if bare_name(f"{source}.gate_up_proj") in self._unused:
            both = _as_matrix(self._take(f"{source}.gate_up_proj", (n_experts, 2 * d_ff, d)))
            halves = [(both, range(i * d_ff, (i + 1) * d_ff)) for i in range(2 * n_experts)]
            down = _as_matrix(self._take(f"{source}.down_proj", (n_experts, d, d_ff)))
            parts = {"gate": halves[::2], "up": halves[1::2], "down": [(down, range(n_experts * d))]}
        else:
            modules = (
                ("w1", "w3", "w2") if self.has(f"{source}.0.w1") else [f"{part}_proj" for part in shapes]
            )
            for (part, shape), module in zip(shapes.items(), modules, strict=True):
                names = [f"{source}.{i}.{module}.weight" for i in range(n_experts)]
                parts[part] = [(self._take(name, shape), range(shape[0])) for name in names]
        for part, shape in shapes.items():
            self._plan(f"{block}.ffn_{part}_exps.weight", (n_experts, *shape), parts[part])

    def interleaved_experts(self, block: str, source: str, n_experts: int, d_ff: int, d: int) -> None:
        """The matrices are MXFP4 blocks with their scales, or floats with a column for each output."""
        for part, module, outputs, n_out, n_in in (
            ("gate", "gate_up_proj", slice(0, None, 2), 2 * d_ff, d),
            ("up", "gate_up_proj", slice(1, None, 2), 2 * d_ff, d),
            ("down", "down_proj", slice(None), d, d_ff),
        ):
            name, stem = f"{block}.ffn_{part}_exps", f"{source}.{module}"
            shape = (n_experts, len(range(n_out)[outputs]), n_in)
            if bare_name(f"{stem}_blocks") in self._unused:
                n_blocks = stacks.count_blocks(n_in, self.config.origin)
                codes = self._find(
                    f"{stem}_blocks", (n_experts, n_out, n_blocks, stacks.CODE_BYTES), packed=True
                )
                scales = self._find(f"{stem}_scales", (n_experts, n_out, n_blocks), packed=True)
                blocks = partial(stacks.mxfp4_rows, codes, scales, outputs)
                self.tensors.append(PackedTensor(f"{name}.weight", shape, GGML_TYPE_MXFP4, blocks))
            else:
                matrices = partial(stacks.transposed, self._find(stem, (n_experts, n_in, n_out)), outputs)
                self.tensors.append(PlannedTensor(f"{name}.weight", shape, matrices))
            biases = partial(stacks.biases, self._find(f"{stem}_bias", (n_experts, n_out)), outputs)
            self.tensors.append(PlannedTensor(f"{name}.bias", shape[:2], biases))
        for module in ("gate_up_proj", "down_proj"):
            stem = bare_name(f"{source}.{module}")
            forms = ("_blocks", "_scales") if f"{stem}_blocks" in self._unused else ("",)
            self.ignore(*(stem + suffix for suffix in (*forms, "_bias")))

    def embedding_and_output(self, embedding: str, output: str, *shape: int) -> None:
        """A checkpoint that ties the two may store the matrix under either name, or under both."""
        stored = [source for source in (embedding, output) if self.has(source)]
        if self.config.flag("tie_word_embeddings", False) and len(stored) == 1:
            self.copy("token_embd", stored[0], *shape)
        else:
            self.copy("token_embd", embedding, *shape)
            # A model for embeddings is saved without its head.
            if output in stored or not (self.folder / MODULES).exists():
                self.copy("output", output, *shape)

    def drop_rows(self, source: str, n_dropped: int, *shape: int) -> None:
        """From now on the module's weight, which has this shape, lacks its first rows."""
        stored = self._take(f"{source}.weight", shape)
        n_bytes = stored.n_bytes // shape[0] * n_dropped
        self._unused[bare_name(stored.name)] = replace(
            stored,
            shape=(shape[0] - n_dropped, *shape[1:]),
            offset=stored.offset + n_bytes,
            n_bytes=stored.n_bytes - n_bytes,
        )

    def has(self, source: str) -> bool:
        return bare_name(f"{source}.weight") in self._unused

    def ignore(self, *patterns: str) -> None:
        for name in [name for name in self._unused if any(fnmatchcase(name, each) for each in patterns)]:
            del self._unused[name]

    def _take(self, source: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._find(source, shape)
        del self._unused[bare_name(source)]
        return stored

    def _find(self, source: str, shape: tuple[int, ...], *, packed: bool = False) -> StoredTensor:
        stored = self._unused.get(bare_name(source))
        if stored is None:
            raise ModelFileError(f"'{self.folder}' lacks the tensor '{source}' of shape {shape}.")
        (stored.require_bytes if packed else stored.require_float)()
        if stored.shape != shape:
            raise ModelFileError(
                f"'{stored.path}' does not fit its config.json: the tensor '{stored.name}' has shape "
                f"{stored.shape}, but {shape} is needed."
            )
        return stored

    def _plan(
        self,
        name: str,
        shape: tuple[int, ...],
        parts: list[tuple[StoredTensor, range]],
        edit: Edit | None = None,
        group: int = 1,
        columns: Sequence[range] = (),
    ) -> None:
        def slices() -> Iterator[Floats]:
            picked = [column for part in columns for column in part]
            for stored, wanted in parts:
                step = group * max(1, SLICE_VALUES // (group * math.prod(stored.shape[1:])))
                for start in wanted[::step]:
                    rows = stored.rows(start, min(start + step, wanted.stop))
                    rows = rows[:, picked] if picked else rows
                    yield rows if edit is None else edit(rows)

        self.tensors.append(PlannedTensor(name, shape, slices))


def _as_matrix(stored: StoredTensor) -> StoredTensor:
    return replace(stored, shape=(math.prod(stored.shape[:-1]), stored.shape[-1]))


def _columns(stored: StoredTensor) -> Iterator[Floats]:
    """The rows of the transpose. The matrix is read once for each slice of them, to keep memory small."""
    height, width = stored.shape
    n_rows, n_columns = max(1, SLICE_VALUES // width), max(1, SLICE_VALUES // height)
    for first in range(0, width, n_columns):
        band = np.empty((min(n_columns, width - first), height), np.float32)
        for start in range(0, height, n_rows):
            rows = stored.rows(start, min(start + n_rows, height))
            band[:, start : start + n_rows] = rows[:, first : first + n_columns].T
        yield band
