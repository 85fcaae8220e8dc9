"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other layer."""

from dataclasses import replace
from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from ..rope import BETA_FAST, BETA_SLOW
from . import ROPE_HALVES, Architecture, TensorMap, register
from ._layers import Layers, layer_windows
from ._sources import map_attention

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint

_LIMIT = 7.0
# gpt-oss was trained with a YaRN whose blend starts and ends between pairs, so that holds without this key.
_WHOLE_PAIRS = "rope.scaling.yarn_whole_pairs"
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def _expert_width(hp: Hyperparams) -> int:
    return hp._keys.count("expert_feed_forward_length", hp.n_ff)


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    def join(gate: Tensor, up: Tensor) -> Tensor:
        return g.gelu_quick(g.clamp(gate, most=_LIMIT)) * (g.clamp(up, -_LIMIT, _LIMIT) + 1)

    model = Layers(g, hp, w)
    factors = hp.rope.factors(whole_pairs=hp.read(_WHOLE_PAIRS, bool, False))
    table, rope = model.table(), replace(hp.rope, ext_factor=0.0, attn_factor=hp.rope.gain)
    x = g.embed(table)
    for i, window in enumerate(layer_windows(hp, 2, 128)):
        blk = model.block(i)
        q, k, v = blk.qkv(blk.rms_norm(x, "attn_norm"))
        sinks = blk.w.array("attn_sinks", hp.n_head)
        h = g.attention(g.rope(q, rope, factors), g.rope(k, rope, factors), v, window=window, sinks=sinks)
        x = x + blk.linear(h, "attn_output", hp.n_embd)
        h = blk.experts(blk.rms_norm(x, "post_attention_norm"), _expert_width(hp), join)
        x = g.layer_output(x + h, i)
    return model.logits(model.rms_norm(x, "output_norm"), table)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("swiglu_limit", _LIMIT)
    c.require("swiglu_alpha", 1.702)
    c.alias(num_local_experts="num_experts")
    c.assume(head_dim=64, num_key_value_heads=8, sliding_window=128, rms_norm_eps=1e-5)
    c.assume(rope_theta=150000.0, max_position_embeddings=131072)
    key = "rope_scaling" if c.config.get("rope_scaling") else "rope_parameters"
    c.settings[key] = c.config.get(key) or _YARN
    scaling = c.config.section(key)
    # llama.cpp takes no frequencies for this architecture, so keys must be able to state the scaling.
    c.require("rope_type", "yarn", "default", "linear", section=scaling)
    c.require("beta_fast", BETA_FAST, section=scaling)
    c.require("beta_slow", BETA_SLOW, section=scaling)
    if scaling.flag("truncate", True):
        c.keys[_WHOLE_PAIRS] = True
    c.settings[key] = c.settings[key] | {"truncate": True}
    c.read_experts(c.config.count("num_local_experts", 128), 4)
    hp = c.read_hyperparams(has_window=True)
    c.keys["expert_feed_forward_length"] = hp.n_ff
    c.keys["attention.sliding_window"] = hp.sliding_window or hp.n_ctx_train  # absent, it would mean 128
    c.read_window_layers([i % 2 == 0 for i in range(hp.n_layer)])
    return hp


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d, n_experts = hp.n_embd, hp.read("expert_count", int)
    c.embedding_and_output("model.embed_tokens", "lm_head", hp.n_vocab, d)
    c.copy("output_norm", "model.norm", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"model.layers.{i}"
        c.copy(f"{blk}.attn_norm", f"{layer}.input_layernorm", d)
        map_attention(c, hp, i)
        c.parameter(f"{blk}.attn_sinks.weight", f"{layer}.self_attn.sinks", hp.n_head)
        c.copy(f"{blk}.post_attention_norm", f"{layer}.post_attention_layernorm", d)
        c.copy(f"{blk}.ffn_gate_inp", f"{layer}.mlp.router", n_experts, d)
        c.interleaved_experts(blk, f"{layer}.mlp.experts", n_experts, _expert_width(hp), d)


register(
    Architecture(
        name="gpt-oss",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("gpt_oss",),
        read_config=read_config,
        map_tensors=map_tensors,
        quant_method="mxfp4",
    )
)
