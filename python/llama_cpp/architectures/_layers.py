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
        return Layers(self.g, self.hp, self.w.block(index))

    def linear(self, x: Tensor, name: str, n_out: int) -> Tensor:
        return self.g.linear(x, self.w(name, n_out, x.shape[-1]), self.w.bias(name, n_out))

    def rms_norm(self, x: Tensor, name: str) -> Tensor:
        return self.g.rms_norm(x, self.w(name, x.shape[-1]), self.hp.eps)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return self.g.norm(x, self.w(name, x.shape[-1]), self.w.bias(name, x.shape[-1]), self.hp.eps)

    def qkv(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (tokens, heads, head size), from one matrix or from three."""
        d_q, d_kv = self.hp.n_head * self.hp.head_size, self.hp.n_head_kv * self.hp.head_size
        if self.w.shape("attn_qkv"):
            joined = self.linear(x, "attn_qkv", d_q + 2 * d_kv)
            parts = [joined[:, :d_q], joined[:, d_q : d_q + d_kv], joined[:, d_q + d_kv :]]
        else:
            parts = [self.linear(x, f"attn_{part}", n) for part, n in (("q", d_q), ("k", d_kv), ("v", d_kv))]
        return [self.g.heads(part, self.hp.head_size) for part in parts]

    def feed_forward(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        return self.linear(activation(self.linear(x, "ffn_up", self.hp.n_ff)), "ffn_down", self.hp.n_embd)

    def gated(self, x: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        gate, up = self.linear(x, "ffn_gate", self.hp.n_ff), self.linear(x, "ffn_up", self.hp.n_ff)
        return self.linear(activation(gate) * up, "ffn_down", self.hp.n_embd)

    def experts(self, x: Tensor, d_ff: int) -> Tensor:
        """A mixture of gated feed-forwards."""
        g, w, d, keys = self.g, self.w, self.hp.n_embd, self.hp._keys
        n = keys.count("expert_count")
        if w.shape("ffn_down.0"):
            raise UnsupportedError(
                f"'{keys.origin}' has a tensor for each expert, as Mixtral's first GGUFs do, but they must "
                "be stacked, as in 'blk.0.ffn_down_exps.weight'. Download a newer GGUF, or convert the model."
            )

        def expert(x: Tensor, ids: Tensor) -> Tensor:
            if both := w.optional("ffn_gate_up_exps", n, 2 * d_ff, d):
                joined = g.mul_mat_id(both, x, ids)
                gate, up = joined[..., :d_ff], joined[..., d_ff:]
            else:
                gate, up = (
                    g.mul_mat_id(w(f"ffn_{part}_exps", n, d_ff, d), x, ids) for part in ("gate", "up")
                )
            return g.mul_mat_id(w("ffn_down_exps", n, d, d_ff), g.silu(gate) * up, ids)

        scores, n_used = self.linear(x, "ffn_gate_inp", n), keys.count("expert_used_count", most=n)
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
    if isinstance(flags := hp._keys.get(key), np.ndarray):
        if len(flags) != hp.n_layer:
            hp._keys.refuse(key, f"a flag for each of the {hp.n_layer} layers")
        return [window if flag else None for flag in flags]
    period = hp._keys.count(key, period, least=0)
    return [None if period and (i + 1) % period == 0 else window for i in range(hp.n_layer)]
