"""What an architecture describes its forward pass with."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _native, arguments
from ..errors import ArgumentError
from ..variant import Variant
from .ops import Ops, as_array
from .tensor import TOKENS, Operand, Tensor


def _floats(name: str, values: ArrayLike) -> NDArray[np.float32]:
    return np.ascontiguousarray(as_array(name, values), np.float32)


class ModelGraph(Ops):
    """Adapters, control vectors and the kind of input come from the variant, so no architecture has them."""

    def __init__(self, backend: _native.Backend, variant: Variant | None = None) -> None:
        super().__init__()
        self._backend = backend
        self._variant = variant or Variant()
        self._has_head = False
        # Ids, since a tensor refers to its graph, and the cycle would keep a closed model's weights.
        self._hidden_id: int | None = None
        self._tokens_id, self._positions_id = self._native.tokens(), self._native.positions()

    @property
    def _hidden(self) -> Tensor | None:
        return None if self._hidden_id is None else Tensor(self, self._hidden_id)

    @property
    def positions(self) -> Tensor:
        """Each token's position, as int32."""
        return Tensor(self, self._positions_id)

    def _own_positions(self, x: Tensor) -> Tensor:
        return self.positions

    def _weight(self, weight: _native.Weight, name: str = "") -> Tensor:
        self._backend = weight.backend  # so that a constant lies with the layer that asks for it
        return Tensor(self, self._native.weight(weight), name)

    def _constant(self, values: NDArray[Any], *, are_indices: bool) -> Tensor:
        if are_indices:
            raise ArgumentError("In a model, indices come from `positions` or `top_k`, not from an array.")
        return self._weight(self._backend.adopt("constant", np.ascontiguousarray(values, np.float32)))

    def _lora_factors(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        pairs = [
            each.factors[weight._name] for each in self._variant.adapters if weight._name in each.factors
        ]
        return [(self._weight(first), self._weight(second)) for first, second in pairs]

    def _scaled(self, result: Tensor, weight: Operand, ids: "Operand | None" = None) -> Tensor:
        """Scaling what a weight gives leaves its blocks as they are. `ids` picks among a stack's scales."""
        if not isinstance(weight, Tensor) or weight._scales is None:
            return result
        if weight.ndim == 2:
            return result * float(weight._scales[0])
        column = weight._scales[:, None]
        return result * (column[..., None] if ids is None else self.get_rows(column, ids))

    def get_rows(self, table: Operand, rows: Operand) -> Tensor:
        return self._scaled(super().get_rows(table, rows), table)

    def _product(self, matrix: Operand, x: Operand) -> Tensor:
        return self._scaled(super()._product(matrix, x), matrix)

    def mul_mat_id(self, matrices: Operand, x: Operand, ids: Operand) -> Tensor:
        return self._scaled(super().mul_mat_id(matrices, x, ids), matrices, ids)

    def embed(self, table: Tensor, scale: float = 1.0) -> Tensor:
        """Each token's row of `table`, times `scale`. The rows that `eval_embd` gives are not scaled."""
        if self._variant.reads == "embeddings":
            return Tensor(self, self._native.embeddings(table.shape[-1]))
        rows = self.get_rows(table, Tensor(self, self._tokens_id))
        for first, second in self._lora_factors(table):
            rows = rows + self.linear(self.embed(first), second)
        return rows if scale == 1 else rows * scale

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""
        product = self.mul_mat(weight, x)
        for first, second in self._lora_factors(weight):
            product = product + self.linear(self.linear(x, first), second)
        return product if bias is None else product + bias

    def heads(self, x: Tensor, head_size: int) -> Tensor:
        """(tokens, n_head * head_size) as (tokens, n_head, head_size)."""
        return x.reshape(TOKENS, -1, head_size)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        max_bias: float | None = None,
        soft_cap: float | None = None,
        sinks: ArrayLike | None = None,
    ) -> Tensor:
        """Attention over the cache, which `k` and `v` join. Gives (tokens, n_head * head_size).

        A call with the very `k`, `v` and `window` of an earlier one shares its cache. A head's sink is a
        score that joins its softmax, and has no value.
        """
        mixed = self._apply(
            self._native.attention,
            q,
            self._operand(k)._id,
            self._operand(v)._id,
            1 / math.sqrt(self._operand(q).shape[-1]) if scale is None else arguments.number("scale", scale),
            not self._variant.is_causal,
            arguments.integer("window", window or 0),
            arguments.number("max_bias", max_bias or 0),
            arguments.number("soft_cap", soft_cap or 0),
            None if sinks is None else _floats("sinks", sinks),
        )
        return mixed.reshape(TOKENS, -1)

    def _gated_delta(
        self,
        x: Tensor,
        steps: Tensor,
        strengths: Tensor,
        *,
        taps: ArrayLike,
        rates: ArrayLike,
        n_key_heads: int,
        key_size: int,
        eps: float = 1e-6,
    ) -> Tensor:
        """A recurrent layer, whose state is in the cache. Gives (tokens, heads, value size).

        A row of `x` has all queries, all keys, and a value for each head. Head h has the key head
        `h % n_key_heads`. Each column is convolved with its row of `taps` and goes through SiLU, and q and k
        get length 1. Then `S *= exp(rate * softplus(step))`, `S += outer(k, v - k @ S) * sigmoid(strength)`,
        and the result is `q @ S / sqrt(key_size)`.
        """
        return self._apply(
            self._native.gated_delta,
            x,
            self._operand(steps)._id,
            self._operand(strengths)._id,
            _floats("taps", taps),
            _floats("rates", rates),
            arguments.integer("n_key_heads", n_key_heads, 1),
            arguments.integer("key_size", key_size, 1),
            arguments.number("eps", eps, arguments.FLOAT_TINY),
        )

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        n_used: int,
        expert: Callable[[Tensor, Tensor], Tensor],
        *,
        normalize: bool = True,
    ) -> Tensor:
        """Each token's `n_used` best experts by `scores`, summed with their shares of the softmax.

        `expert(x, ids)` takes (tokens, 1, d) and (tokens, n_used) to (tokens, n_used, d) with `mul_mat_id`.
        With `normalize` the chosen shares add up to 1.
        """
        ids = self.top_k(scores, n_used)
        shares = self.get_rows((scores if normalize else self.soft_max(scores))[..., None], ids)
        if normalize:
            shares = self.soft_max(shares[..., 0])[..., None]
        return self.sum_rows((expert(x[:, None], ids) * shares).transpose())[..., 0]

    def layer_output(self, x: Tensor, layer: int) -> Tensor:
        """What a layer hands to the next, which a control vector steers."""
        vector = self._variant.control_vectors.get(layer)
        return x if vector is None else x + self._weight(vector)

    def output(self, hidden: Tensor, head: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """The logits of `hidden`, whose rows are the model's embeddings. With no head, `hidden` itself."""
        if self._variant.reads == "hidden":
            hidden = Tensor(self, self._native.embeddings(hidden.shape[-1]))
        self._hidden_id, self._has_head = self._operand(hidden)._id, head is not None
        return hidden if head is None else self.linear(hidden, head, bias)
