"""Phi-3, Phi-3.5 and Phi-4: Llama's layout with joined matrices, LongRoPE, and RoPE on part of a head."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_HALVES, Architecture, TensorMap, register
from ._layers import Layers

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model = Layers(g, hp, w)
    table, factors = model.table(), model.rope_factors()
    x = g.embed(table)
    for i in range(hp.n_layer):
        blk = model.block(i)
        q, k, v = blk.qkv(blk.rms_norm(x, "attn_norm"))
        q, k = g.rope(q, hp.rope, factors), g.rope(k, hp.rope, factors)
        x = x + blk.linear(g.attention(q, k, v, window=hp.sliding_window), "attn_output", hp.n_embd)

        h = blk.linear(blk.rms_norm(x, "ffn_norm"), "ffn_up", 2 * hp.n_ff)
        h = g.silu(h[:, : hp.n_ff]) * h[:, hp.n_ff :]
        x = g.layer_output(x + blk.linear(h, "ffn_down", hp.n_embd), i)
    return model.logits(model.rms_norm(x, "output_norm"), table)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("hidden_act", "silu", "swish")
    c.assume(rms_norm_eps=1e-5, max_position_embeddings=4096)
    return c.read_hyperparams(has_window=True, has_long_rope=True)


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d, d_q, d_kv = hp.n_embd, hp.n_head * hp.head_size, hp.n_head_kv * hp.head_size
    c.embedding_and_output("model.embed_tokens", "lm_head", hp.n_vocab, d)
    c.copy("output_norm", "model.norm", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"model.layers.{i}"
        c.copy(f"{blk}.attn_norm", f"{layer}.input_layernorm", d)
        c.copy(f"{blk}.attn_qkv", f"{layer}.self_attn.qkv_proj", d_q + 2 * d_kv, d)
        c.copy(f"{blk}.attn_output", f"{layer}.self_attn.o_proj", d, d_q)
        c.copy(f"{blk}.ffn_norm", f"{layer}.post_attention_layernorm", d)
        c.copy(f"{blk}.ffn_up", f"{layer}.mlp.gate_up_proj", 2 * hp.n_ff, d)
        c.copy(f"{blk}.ffn_down", f"{layer}.mlp.down_proj", d, hp.n_ff)


register(
    Architecture(
        name="phi3",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("phi3",),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
