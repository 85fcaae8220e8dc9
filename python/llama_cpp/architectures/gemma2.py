"""Gemma 2: a norm on both sides of each part, soft caps, and a window in every other layer."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_HALVES, Architecture, Edit, TensorMap, register
from ._layers import Layers, layer_windows
from ._sources import add_one, map_attention, map_gated

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


# What conversion has multiplied the queries by. A LoRA update of them needs the same.
FOLDED_SCALE = "attention.folded_query_scale"
_N_LAYERS_27B = 46
NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def implied_scale(hp: Hyperparams, n_layers_27b: int) -> float:
    """No key holds the scale of attention. The 27B models have their own, and are known by their depth."""
    return 1 / math.sqrt(hp.n_embd / hp.n_head if hp.n_layer == n_layers_27b else hp.head_size)


def run_layers(
    model: Layers, attend: Callable[[Layers, int, Tensor, Tensor, Tensor], Tensor], usual_cap: float
) -> Tensor:
    """`attend` takes a block, its index, and its queries, keys and values."""
    g, hp, table = model.g, model.hp, model.table()
    x = g.embed(table, math.sqrt(hp.n_embd))
    for i in range(hp.n_layer):
        blk = model.block(i)
        h = attend(blk, i, *blk.qkv(blk.rms_norm(x, "attn_norm")))
        x = x + blk.rms_norm(blk.linear(h, "attn_output", hp.n_embd), "post_attention_norm")
        h = blk.gated(blk.rms_norm(x, "ffn_norm"), g.gelu)
        x = g.layer_output(x + blk.rms_norm(h, "post_ffw_norm"), i)
    return capped_logits(model, x, table, usual_cap)


def capped_logits(model: Layers, x: Tensor, table: Tensor, usual_cap: float) -> Tensor:
    logits = model.logits(model.rms_norm(x, "output_norm"), table)
    cap = model.hp.read("final_logit_softcapping", float, usual_cap)
    return model.g.tanh(logits * (1 / cap)) * cap if cap else logits


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    windows, scale = layer_windows(hp, 2, 4096), implied_scale(hp, _N_LAYERS_27B)
    cap = hp.read("attn_logit_softcapping", float, 50.0)

    def attend(blk: Layers, i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k = g.rope(q, hp.rope), g.rope(k, hp.rope)
        return g.attention(q, k, v, scale=scale, window=windows[i], soft_cap=cap)

    return run_layers(Layers(g, hp, w), attend, 30.0)


def read_layout(c: "Checkpoint", period: int, n_layers_27b: int) -> Hyperparams:
    c.require("hidden_activation", "gelu_pytorch_tanh")
    c.require("use_bidirectional_attention", False)
    c.assume(num_attention_heads=8, num_key_value_heads=4, head_dim=256)
    c.assume(sliding_window=4096, tie_word_embeddings=True)
    hp = c.read_hyperparams(has_window=True)
    c.keys["attention.sliding_window"] = hp.sliding_window or hp.n_ctx_train  # absent, it would mean 4,096
    c.read_window_layers([(i + 1) % period > 0 for i in range(hp.n_layer)])
    scale = c.config.positive("query_pre_attn_scalar", 256) ** -0.5 / implied_scale(hp, n_layers_27b)
    if not math.isclose(scale, 1):
        c.keys[FOLDED_SCALE] = scale
    return hp


def read_config(c: "Checkpoint") -> Hyperparams:
    c.assume(max_position_embeddings=8192, attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        c.keys[key] = c.config.positive(key, 0.0)
    return read_layout(c, 2, _N_LAYERS_27B)


def map_layout(c: TensorMap, hp: Hyperparams, edit_q: Edit | None = None) -> None:
    c.embedding_and_output("model.embed_tokens", "lm_head", hp.n_vocab, hp.n_embd)
    c.copy("output_norm", "model.norm", hp.n_embd, edit=add_one)
    for i in range(hp.n_layer):
        for name, source in NORMS.items():
            c.copy(f"blk.{i}.{name}", f"model.layers.{i}.{source}", hp.n_embd, edit=add_one)
        map_attention(c, hp, i, edit_q)
        map_gated(c, hp, i)


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    scale = np.float32(hp.read(FOLDED_SCALE, float, 1.0))
    map_layout(c, hp, lambda rows: rows * scale)


register(
    Architecture(
        name="gemma2",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("gemma2",),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
