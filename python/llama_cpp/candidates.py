"""The tokens that the samplers of `Context` choose among."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native, arguments
from .errors import ArgumentError


@dataclass(slots=True)
class TokenData:
    """A token with its logit and its probability."""

    id: int
    logit: float
    p: float


def float_row(name: str, values: Any) -> NDArray[np.float32]:
    """Numbers as one row. A matrix of one row passes too, as `Context.logits` is one after a `Batch`."""
    try:
        array = np.asarray(values)
    except ValueError:  # ragged
        raise arguments.wrong_type(name, values, "a row of numbers") from None
    if array.dtype.kind not in "fiu" or not array.ndim:
        raise arguments.wrong_type(name, values, "a row of numbers")
    if array.shape[:-1] not in ((), (1,)):
        raise ArgumentError(
            f"{name} must be one row, not of shape {array.shape}. Context.logits_ith gives a token's row."
        )
    with np.errstate(over="ignore"):
        return array.reshape(-1).astype(np.float32, copy=False)


class TokenDataArray:
    """A copy of the items, which the samplers change in place. `sorted` promises that the best come first."""

    def __init__(self, items: Sequence[TokenData], sorted: bool = False) -> None:
        if not arguments.is_sequence(items):
            raise arguments.wrong_type("items", items, "a sequence of TokenData")
        items = list(items)
        for item in items:
            if not isinstance(item, TokenData):
                needed = "a TokenData (TokenDataArray.from_logits takes plain logits)"
                raise arguments.wrong_type("Each item", item, needed)
        if items and getattr(items[0].logit, "ndim", 0) > 0:
            raise ArgumentError(
                f"An item's logit must be one number, not an array of shape {np.shape(items[0].logit)}. "
                "After a Batch, Context.logits has a row for each output. logits_ith(i) gives one token's."
            )
        self.__setstate__(
            (
                arguments.token_array("items", [item.id for item in items]),
                float_row("The items' logits", [item.logit for item in items]),
                float_row("The items' p", [item.p for item in items]),
                arguments.flag("sorted", sorted),
            )
        )

    @classmethod
    def from_logits(cls, array: ArrayLike) -> Self:
        """Token i with the logit `array[i]`, for each i."""
        self = cls.__new__(cls)
        self._native = _native.Candidates(float_row("The logits", array))
        self._id_bound = len(self._native)
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return self.ids, self.logits, self.probs, self.sorted

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._native = _native.Candidates(*state)
        self._id_bound = int(state[0].max(initial=-1)) + 1

    def __repr__(self) -> str:
        return f"<TokenDataArray size={self.size} sorted={self.sorted}>"

    def __len__(self) -> int:
        return self.size

    @property
    def size(self) -> int:
        return len(self._native)

    @property
    def sorted(self) -> bool:
        """Whether the best come first."""
        return self._native.sorted

    @property
    def ids(self) -> NDArray[np.int32]:
        """A copy, in the order of `logits` and `probs`."""
        return self._native.ids()

    @property
    def logits(self) -> NDArray[np.float32]:
        return self._native.logits()

    @property
    def probs(self) -> NDArray[np.float32]:
        """As the last sampler that needed them left them. `Context.sample_softmax` brings them up to date."""
        return self._native.probs()
