"""The architectures. Each is one module here, named as in GGUF with `_` for `-`, that calls `register`."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..builder import Graph, Tensor, Weights
from ..errors import ModelFileError, UnsupportedError
from ..hyperparams import Hyperparams

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint

ROPE_NEIGHBOURS = 0  # ggml's number for RoPE that pairs each even value with the next


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # as in `general.architecture`
    forward: Callable[[Graph, Hyperparams, Weights], Tensor]
    rope_type: int
    # For conversion: the `model_type`s of config.json, and what states the GGUF's keys and tensors.
    model_types: tuple[str, ...]
    convert: Callable[["Checkpoint"], None]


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
