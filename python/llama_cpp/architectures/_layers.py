"""The parts of a forward pass that architectures share. Any matrix or layer norm may have a bias."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..building import ModelGraph, Tensor, Weights
from ..errors import UnsupportedError
from ..hyperparams import Hyperparams


@dataclass(frozen=True)
class Layers:
    """Each method takes the name of its weights in `w`, which is the model's or one block's."""

    g: ModelGraph
    hp: Hyperparams
    w: Weights

    def block(self, index: int) -> "Layers":
        return Layers(self.g, self.hp.block(index), self.w.block(index))

    def linear(self, x: Tensor, name: str, n_out: int) -> Tensor:
        return self.g.linear(x, self.w(name, n_out, x.shape[-1]), self.w.bias(name, n_out))

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        return self.g.rms_norm(x, self.w(name, x.shape[-1]), self.hp.eps)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return self.g.norm(x, self.w(name, x.shape[-1]), self.w.bias(name, x.shape[-1]), self.hp.eps)

    def qkv(
        self, x: Tensor, n_query_heads: int | None = None, *, may_lack_values: bool = False
    ) -> list[Tensor]:
        """Queries, keys and values, each (tokens, heads, head size), from one matrix or from three."""
        d_q, d_kv = (n * self.hp.head_size for n in (n_query_heads or self.hp.n_head, self.hp.n_head_kv))
        if self.w.shape("attn_qkv"):
            joined = self.linear(x, "attn_qkv", d_q + 2 * d_kv)
            parts = [joined[:, :d_q], joined[:, d_q : d_q + d_kv], joined[:, d_q + d_kv :]]
        elif may_lack_values and not self.w.shape("attn_v"):  # the keys serve as both
            parts = [self.linear(x, "attn_q", d_q), *[self.linear(x, "attn_k", d_kv)] * 2]
        else:
            parts = [self.linear(x, f"attn_{part}", n) for part, n in (("q", d_q), ("k", d_kv), ("v", d_kv))]
        return [self.g.heads(part, self.hp.head_size) for part in parts]

    def feed_forward(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        return self.linear(activation(self.linear(x, "ffn_up", self.hp.n_ff)), "ffn_down", self.hp.n_embd)

    def gated(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        gate, up = self.linear(x, "ffn_gate", self.hp.n_ff), self.linear(x, "ffn_up", self.hp.n_ff)
        return self.linear(activation(gate) * up, "ffn_down", self.hp.n_embd)

    def experts(
        self,
        x: Tensor,
        d_ff: int,
        join: Callable[[Tensor, Tensor], Tensor] | None = None,
        routed_by: Tensor | None = None,
    ) -> Tensor:
        """A mixture of gated feed-forwards. By default `join` is SwiGLU, and the router reads `x`."""
        g, w, d, keys = self.g, self.w, self.hp.n_embd, self.hp._keys
        n = keys.count("expert_count")
        if w.shape("ffn_down.0"):
            raise UnsupportedError(
                f"'{keys.origin}' has a tensor for each expert, as Mixtral's first GGUFs do, but they must "
                "be stacked, as in 'blk.0.ffn_down_exps.weight'. Download a newer GGUF, or convert the model."
            )

        def products(x: Tensor, ids: Tensor, n_out: int, *parts: str) -> list[Tensor]:
            names = [f"ffn_{part}_exps" for part in parts]
            plain = [g.mul_mat_id(w(name, n, n_out, x.shape[-1]), x, ids) for name in names]
            biases = [w.bias(name, n, n_out) for name in names]
            return [y if b is None else y + g.get_rows(b, ids) for y, b in zip(plain, biases, strict=True)]

        def expert(x: Tensor, ids: Tensor) -> Tensor:
            if w.shape("ffn_gate_up_exps"):
                (joined,) = products(x, ids, 2 * d_ff, "gate_up")
                gate, up = joined[..., :d_ff], joined[..., d_ff:]
            else:
                gate, up = products(x, ids, d_ff, "gate", "up")
            return products(join(gate, up) if join else g.silu(gate) * up, ids, d, "down")[0]

        scores = self.linear(x if routed_by is None else routed_by, "ffn_gate_inp", n)
        n_used = keys.count("expert_used_count", most=n)
        return g.experts(x, scores, n_used, expert, normalize=keys.flag("expert_weights_norm", True))

    def table(self) -> Tensor:
        return self.w("token_embd", self.hp.n_vocab, self.hp.n_embd)

    def add_positions(self, x: Tensor) -> Tensor:
        """The table has its own length, since `context_length` may be overridden."""
        n_positions = (self.w.shape("position_embd") or [self.hp.n_ctx_train])[0]
        return x + self.g.get_rows(self.w("position_embd", n_positions, self.hp.n_embd), self.g.positions)

    def logits(self, hidden: Tensor, table: Tensor) -> Tensor:
        """Many models tie the output matrix to the embedding."""
        head = self.w("output", *table.shape, default=table)
        return self.g.output(hidden, head, self.w.bias("output", self.hp.n_vocab))

    def rope_factors(self) -> NDArray[np.float32] | None:
        """Llama 3's, or LongRoPE's. The context's length picks among those, so cached keys stay valid."""
        rope = self.hp.rope
        plain, short, long = (
            self.w.values(name, rope.n_dims // 2)
            for name in ("rope_freqs", "rope_factors_short", "rope_factors_long")
        )
        return plain if plain is not None else long if self.hp.n_ctx > rope.n_ctx_orig else short


def layer_windows(hp: Hyperparams, period: int = 0, default: int | None = None) -> list[int | None]:
    """Each layer's window. The file flags the layers with one, or gives the period of the others."""
    key, window = "attention.sliding_window_pattern", hp.sliding_window or default
    if flags := hp._layer_flags(key):
        return [window if flag else None for flag in flags]
    period = hp._keys.count(key, period, least=0)
    return [None if period and (i + 1) % period == 0 else window for i in range(hp.n_layer)]
