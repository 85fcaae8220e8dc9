"""Falcon: attention and feed-forward side by side, behind one norm (7B) or one each (40B)."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_HALVES, Architecture, TensorMap, register
from ._layers import Layers
from ._sources import map_grouped_block

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model = Layers(g, hp, w)
    table, factors = model.table(), model.rope_factors()
    x = g.embed(table)
    for i in range(hp.n_layer):
        blk = model.block(i)
        h = blk.norm(x, "attn_norm")
        q, k, v = blk.qkv(blk.norm(x, "attn_norm_2") if blk.w.shape("attn_norm_2") else h)
        q, k = g.rope(q, hp.rope, factors), g.rope(k, hp.rope, factors)
        x = x + blk.linear(g.attention(q, k, v), "attn_output", hp.n_embd)
        x = g.layer_output(x + blk.feed_forward(h, g.gelu_erf), i)
    return model.logits(model.norm(x, "output_norm"), table)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("alibi", False)
    c.require("parallel_attn", True)
    c.require("activation", "gelu")
    c.forget("num_key_value_heads", "head_dim", "intermediate_size")
    c.alias(hidden_size="n_embed", num_attention_heads="n_head", num_hidden_layers="n_layer")
    c.alias(num_kv_heads="n_head_kv", intermediate_size="ffn_hidden_size")
    c.assume(intermediate_size=4 * c.config.count("hidden_size"), tie_word_embeddings=True)
    n_head = c.config.count("num_attention_heads")
    if c.config.flag("new_decoder_architecture", c.config.text("model_type") == "RefinedWeb"):
        c.settings["num_key_value_heads"] = c.config.count("num_kv_heads", n_head)
    else:
        c.settings["num_key_value_heads"] = 1 if c.config.flag("multi_query", True) else n_head
    return c.read_hyperparams(layer_norm_eps=c.config.positive("layer_norm_epsilon", 1e-5))


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d = hp.n_embd
    c.embedding_and_output("transformer.word_embeddings", "lm_head", hp.n_vocab, d)
    c.copy("output_norm", "transformer.ln_f", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"transformer.h.{i}"
        if c.has(f"{layer}.ln_attn"):
            c.copy(f"{blk}.attn_norm", f"{layer}.ln_mlp", d)
            c.copy(f"{blk}.attn_norm_2", f"{layer}.ln_attn", d)
        else:
            c.copy(f"{blk}.attn_norm", f"{layer}.input_layernorm", d)
        map_grouped_block(c, hp, i)


register(
    Architecture(
        name="falcon",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("falcon", "RefinedWeb", "RefinedWebModel"),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
