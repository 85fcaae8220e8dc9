"""The architectures. Each is one module here, named as in GGUF with `_` for `-`, that calls `register`."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..building import ModelGraph, Tensor, Weights
from ..errors import ModelFileError, UnsupportedError
from ..hyperparams import Hyperparams

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint

ROPE_NEIGHBOURS = 0  # ggml's number for RoPE that pairs each even value with the next

Edit: TypeAlias = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class TensorMap(Protocol):
    """Is told which module of transformers each GGUF tensor comes from. Conversion and LoRA both listen."""

    def copy(self, name: str, source: str, *shape: int, edit: Edit | None = None, group: int = 1) -> None:
        """The weight `name` is the module `source`'s, and so is its bias if the module has one.

        `edit` is given some of the rows, a multiple of `group`, and returns as many. For a matrix it may only
        reorder or scale rows, of any width, since it is also given the left factor of a LoRA update.
        """

    def embedding_and_output(self, embedding: str, output: str, *shape: int) -> None:
        """The modules of `token_embd` and `output`, which a model may tie."""

    def ignore(self, source: str) -> None:
        """Leave out a stored tensor, by its full name, if it is there."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # as in `general.architecture`
    forward: Callable[[ModelGraph, Hyperparams, Weights], Tensor]
    rope_type: int
    # For conversion: the `model_type`s of config.json, what reads that file, and the tensors' sources.
    model_types: tuple[str, ...]
    read_config: Callable[["Checkpoint"], Hyperparams]
    map_tensors: Callable[[TensorMap, Hyperparams], None]


_registered: dict[str, Architecture] = {}


def register(architecture: Architecture) -> None:
    _registered[architecture.name] = architecture


def _all_architectures() -> list[Architecture]:
    import pkgutil  # a load that succeeds has no need of it

    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return [_registered[name] for name in sorted(_registered)]


def find_architecture(name: object) -> Architecture:
    """The architecture for a file's `general.architecture`. Only its own module is imported."""
    if not isinstance(name, str):
        raise ModelFileError("The file does not name its architecture: general.architecture is not a string.")
    stem = name.replace("-", "_")
    if name not in _registered and stem.isidentifier() and importlib.util.find_spec(f"{__name__}.{stem}"):
        importlib.import_module(f"{__name__}.{stem}")
    if name not in _registered:
        known = ", ".join(architecture.name for architecture in _all_architectures())
        raise UnsupportedError(
            f"The architecture {name[:80]!r} is not supported. The known ones are: {known}."
        )
    return _registered[name]


def find_for_model_type(model_type: str) -> Architecture:
    """The architecture for the `model_type` of a config.json."""
    by_type = {kind: known for known in _all_architectures() for kind in known.model_types}
    if model_type not in by_type:
        raise UnsupportedError(
            f"The architecture {model_type[:80]!r} cannot be converted. "
            f"The known ones are: {', '.join(sorted(by_type))}."
        )
    return by_type[model_type]
