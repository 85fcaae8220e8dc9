"""MPT: ALiBi or learned positions, with an optional clamp and norms on queries and keys."""

from typing import TYPE_CHECKING

from ..building import TOKENS, ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_NONE, Architecture, TensorMap, register
from ._layers import Layers

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model = Layers(g, hp, w)
    table = model.table()
    clamp, max_bias = (hp.read(f"attention.{key}", float, 0.0) for key in ("clamp_kqv", "max_alibi_bias"))
    scale = hp.read("attention.scale", float, 0.0) or None
    x = model.add_positions(g.embed(table)) if w.shape("position_embd") else g.embed(table)
    for i in range(hp.n_layer):
        blk = model.block(i)
        q, k, v = (g.clamp(h, -clamp, clamp) if clamp > 0 else h for h in blk.qkv(blk.norm(x, "attn_norm")))
        if blk.w.shape("attn_q_norm"):  # over all heads at once
            q = g.heads(blk.norm(q.reshape(TOKENS, -1), "attn_q_norm"), hp.head_size)
            k = g.heads(blk.norm(k.reshape(TOKENS, -1), "attn_k_norm"), hp.head_size)
        x = x + blk.linear(g.attention(q, k, v, scale=scale, max_bias=max_bias), "attn_output", hp.n_embd)
        x = g.layer_output(x + blk.feed_forward(blk.norm(x, "ffn_norm"), g.gelu_erf), i)
    return model.logits(model.norm(x, "output_norm"), table)


def read_config(c: "Checkpoint") -> Hyperparams:
    attention = c.config.section("attn_config")
    c.require("norm_type", "low_precision_layernorm", "layernorm")
    c.require("logit_scale", None)
    c.require("alibi", True, section=attention)
    for key in ("qk_ln", "prefix_lm", "rope"):
        c.require(key, False, section=attention)
    c.forget("num_key_value_heads", "head_dim", "intermediate_size")
    c.alias(hidden_size="d_model", num_attention_heads="n_heads", num_hidden_layers="n_layers")
    c.alias(max_position_embeddings="max_seq_len")
    c.assume(tie_word_embeddings=True)
    if attention.get("attn_type") == "multiquery_attention":
        c.assume(num_key_value_heads=1)
    c.assume(num_key_value_heads=attention.get("kv_n_heads"))
    c.assume(intermediate_size=int(c.config.positive("expansion_ratio", 4) * c.config.count("hidden_size")))
    c.keys["attention.max_alibi_bias"] = attention.positive("alibi_bias_max", 8)
    for key, source in (("attention.clamp_kqv", "clip_qkv"), ("attention.scale", "softmax_scale")):
        if attention.get(source):
            c.keys[key] = attention.positive(source)
    return c.read_hyperparams(layer_norm_eps=c.config.positive("layer_norm_epsilon", 1e-5))


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d = hp.n_embd
    c.embedding_and_output("transformer.wte", "lm_head", hp.n_vocab, d)
    c.copy("output_norm", "transformer.norm_f", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"transformer.blocks.{i}"
        c.copy(f"{blk}.attn_norm", f"{layer}.norm_1", d)
        c.copy(f"{blk}.attn_qkv", f"{layer}.attn.Wqkv", d + 2 * hp.n_head_kv * hp.head_size, d)
        c.copy(f"{blk}.attn_output", f"{layer}.attn.out_proj", d, d)
        c.copy(f"{blk}.ffn_norm", f"{layer}.norm_2", d)
        c.copy(f"{blk}.ffn_up", f"{layer}.ffn.up_proj", hp.n_ff, d)
        c.copy(f"{blk}.ffn_down", f"{layer}.ffn.down_proj", d, hp.n_ff)


register(
    Architecture(
        name="mpt",
        forward=forward,
        rope_type=ROPE_NONE,
        model_types=("mpt",),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
