"""BLOOM: ALiBi, and a norm on the embedding."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_NONE, Architecture, TensorMap, register
from ._layers import Layers
from ._sources import map_grouped_block

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model = Layers(g, hp, w)
    table = model.table()
    x = model.norm(g.embed(table), "token_embd_norm")
    for i in range(hp.n_layer):
        blk = model.block(i)
        h = g.attention(*blk.qkv(blk.norm(x, "attn_norm")), max_bias=8.0)
        x = x + blk.linear(h, "attn_output", hp.n_embd)
        x = g.layer_output(x + blk.feed_forward(blk.norm(x, "ffn_norm"), g.gelu), i)
    return model.logits(model.norm(x, "output_norm"), table)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("apply_residual_connection_post_layernorm", False)
    c.forget("num_key_value_heads", "head_dim", "intermediate_size")
    c.alias(hidden_size="n_embed", num_attention_heads="n_head", num_hidden_layers="n_layer")
    c.alias(max_position_embeddings="seq_length")
    c.assume(tie_word_embeddings=True)
    c.assume(intermediate_size=4 * c.config.count("hidden_size"))
    return c.read_hyperparams(layer_norm_eps=c.config.positive("layer_norm_epsilon", 1e-5))


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d = hp.n_embd
    c.embedding_and_output("transformer.word_embeddings", "lm_head", hp.n_vocab, d)
    c.copy("token_embd_norm", "transformer.word_embeddings_layernorm", d)
    c.copy("output_norm", "transformer.ln_f", d)
    for i in range(hp.n_layer):
        c.copy(f"blk.{i}.attn_norm", f"transformer.h.{i}.input_layernorm", d)
        c.copy(f"blk.{i}.ffn_norm", f"transformer.h.{i}.post_attention_layernorm", d)
        map_grouped_block(c, hp, i)


register(
    Architecture(
        name="bloom",
        forward=forward,
        rope_type=ROPE_NONE,
        model_types=("bloom",),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
