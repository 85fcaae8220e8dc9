"""Which stored rows make each GGUF tensor. Shapes are in NumPy order."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..architectures import Edit
from ..constants import GGML_TYPE_MXFP4
from ..errors import ModelFileError, UnsupportedError
from ..fields import Fields
from . import stacks
from .files import MODULES
from .names import bare_name
from .safetensors import StoredTensor, read_tensors

Floats: TypeAlias = NDArray[np.float32]

SLICE_VALUES = 1 << 20  # 4 MB as F32, so that a slice and its copies stay small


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


class TensorPlan:
    """The `TensorMap` of a conversion. It reads only headers, and leaves the values to the writer."""

    def __init__(self, folder: Path, config: Fields) -> None:
        self.folder, self.config = folder, config
        self.tensors: list[PlannedTensor | PackedTensor] = []
        self._unused: dict[str, StoredTensor] = {}  # by bare name
        for name, stored in read_tensors(folder).items():
            if (twin := self._unused.setdefault(bare_name(name), stored)) is not stored:
                raise ModelFileError(f"'{folder}' has one tensor twice, as '{twin.name}' and as '{name}'.")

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

    def pick_rows(self, name: str, n_rows: int, source: str, picked: list[int], *shape: int) -> None:
        """A matrix of some rows of the module's weight, and then zeros. The module can still be copied."""
        stored = self._find(f"{source}.weight", shape)

        def rows() -> Iterator[Floats]:
            matrix = np.zeros((n_rows, *shape[1:]), np.float32)
            matrix[: len(picked)] = [stored.rows(row, row + 1)[0] for row in picked]
            yield matrix

        self.tensors.append(PlannedTensor(f"{name}.weight", (n_rows, *shape[1:]), rows))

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

    def rename(self, source: str, other: str) -> None:
        """From now on the module's weight, if it is stored, is that of `other`."""
        if self.has(source):
            self._unused[bare_name(f"{other}.weight")] = self._unused.pop(bare_name(f"{source}.weight"))

    def has(self, source: str) -> bool:
        return bare_name(f"{source}.weight") in self._unused

    def ignore(self, *patterns: str) -> None:
        for name in [name for name in self._unused if any(fnmatchcase(name, each) for each in patterns)]:
            del self._unused[name]

    def require_all_used(self) -> None:
        if self._unused:
            raise UnsupportedError(
                f"'{self.folder}' has {len(self._unused)} tensor(s) that its architecture does not use, such "
                f"as '{min(each.name for each in self._unused.values())}'. "
                "Converting without them would give wrong answers."
            )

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
