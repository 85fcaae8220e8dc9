"""A node of a graph, with its views and operators."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _native, arguments
from ..errors import ArgumentError

if TYPE_CHECKING:
    from .ops import Ops

TOKENS = -1  # the size of the axis that a model's graph leaves open
MAX_AXES = 4
TYPES: "dict[np.dtype[Any], int]" = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(np.int32): 26}

Operand: TypeAlias = "Tensor | ArrayLike"


def sizes_of(shape: Any) -> list[int]:
    given = shape if arguments.is_sequence(shape) else [shape]
    return [arguments.integer("A size", size, TOKENS) for size in given]


def _unpacked(values: tuple[Any, ...]) -> Any:
    """NumPy takes both `f(2, 3)` and `f((2, 3))`."""
    return values[0] if len(values) == 1 and arguments.is_sequence(values[0]) else values


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    _ops: "Ops"
    _id: int
    _name: str = ""  # of a weight, as adapters know it
    _scales: "NDArray[np.float32] | None" = None  # of a weight: what each of its matrices is multiplied by

    __array_ufunc__ = None  # so that `array + tensor` comes here

    @property
    def _native(self) -> _native.Graph:
        return self._ops._native

    @property
    def shape(self) -> tuple[int, ...]:
        return self._native.shape(self._id)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> "np.dtype[Any]":
        """That of its values, so float32 for a quantized weight."""
        kind = self._native.type(self._id)
        return next((dtype for dtype, own in TYPES.items() if own == kind), np.dtype(np.float32))

    def __repr__(self) -> str:
        sizes = ", ".join("tokens" if size == TOKENS else str(size) for size in self.shape)
        return f"<Tensor ({sizes}) {_native.type_name(self._native.type(self._id))}>"

    def reshape(self, *shape: Any) -> "Tensor":
        """A first size of -1 keeps the token axis. Any other -1 takes what is left."""
        sizes, own = sizes_of(_unpacked(shape)), self.shape
        start = int(own[0] == TOKENS)
        if sizes[start:].count(-1) == 1 and (known := -math.prod(sizes[start:])):
            sizes[sizes.index(-1, start)] = max(1, math.prod(own[start:]) // known)
        return Tensor(self._ops, self._native.reshape(self._id, sizes))

    def permute(self, *axes: Any) -> "Tensor":
        """As `numpy.transpose` with axes."""
        n = self.ndim
        order = [arguments.integer("An axis", axis, -n, n - 1) % n for axis in _unpacked(axes)]
        if len(order) != n:
            raise ArgumentError(f"permute needs all {n} axes of {self}, and was given {len(order)}.")
        dims = [n - 1 - axis for axis in reversed(order)]
        return Tensor(self._ops, self._native.permute(self._id, [*dims, *range(n, MAX_AXES)]))

    def transpose(self) -> "Tensor":
        """Swaps the last two axes."""
        if self.ndim < 2:
            raise ArgumentError(f"transpose needs two axes or more, not {self}.")
        return self.permute(*range(self.ndim - 2), -1, -2)

    def __getitem__(self, key: Any) -> "Tensor":
        """A view by integers, forward slices, `None` and `...`."""
        parts = list(key) if isinstance(key, tuple) else [key]
        sizes = list(self.shape)
        n_rest = len(sizes) - sum(part is not None and part is not ... for part in parts)
        if n_rest < 0:
            raise ArgumentError(f"There are too many indices for {self}.")
        rest = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        parts[rest : rest + 1] = [slice(None)] * n_rest

        view, shape = self._id, []
        for part in parts:
            if part is None:
                shape.append(1)
                continue
            size = sizes.pop(0) if sizes else 0
            if isinstance(part, slice) and part == slice(None):
                shape.append(size)
                continue
            if size == TOKENS:
                raise ArgumentError("A view cannot cut the token axis. Begin it with `:` or `...`.")
            if isinstance(part, slice):
                items = range(*part.indices(size))
                shape.append(len(items))
            else:
                first = arguments.integer("An index", part, -size, size - 1) % size
                items = range(first, first + 1)
            view = self._native.view(view, len(sizes), items.start, len(items), items.step)
        return Tensor(self._ops, self._native.reshape(view, shape or [1]))

    __iter__ = None  # or Python would index until an error

    def __add__(self, other: Operand) -> "Tensor":
        return self._ops.add(self, other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self._ops.mul(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Tensor":
        return self._ops.scale(self, -1)

    def __sub__(self, other: Operand) -> "Tensor":
        return self + -self._ops._operand(other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return -self + other

    def __truediv__(self, other: Operand) -> "Tensor":
        return self._ops.div(self, other)

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return self._ops.div(other, self)
