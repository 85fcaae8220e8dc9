"""The engine's ops. An operand is a tensor of the same graph, an array or a number."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import _native, arguments
from ..errors import ArgumentError
from ..rope import Rope
from .tensor import TYPES, Operand, Tensor, sizes_of

F16_MAX = float(np.finfo(np.float16).max)


def as_array(name: str, values: Any) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:  # ragged
        raise arguments.wrong_type(name, values, "an array of numbers") from None
    if array.dtype.kind not in "fiub":
        raise arguments.wrong_type(name, values, "an array of numbers")
    return np.atleast_1d(array)


def type_of(dtype: DTypeLike, *, floats_only: bool = False) -> int:
    offered = {own: kind for own, kind in TYPES.items() if own.kind == "f" or not floats_only}
    for own, kind in offered.items():
        with suppress(TypeError, ValueError):  # NumPy does not know it
            if own == dtype:
                return kind
    *others, last = (f"np.{own}" for own in offered)
    found = arguments.shown(getattr(dtype, "__name__", dtype))
    raise ArgumentError(f"dtype must be {', '.join(others)} or {last}, not {found}.")


def _check_not_eps(op: str, **weights: "Operand | None") -> None:
    """A number in the place of a norm's weights is nearly always meant as its epsilon."""
    for name, value in weights.items():
        if isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0:
            found = str(value) if hasattr(value, "ndim") else arguments.shown(value)
            raise ArgumentError(
                f"{op}'s {name} must be a tensor or an array, not the number {found}. "
                f"If that is the epsilon, write eps={found}."
            )


def _is_finite_number(value: object) -> bool:
    # `math.isfinite` fails on an integer that no float can hold.
    return isinstance(value, int) or (isinstance(value, numbers.Real) and math.isfinite(value))


def _pair(name: str, value: int | Sequence[int], n_axes: int) -> list[int]:
    """Innermost first, as the engine has it."""
    values: list[Any] = list(value) if isinstance(value, Sequence) else [value] * n_axes
    if len(values) != n_axes:
        raise ArgumentError(
            f"{name} must be one number, or one for each of the {n_axes} axes, not {arguments.shown(value)}."
        )
    return [arguments.integer(name, values[index]) for index in (-1, 0)]


def _check_rope(rope: Rope) -> None:
    if not isinstance(rope, Rope):
        raise arguments.wrong_type("rope", rope, "a Rope")
    arguments.integer("rope.n_dims", rope.n_dims)
    arguments.integer("rope.n_ctx_orig", rope.n_ctx_orig)
    for name in ("base", "scale", "attn_factor", "ext_factor", "beta_fast", "beta_slow"):
        arguments.number(f"rope.{name}", getattr(rope, name))
    if rope.is_yarn and min(rope.base - 1, rope.scale, rope.n_ctx_orig, rope.beta_fast, rope.beta_slow) <= 0:
        raise ArgumentError(
            f"YaRN needs a base over 1, and a positive scale, n_ctx_orig and betas, not {rope}."
        )


class Ops(ABC):
    def __init__(self) -> None:
        self._native = _native.Graph()

    @abstractmethod
    def _constant(self, values: NDArray[Any], *, are_indices: bool) -> Tensor: ...

    def _operand(self, x: Operand, *, are_indices: bool = False) -> Tensor:
        if not isinstance(x, Tensor):
            return self._constant(as_array("An operand", x), are_indices=are_indices)
        if x._ops is not self:
            raise ArgumentError(f"{x} is of another graph.")
        return x

    def _apply(self, op: Callable[..., int], x: Operand, *parameters: Any) -> Tensor:
        return Tensor(self, op(self._operand(x)._id, *parameters))

    def add(self, a: Operand, b: Operand) -> Tensor:
        """With NumPy's broadcasting, as `mul` and `div` have."""
        if _is_finite_number(b):
            return self.scale(a, 1, arguments.number("An operand", b))
        return self._apply(self._native.add, a, self._operand(b)._id)

    def mul(self, a: Operand, b: Operand) -> Tensor:
        if _is_finite_number(b):
            return self.scale(a, arguments.number("An operand", b))
        return self._apply(self._native.mul, a, self._operand(b)._id)

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self._apply(self._native.div, a, self._operand(b)._id)

    def scale(self, x: Operand, factor: float, offset: float = 0.0) -> Tensor:
        """`x * factor + offset`."""
        return self._apply(
            self._native.scale, x, arguments.number("factor", factor), arguments.number("offset", offset)
        )

    def clamp(self, x: Operand, least: float = -math.inf, most: float = math.inf) -> Tensor:
        bounds = {"least": least, "most": most}.items()
        return self._apply(
            self._native.clamp, x, *(arguments.number(*each, -math.inf, math.inf) for each in bounds)
        )

    def sqr(self, x: Operand) -> Tensor:
        return self._apply(self._native.sqr, x)

    def tanh(self, x: Operand) -> Tensor:
        return self._apply(self._native.tanh, x)

    def sigmoid(self, x: Operand) -> Tensor:
        return self._apply(self._native.sigmoid, x)

    def relu(self, x: Operand) -> Tensor:
        return self._apply(self._native.relu, x)

    def gelu(self, x: Operand) -> Tensor:
        """By tanh, as GPT-2 and Gemma have it."""
        return self._apply(self._native.gelu, x)

    def gelu_quick(self, x: Operand) -> Tensor:
        """`x * sigmoid(1.702 * x)`."""
        return self._apply(self._native.gelu_quick, x)

    def gelu_erf(self, x: Operand) -> Tensor:
        """The exact one, which is PyTorch's default."""
        return self._apply(self._native.gelu_erf, x)

    def silu(self, x: Operand) -> Tensor:
        return self._apply(self._native.silu, x)

    def sum_rows(self, x: Operand) -> Tensor:
        """Along the last axis, which stays with size 1."""
        return self._apply(self._native.sum_rows, x)

    def soft_max(self, x: Operand) -> Tensor:
        """Along the last axis."""
        return self._apply(self._native.soft_max, x)

    def norm(
        self, x: Operand, gain: "Operand | None" = None, bias: "Operand | None" = None, eps: float = 1e-5
    ) -> Tensor:
        """A layer norm along the last axis."""
        _check_not_eps("norm", gain=gain, bias=bias)
        normed = self._apply(self._native.norm, x, arguments.number("eps", eps, 0))
        normed = normed if gain is None else normed * gain
        return normed if bias is None else normed + bias

    def rms_norm(self, x: Operand, gain: "Operand | None" = None, eps: float = 1e-5) -> Tensor:
        _check_not_eps("rms_norm", gain=gain)
        normed = self._apply(self._native.rms_norm, x, arguments.number("eps", eps, 0))
        return normed if gain is None else normed * gain

    def top_k(self, x: Operand, k: int) -> Tensor:
        """The int32 indices of the `k` largest along the last axis, largest first."""
        return self._apply(self._native.top_k, x, arguments.integer("k", k, 1))

    def causal_mask(self, x: Operand, n_past: int = 0) -> Tensor:
        """Of scores (..., queries, keys), key j of query i becomes -inf if `j > n_past + i`."""
        return self._apply(self._native.causal_mask, x, arguments.integer("n_past", n_past))

    def alibi(self, x: Operand, max_bias: float = 8.0) -> Tensor:
        """Of scores (..., heads, queries, keys), key j gains j times its head's slope."""
        return self._apply(self._native.alibi, x, arguments.number("max_bias", max_bias))

    def repeat(self, x: Operand, shape: Sequence[int]) -> Tensor:
        """Tiles `x` to `shape`."""
        return self._apply(self._native.repeat, x, sizes_of(shape))

    def cpy(self, x: Operand, dtype: DTypeLike = np.float32) -> Tensor:
        """A dense copy, in float32 or float16."""
        return self._apply(self._native.cpy, x, type_of(dtype, floats_only=True))

    def get_rows(self, table: Operand, rows: Operand) -> Tensor:
        """`table[rows]`. A table (b, m, n) with rows (b, k) gives each of b its own: (b, k, n)."""
        return self._apply(self._native.get_rows, table, self._operand(rows, are_indices=True)._id)

    def mul_mat(
        self, matrix: Operand, x: Operand, *, bias: "Operand | None" = None, dtype: DTypeLike = np.float32
    ) -> Tensor:
        """`x @ matrix.T + bias` over the last two axes. Along the others, consecutive `x` may share a matrix.

        A float16 result is clamped to its finite range.
        """
        result = self._product(matrix, x)
        if bias is not None:
            result = self.add(result, bias)
        if type_of(dtype, floats_only=True) == type_of(np.float32):
            return result
        return self.cpy(self.clamp(result, -F16_MAX, F16_MAX), dtype)

    def _product(self, matrix: Operand, x: Operand) -> Tensor:
        return self._apply(self._native.mul_mat, matrix, self._operand(x)._id)

    def mul_mat_id(self, matrices: Operand, x: Operand, ids: Operand) -> Tensor:
        """Matrices (experts, m, k), `x` (n, 1 or used, k) and `ids` (n, used) give (n, used, m)."""
        indices = self._operand(ids, are_indices=True)
        return self._apply(self._native.mul_mat_id, matrices, self._operand(x)._id, indices._id)

    def im2col(
        self,
        x: Operand,
        kernel: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        dtype: DTypeLike = np.float16,
    ) -> Tensor:
        """(n, channels, length) gives (n, places, channels * kernel); likewise in two dimensions."""
        x = self._operand(x)
        n_axes = 1 if x.ndim <= 3 else 2
        given = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        pairs = [_pair(name, value, n_axes) for name, value in given.items()]
        return self._apply(self._native.im2col, x, n_axes, *pairs, type_of(dtype, floats_only=True))

    def _own_positions(self, x: Tensor) -> Operand:
        return np.arange(x.shape[0])

    def rope(
        self, x: Operand, rope: Rope, factors: ArrayLike | None = None, *, positions: "Operand | None" = None
    ) -> Tensor:
        """Turns `x`, (n, heads, head size). Pair i's frequency is also divided by `factors[i]`."""
        _check_rope(rope)
        x = self._operand(x)
        places = self._operand(self._own_positions(x) if positions is None else positions, are_indices=True)
        divisors = None if factors is None else as_array("factors", factors).astype(np.float32)
        if divisors is not None and divisors.shape != (rope.n_dims // 2,):
            raise ArgumentError(
                f"RoPE needs one factor for each pair, {rope.n_dims // 2}, not the shape {divisors.shape}."
            )
        if (own := rope.factors()) is not None:
            divisors = own if divisors is None else own * divisors
        parameters = rope.n_dims, rope.base, rope.scale, rope.gain, rope.pairs_halves
        return self._apply(self._native.rope, x, places._id, divisors, *parameters)
