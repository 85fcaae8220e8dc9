"""Qwen 3.5's text model: most layers follow the gated delta rule, and the rest gate their attention.

Its RoPE has a section for each axis of a video. In text all three have one position, so it is the usual RoPE.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..building import TOKENS, ModelGraph, Tensor, Weights
from ..fields import is_integer
from ..hyperparams import MAX_HEADS, MAX_WIDTH, Hyperparams
from . import ROPE_HALVES, Architecture, TensorMap, register
from ._layers import Layers
from ._sources import add_one, map_gated

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


class _Delta(NamedTuple):
    """The sizes of a recurrent layer. GGUF keeps them under the keys of Mamba's."""

    n_taps: int
    n_key_heads: int
    key_size: int
    n_heads: int
    value_size: int

    @classmethod
    def of(cls, hp: Hyperparams) -> "_Delta":
        keys = hp._keys
        n_key_heads, n_heads = (
            keys.count(f"ssm.{key}", most=MAX_HEADS) for key in ("group_count", "time_step_rank")
        )
        key_size, d_v = (keys.count(f"ssm.{key}_size", most=MAX_WIDTH) for key in ("state", "inner"))
        if n_heads % n_key_heads or d_v % n_heads:
            keys.refuse("ssm.time_step_rank", f"a multiple of {n_key_heads} that divides {d_v}")
        return cls(keys.count("ssm.conv_kernel"), n_key_heads, key_size, n_heads, d_v // n_heads)

    @property
    def widths(self) -> tuple[int, int]:
        """That of the queries and keys together, and that of the values."""
        return 2 * self.n_key_heads * self.key_size, self.n_heads * self.value_size


def _recurrent_layers(hp: Hyperparams) -> list[bool]:
    period = hp._keys.count("full_attention_interval", 4)
    return hp._layer_flags("attention.recurrent_layers") or [(i + 1) % period > 0 for i in range(hp.n_layer)]


def _recur(blk: Layers, x: Tensor, sizes: _Delta) -> Tensor:
    g, w, n, (d_qk, d_v) = blk.g, blk.w, sizes.n_heads, sizes.widths
    qkv, gate = blk.linear(x, "attn_qkv", d_qk + d_v), blk.linear(x, "attn_gate", d_v)
    steps, strengths = blk.linear(x, "ssm_alpha", n), blk.linear(x, "ssm_beta", n)
    h = g._gated_delta(
        qkv,
        steps + w.array("ssm_dt.bias", n),
        strengths,
        taps=w.array("ssm_conv1d", d_qk + d_v, sizes.n_taps),
        rates=w.array("ssm_a", n),
        n_key_heads=sizes.n_key_heads,
        key_size=sizes.key_size,
    )
    h = blk.rms_norm(h, "ssm_norm").reshape(TOKENS, -1)
    return blk.linear(g.silu(gate) * h, "ssm_out", blk.hp.n_embd)


def _attend(blk: Layers, x: Tensor, turn: Callable[[Tensor], Tensor]) -> Tensor:
    g, hp = blk.g, blk.hp
    both, k, v = blk.qkv(x, 2 * hp.n_head)
    q, gate = both[:, ::2], both[:, 1::2]
    h = g.attention(turn(blk.rms_norm(q, "attn_q_norm")), turn(blk.rms_norm(k, "attn_k_norm")), v)
    return blk.linear(h * g.sigmoid(gate).reshape(TOKENS, -1), "attn_output", hp.n_embd)


def run_layers(model: Layers, feed_forward: Callable[[Layers, Tensor], Tensor]) -> Tensor:
    g, hp = model.g, model.hp
    table, factors, sizes = model.table(), model.rope_factors(), _Delta.of(hp)
    x = g.embed(table)
    for i, is_recurrent in enumerate(_recurrent_layers(hp)):
        blk = model.block(i)
        h = blk.rms_norm(x, "attn_norm")
        x = x + (
            _recur(blk, h, sizes) if is_recurrent else _attend(blk, h, lambda y: g.rope(y, hp.rope, factors))
        )
        x = g.layer_output(x + feed_forward(blk, blk.rms_norm(x, "post_attention_norm")), i)
    for i in range(hp.n_layer, hp.read("block_count", int)):  # these only guess further tokens
        model.w.block(i).ignore("*")
    return model.logits(model.rms_norm(x, "output_norm"), table)


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    return run_layers(Layers(g, hp, w), lambda blk, x: blk.gated(x, g.silu))


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("hidden_act", "silu", "swish")
    c.require("attn_output_gate", True)
    c.require("output_gate_type", "silu", "swish")
    c.assume(head_dim=256, num_key_value_heads=4, partial_rotary_factor=0.25, max_position_embeddings=32768)
    hp, count = c.read_hyperparams(has_partial_rope=True), c.config.count
    period, n_heads = count("full_attention_interval", 4), count("linear_num_value_heads", 32)
    flags = c.layers_of_kind("linear_attention", [(i + 1) % period > 0 for i in range(hp.n_layer)])
    c.keys |= (
        {"full_attention_interval": n} if (n := c.period(flags)) else {"attention.recurrent_layers": flags}
    )
    sections = c.config.section("rope_parameters").checked(
        "mrope_section",
        [11, 11, 10],
        lambda v: (
            isinstance(v, list) and len(v) == 3 and all(is_integer(n) and 0 <= n < MAX_WIDTH for n in v)
        ),
        "a list of three sizes",
    )
    c.keys |= {
        "rope.dimension_sections": [*sections, 0],
        "ssm.conv_kernel": count("linear_conv_kernel_dim", 4),
        "ssm.group_count": count("linear_num_key_heads", 16),
        "ssm.state_size": count("linear_key_head_dim", 128),
        "ssm.time_step_rank": n_heads,
        "ssm.inner_size": n_heads * count("linear_value_head_dim", 128),
    }
    return hp


def _map_recurrent(c: TensorMap, blk: str, source: str, d: int, sizes: _Delta) -> None:
    """In transformers the value heads of one key head are neighbours. In GGUF they take turns."""
    n, size, (d_qk, d_v) = sizes.n_heads, sizes.value_size, sizes.widths
    order = np.arange(n).reshape(sizes.n_key_heads, -1).T.ravel().tolist()
    heads, values = ([range(h * width, (h + 1) * width) for h in order] for width in (1, size))
    qkv = [range(d_qk), *(range(d_qk + rows.start, d_qk + rows.stop) for rows in values)]
    c.copy(f"{blk}.attn_qkv", f"{source}.in_proj_qkv", d_qk + d_v, d, order=qkv)
    c.copy(f"{blk}.attn_gate", f"{source}.in_proj_z", d_v, d, order=values)
    c.copy(f"{blk}.ssm_alpha", f"{source}.in_proj_a", n, d, order=heads)
    c.copy(f"{blk}.ssm_beta", f"{source}.in_proj_b", n, d, order=heads)
    c.parameter(f"{blk}.ssm_conv1d.weight", f"{source}.conv1d.weight", d_qk + d_v, 1, sizes.n_taps, order=qkv)
    c.parameter(f"{blk}.ssm_dt.bias", f"{source}.dt_bias", n, order=heads)
    c.parameter(f"{blk}.ssm_a", f"{source}.A_log", n, order=heads, edit=lambda logs: -np.exp(logs))
    c.copy(f"{blk}.ssm_norm", f"{source}.norm", size)
    c.copy(f"{blk}.ssm_out", f"{source}.out_proj", d, d_v, columns=values)


def map_tensors(
    c: TensorMap, hp: Hyperparams, map_feed_forward: Callable[[TensorMap, Hyperparams, int], None] = map_gated
) -> None:
    d, d_q, d_kv = hp.n_embd, hp.n_head * hp.head_size, hp.n_head_kv * hp.head_size
    c.embedding_and_output("model.embed_tokens", "lm_head", hp.n_vocab, d)
    c.copy("output_norm", "model.norm", d, edit=add_one)
    for i, is_recurrent in enumerate(_recurrent_layers(hp)):
        blk, layer = f"blk.{i}", f"model.layers.{i}"
        c.copy(f"{blk}.attn_norm", f"{layer}.input_layernorm", d, edit=add_one)
        if is_recurrent:
            _map_recurrent(c, blk, f"{layer}.linear_attn", d, _Delta.of(hp))
        else:
            for part, n_out in (("q", 2 * d_q), ("k", d_kv), ("v", d_kv)):
                c.copy(f"{blk}.attn_{part}", f"{layer}.self_attn.{part}_proj", n_out, d)
            for part in "qk":
                c.copy(
                    f"{blk}.attn_{part}_norm", f"{layer}.self_attn.{part}_norm", hp.head_size, edit=add_one
                )
            c.copy(f"{blk}.attn_output", f"{layer}.self_attn.o_proj", d, d_q)
        c.copy(f"{blk}.post_attention_norm", f"{layer}.post_attention_layernorm", d, edit=add_one)
        map_feed_forward(c, hp, i)
    c.ignore("visual.*", "mtp.*")


register(
    Architecture(
        name="qwen35",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("qwen3_5", "qwen3_5_text"),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
