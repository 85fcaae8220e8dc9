"""GPT-2: learned positions, layer norms and a plain feed-forward."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_NONE, Architecture, TensorMap, register
from ._layers import Layers

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model = Layers(g, hp, w)
    table = model.table()
    x = model.add_positions(g.embed(table))
    for i in range(hp.n_layer):
        blk = model.block(i)
        x = x + blk.linear(g.attention(*blk.qkv(blk.norm(x, "attn_norm"))), "attn_output", hp.n_embd)
        x = g.layer_output(x + blk.feed_forward(blk.norm(x, "ffn_norm"), g.gelu), i)
    return model.logits(model.norm(x, "output_norm"), table)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
    c.require("scale_attn_weights", True)
    c.require("scale_attn_by_inverse_layer_idx", False)
    c.forget("num_key_value_heads", "head_dim", "intermediate_size")
    c.alias(hidden_size="n_embd", num_attention_heads="n_head", num_hidden_layers="n_layer")
    c.alias(max_position_embeddings="n_positions", intermediate_size="n_inner")
    c.assume(intermediate_size=4 * c.config.count("hidden_size"), max_position_embeddings=1024)
    c.assume(tie_word_embeddings=True)
    return c.read_hyperparams(layer_norm_eps=c.config.positive("layer_norm_epsilon", 1e-5))


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d = hp.n_embd
    c.embedding_and_output("transformer.wte", "lm_head", hp.n_vocab, d)
    c.copy("position_embd", "transformer.wpe", hp.n_ctx_train, d)
    c.copy("output_norm", "transformer.ln_f", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"transformer.h.{i}"
        c.copy(f"{blk}.attn_norm", f"{layer}.ln_1", d)
        c.copy(f"{blk}.attn_qkv", f"{layer}.attn.c_attn", 3 * d, d, transposed=True)
        c.copy(f"{blk}.attn_output", f"{layer}.attn.c_proj", d, d, transposed=True)
        c.copy(f"{blk}.ffn_norm", f"{layer}.ln_2", d)
        c.copy(f"{blk}.ffn_up", f"{layer}.mlp.c_fc", hp.n_ff, d, transposed=True)
        c.copy(f"{blk}.ffn_down", f"{layer}.mlp.c_proj", d, hp.n_ff, transposed=True)
    c.ignore("h.*.attn.bias", "h.*.attn.masked_bias")  # the causal mask


register(
    Architecture(
        name="gpt2",
        forward=forward,
        rope_type=ROPE_NONE,
        model_types=("gpt2",),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
