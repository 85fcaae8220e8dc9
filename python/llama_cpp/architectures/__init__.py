"""The architectures. Each is one module here, named as in GGUF with `_` for `-`, that calls `register`."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..building import ModelGraph, Tensor, Weights
from ..errors import ArgumentError, ModelFileError, UnsupportedError
from ..hyperparams import Hyperparams

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint

# ggml's numbers for no RoPE, for pairing each even value with the next, and for pairing a head's halves.
ROPE_NONE, ROPE_NEIGHBOURS, ROPE_HALVES = -1, 0, 2

Forward: TypeAlias = Callable[[ModelGraph, Hyperparams, Weights], Tensor]
_Function = TypeVar("_Function", bound=Forward)
Edit: TypeAlias = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class TensorMap(Protocol):
    """Is told which module of transformers each GGUF tensor comes from. Conversion and LoRA both listen."""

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
        """The weight `name` is the module `source`'s, and so is its bias if the module has one.

        `edit` is given some of the rows, a multiple of `group`, and returns as many. For a matrix it may only
        reorder or scale rows, of any width, since it is also given the left factor of a LoRA update.
        `order` lists the source's rows, if they are to be taken out of order, and `columns` its columns.
        A `transposed` source has a column for each output.
        """

    def parameter(
        self, name: str, source: str, *shape: int, edit: Edit | None = None, order: Sequence[range] = ()
    ) -> None:
        """A tensor that LoRA cannot update, by its two whole names. Inner axes of size 1 are dropped."""

    def experts(self, block: str, source: str, n_experts: int, d_ff: int, d: int) -> None:
        """A block's three stacks of matrices are those of the experts in the module `source`."""

    def interleaved_experts(self, block: str, source: str, n_experts: int, d_ff: int, d: int) -> None:
        """The same for experts with biases, whose gates' and up matrices' outputs alternate."""

    def has(self, source: str) -> bool:
        """Whether there is such a module, where a layout has two forms."""

    def embedding_and_output(self, embedding: str, output: str, *shape: int) -> None:
        """The modules of `token_embd` and `output`, which a model may tie."""

    def ignore(self, *patterns: str) -> None:
        """Leave out the stored tensors whose bare names match these shell patterns."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str  # as in `general.architecture`
    forward: Forward
    rope_type: int
    is_causal: bool = True  # unless the file says otherwise
    may_rerank: bool = False  # a file's `cls` tensors are then the head of a reranker
    # For conversion: the `model_type`s of config.json, what reads that file, and the tensors' sources.
    model_types: tuple[str, ...] = ()
    read_config: Callable[["Checkpoint"], Hyperparams] | None = None
    map_tensors: Callable[[TensorMap, Hyperparams], None] | None = None
    quant_method: str | None = None  # of a quantized checkpoint that `map_tensors` can carry over


_registered: dict[str, Architecture] = {}
_users: dict[str, Architecture] = {}  # these win, so a program keeps working when we add one of that name


def architecture(
    name: str, *, rope: Literal["neighbours", "halves"] | None = "neighbours", causal: bool = True
) -> Callable[[_Function], _Function]:
    """Run the files whose `general.architecture` is `name` with the decorated function of `(g, hp, w)`.

    `rope` is how `hp.rope` pairs a head's values. Without `causal`, the model is an encoder.
    """
    if not isinstance(name, str):
        raise arguments.wrong_type("name", name, 'a string, as in @architecture("name")')
    rope_types = {"neighbours": ROPE_NEIGHBOURS, "halves": ROPE_HALVES, None: ROPE_NONE}
    if rope not in list(rope_types):
        raise ArgumentError(f"rope must be 'neighbours', 'halves' or None, not {arguments.shown(rope)}.")
    is_causal = arguments.flag("causal", causal)

    def add(forward: _Function) -> _Function:
        if not callable(forward):
            raise arguments.wrong_type("An architecture", forward, "a function of (g, hp, w)")
        _users[name] = Architecture(
            name=name, forward=forward, rope_type=rope_types[rope], is_causal=is_causal
        )
        return forward

    return add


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
    if name in _users:
        return _users[name]
    stem = name.replace("-", "_")
    if name not in _registered and stem.isidentifier() and importlib.util.find_spec(f"{__name__}.{stem}"):
        importlib.import_module(f"{__name__}.{stem}")
    if name not in _registered:
        known = ", ".join(sorted({*_users, *(each.name for each in _all_architectures())}))
        raise UnsupportedError(
            f"The architecture {name[:80]!r} is not supported. The known ones are: {known}. "
            "To add one, see llama_cpp.graph.architecture."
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
