"""PEFT's adapters: a folder with a config, and safetensors named after the modules of transformers."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from ..architectures import Edit, find_architecture
from ..convert import files
from ..convert.names import bare_name
from ..convert.safetensors import StoredTensor, read_header
from ..errors import ModelFileError, ModelNotFoundError, UnsupportedError
from ..gguf_file import EMBEDDING, OUTPUT, GGUFFile
from ..hyperparams import Hyperparams
from .fitting import Fitting
from .lora import Floats, Update
from .peft_config import PeftConfig

CONFIG, WEIGHTS = files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_COPY = re.compile(r"(?P<module>.+?)(?:\.base_layer)?\.weight")


class _Target(NamedTuple):
    name: str
    edit: Edit | None = None
    order: tuple[range, ...] = ()
    columns: tuple[range, ...] = ()


class _Targets:
    """The GGUF tensor of each module, as the model's architecture states it for conversion."""

    def __init__(self, model: GGUFFile) -> None:
        self._by_module: dict[str, _Target] = {}
        architecture = find_architecture(model.metadata.get("general.architecture"))
        self._experts: list[str] = []
        self._fixed: set[str] = set()
        self._ignored: list[str] = []
        self._is_causal = architecture.is_causal
        if architecture.map_tensors is None:
            raise UnsupportedError(
                f"The architecture {architecture.name!r} has no map of transformers' names, so "
                "PEFT's adapters cannot be applied. Use a GGUF adapter."
            )
        architecture.map_tensors(self, Hyperparams.from_file(model))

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
        self._by_module[bare_name(source)] = _Target(f"{name}.weight", edit, tuple(order), tuple(columns))

    def parameter(
        self, name: str, source: str, *shape: int, edit: Edit | None = None, order: Sequence[range] = ()
    ) -> None:
        self._fixed.add(bare_name(source).removesuffix(".weight"))

    def embedding_and_output(self, embedding: str, output: str, *shape: int) -> None:
        self._by_module |= {bare_name(embedding): _Target(EMBEDDING), bare_name(output): _Target(OUTPUT)}

    def experts(self, block: str, source: str, n_experts: int, d_ff: int, d: int) -> None:
        self._experts.append(f"{bare_name(source)}.")

    interleaved_experts = experts

    def has(self, source: str) -> bool:
        return False  # the forms differ only in their norms, which have no updates

    def ignore(self, *patterns: str) -> None:
        if self._is_causal:  # an encoder's ignored heads may be what its adapter was trained for
            self._ignored += patterns

    def is_left_out(self, name: str) -> bool:
        """Whether it is of a part that conversion drops, such as a vision tower, which text never meets."""
        return any(fnmatchcase(bare_name(name), pattern) for pattern in self._ignored)

    def find(self, module: str) -> _Target | None:
        if f"{bare_name(module)}.".startswith(tuple(self._experts)):
            raise UnsupportedError(
                f"The adapter updates '{module}', but experts cannot be adapted. "
                "Merge the adapter into its model with PEFT, and convert that."
            )
        if bare_name(module) in self._fixed:
            raise UnsupportedError(
                f"The adapter updates '{module}', which cannot be adapted. "
                "Merge the adapter into its model with PEFT, and convert that."
            )
        return self._by_module.get(bare_name(module))


def read_updates(weights: Path, model: GGUFFile) -> Iterator[Update]:
    _require_files(weights)
    config, fitting, targets = PeftConfig(weights.with_name(CONFIG)), Fitting(weights, model), _Targets(model)
    pairs: dict[_Target, tuple[str, dict[str, StoredTensor]]] = {}
    for tensor in read_header(weights):
        name = tensor.name.removeprefix("base_model.model.")
        if targets.is_left_out(name):
            continue
        match = _FACTOR.fullmatch(name) or _COPY.fullmatch(name)
        if match is None:
            raise UnsupportedError(
                f"'{weights}' has the tensor '{name}', which is not one of LoRA's matrices."
            )
        if (target := targets.find(match["module"])) is None:
            raise fitting.lacks(name)
        tensor.require_float()
        if match.re is _FACTOR:
            halves = pairs.setdefault(target, (match["module"], {}))[1]
            if halves.setdefault(match[2] or match[3], tensor) is not tensor:
                raise ModelFileError(f"'{weights}' is damaged: it has '{name}' under two names.")
        elif target.name in (EMBEDDING, OUTPUT):  # PEFT saves these whenever either has an update
            fitting.require_unchanged(name, target.name, tensor.shape, tensor.rows)
        else:
            raise UnsupportedError(f"'{weights}' replaces all of '{name}', but only LoRA can be applied.")
    for target, (module, halves) in pairs.items():
        if missing := {"A", "B"} - halves.keys():
            raise ModelFileError(f"'{weights}' lacks the matrix lora_{missing.pop()} of '{module}'.")
        fitting.require_adaptable(module, target.name)
        a, b = halves["A"], halves["B"]
        if target.name == EMBEDDING:  # PEFT sees a lookup as a product with the table's transpose
            rank = fitting.rank(module, target.name, b.shape[::-1], a.shape[::-1])
            yield Update(target.name, _values(b).T, _values(a).T, config.strength(module, rank))
        else:
            rank = fitting.rank(module, target.name, a.shape, b.shape)
            rows = target.edit(_values(b)) if target.edit else _values(b)
            if target.order:
                rows = rows[[row for part in target.order for row in part]]
            columns = [column for part in target.columns for column in part] or slice(None)
            yield Update(target.name, _values(a)[:, columns], rows, config.strength(module, rank))


def _values(tensor: StoredTensor) -> Floats:
    return tensor.rows(0, tensor.shape[0])


def _require_files(weights: Path) -> None:
    folder = weights.parent
    if not (folder / CONFIG).is_file():
        raise ModelNotFoundError(f"'{folder}' is not a PEFT adapter: it lacks the file '{CONFIG}'.")
    if not weights.is_file() and weights.with_suffix(".bin").exists():
        raise UnsupportedError(
            f"'{folder}' holds its adapter as a pickle, {weights.stem}.bin. Save it as safetensors with PEFT."
        )
    if not weights.is_file():
        raise ModelNotFoundError(f"The adapter in '{folder}' lacks the file '{weights.name}'.")
