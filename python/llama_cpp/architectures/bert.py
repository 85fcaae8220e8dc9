"""BERT and XLM-RoBERTa, for embeddings and reranking: MiniLM, BGE, E5 and their like."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_NONE, Architecture, TensorMap, register
from ._layers import Layers

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint

_POSITIONS = "embeddings.position_embeddings"


def _rows(model: Layers, name: str) -> NDArray[np.float32] | None:
    stored, d = model.w.shape(name) or (), model.hp.n_embd
    values = model.w.values(name, *stored[:-1], d)
    return None if values is None else values.reshape(-1, d)


def embed_tokens(model: Layers) -> Tensor:
    """A single text has token type 0 throughout."""
    x, types = model.g.embed(model.table()), _rows(model, "token_types")
    return x if types is None else x + types[0]


def _embed_pairs(model: Layers) -> Tensor:
    """The table of positions is there once for each token type, so a position tells both."""
    types, positions = _rows(model, "token_types"), _rows(model, "position_embd")
    assert types is not None and positions is not None
    table = np.concatenate([positions + types[0], positions + types[1]])
    return model.g.embed(model.table()) + model.g.get_rows(table, model.g.positions)


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model = Layers(g, hp, w)
    x = _embed_pairs(model) if g._variant.reads == "pairs" else model.add_positions(embed_tokens(model))
    x = model.norm(x, "token_embd_norm")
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
    hp = c.read_hyperparams(layer_norm_eps=c.config.positive("layer_norm_eps", 1e-12))
    c.read_encoder_head(hp.n_embd)
    if c.config.text("model_type") == "bert":
        return hp
    # RoBERTa counts positions from the one after its padding token's id. GGUF leaves out the rows before.
    n_unused = c.config.count("pad_token_id", 1, least=0, most=hp.n_ctx_train - 2) + 1
    c.drop_rows(_POSITIONS, n_unused, hp.n_ctx_train, hp.n_embd)
    c.keys["context_length"] = hp.n_ctx_train - n_unused
    return replace(hp, n_ctx_train=hp.n_ctx_train - n_unused)


def map_embeddings(c: TensorMap, hp: Hyperparams) -> None:
    c.copy("token_embd", "embeddings.word_embeddings", hp.n_vocab, hp.n_embd)
    c.copy("token_types", "embeddings.token_type_embeddings", hp.read("token_type_count", int, 2), hp.n_embd)
    c.ignore("embeddings.*_ids", "pooler.*", "cls.*", "lm_head.*")  # buffers, and the heads of pre-training


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d = hp.n_embd
    map_embeddings(c, hp)
    c.copy("position_embd", _POSITIONS, hp.n_ctx_train, d)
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
        model_types=("bert", "xlm-roberta"),
        read_config=read_config,
        map_tensors=map_tensors,
        is_causal=False,
        may_rerank=True,
    )
)
