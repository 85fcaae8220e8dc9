"""BERT, as an encoder for embeddings: MiniLM, BGE, E5 and their like."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_NONE, Architecture, TensorMap, register
from ._layers import Layers

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def embed_tokens(model: Layers) -> Tensor:
    """A single text has token type 0 throughout."""
    x, d = model.g.embed(model.table()), model.hp.n_embd
    stored = model.w.shape("token_types") or ()
    types = model.w.values("token_types", *stored[:-1], d)
    return x if types is None else x + types.reshape(-1, d)[0]


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model = Layers(g, hp, w)
    x = model.norm(model.add_positions(embed_tokens(model)), "token_embd_norm")
    for i in range(hp.n_layer):
        blk = model.block(i)
        x = blk.norm(x + blk.linear(g.attention(*blk.qkv(x)), "attn_output", hp.n_embd), "attn_output_norm")
        x = g.layer_output(blk.norm(x + blk.feed_forward(x, g.gelu_erf), "layer_output_norm"), i)
    return g.output(x)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("hidden_act", "gelu")
    c.require("position_embedding_type", "absolute")
    c.require("is_decoder", False)
    c.forget("num_key_value_heads", "head_dim")
    c.assume(max_position_embeddings=512)
    c.keys["token_type_count"] = c.config.count("type_vocab_size", 2)
    return c.read_hyperparams(layer_norm_eps=c.config.positive("layer_norm_eps", 1e-12))


def map_embeddings(c: TensorMap, hp: Hyperparams) -> None:
    c.copy("token_embd", "embeddings.word_embeddings", hp.n_vocab, hp.n_embd)
    c.copy("token_types", "embeddings.token_type_embeddings", hp.read("token_type_count", int, 2), hp.n_embd)
    c.ignore("embeddings.*_ids", "pooler.*", "cls.*")  # buffers, and the heads of pre-training


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d = hp.n_embd
    map_embeddings(c, hp)
    c.copy("position_embd", "embeddings.position_embeddings", hp.n_ctx_train, d)
    c.copy("token_embd_norm", "embeddings.LayerNorm", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"encoder.layer.{i}"
        for part in ("query", "key", "value"):
            c.copy(f"{blk}.attn_{part[0]}", f"{layer}.attention.self.{part}", d, d)
        c.copy(f"{blk}.attn_output", f"{layer}.attention.output.dense", d, d)
        c.copy(f"{blk}.attn_output_norm", f"{layer}.attention.output.LayerNorm", d)
        c.copy(f"{blk}.ffn_up", f"{layer}.intermediate.dense", hp.n_ff, d)
        c.copy(f"{blk}.ffn_down", f"{layer}.output.dense", d, hp.n_ff)
        c.copy(f"{blk}.layer_output_norm", f"{layer}.output.LayerNorm", d)


register(
    Architecture(
        name="bert",
        forward=forward,
        rope_type=ROPE_NONE,
        model_types=("bert",),
        read_config=read_config,
        map_tensors=map_tensors,
        is_causal=False,
    )
)
