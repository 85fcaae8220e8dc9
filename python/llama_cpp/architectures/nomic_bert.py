"""Nomic's encoder: BERT with RoPE and a gated feed-forward."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_HALVES, Architecture, TensorMap, bert, register
from ._layers import Layers

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model = Layers(g, hp, w)
    factors = model.rope_factors()
    x = model.norm(bert.embed_tokens(model), "token_embd_norm")
    for i in range(hp.n_layer):
        blk = model.block(i)
        q, k, v = blk.qkv(x)
        h = g.attention(g.rope(q, hp.rope, factors), g.rope(k, hp.rope, factors), v)
        x = blk.norm(x + blk.linear(h, "attn_output", hp.n_embd), "attn_output_norm")
        x = g.layer_output(blk.norm(x + blk.gated(x, g.silu), "layer_output_norm"), i)
    return g.output(x)


def read_config(c: "Checkpoint") -> Hyperparams:
    """Nomic's own code and transformers have different names for the settings."""
    c.require("hidden_act", "silu", "swish")
    c.require("activation_function", "swiglu")
    c.require("rotary_emb_fraction", 1)
    for key in ("prenorm", "causal", "rotary_emb_interleaved", "use_rms_norm", "moe_every_n_layers"):
        c.require(key, False)
    c.forget("num_key_value_heads")
    c.alias(hidden_size="n_embd", num_attention_heads="n_head", num_hidden_layers="n_layer")
    c.alias(intermediate_size="n_inner", rope_theta="rotary_emb_base", layer_norm_eps="layer_norm_epsilon")
    c.alias(max_position_embeddings="max_trained_positions")
    c.assume(rope_theta=1000.0)
    c.keys["token_type_count"] = c.config.count("type_vocab_size", 2)
    return c.read_hyperparams(layer_norm_eps=c.config.positive("layer_norm_eps", 1e-12))


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d, d_q = hp.n_embd, hp.n_head * hp.head_size
    bert.map_embeddings(c, hp)
    c.copy("token_embd_norm", "emb_ln", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"encoder.layers.{i}"
        c.copy(f"{blk}.attn_qkv", f"{layer}.attn.Wqkv", 3 * d_q, d)
        c.copy(f"{blk}.attn_output", f"{layer}.attn.out_proj", d, d_q)
        c.copy(f"{blk}.attn_output_norm", f"{layer}.norm1", d)
        c.copy(f"{blk}.ffn_up", f"{layer}.mlp.fc11", hp.n_ff, d)
        c.copy(f"{blk}.ffn_gate", f"{layer}.mlp.fc12", hp.n_ff, d)
        c.copy(f"{blk}.ffn_down", f"{layer}.mlp.fc2", d, hp.n_ff)
        c.copy(f"{blk}.layer_output_norm", f"{layer}.norm2", d)


register(
    Architecture(
        name="nomic-bert",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("nomic_bert",),
        read_config=read_config,
        map_tensors=map_tensors,
        is_causal=False,
    )
)
