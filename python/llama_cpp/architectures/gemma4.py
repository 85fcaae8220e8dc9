"""Gemma 4's text model. Its window layers and its full ones have heads of their own size, and their own RoPE.

The small models give each layer an embedding of its own, and their last layers read earlier ones' caches.
The large ones make the full layers' values from their keys, and may have experts beside each feed-forward.
"""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..building import TOKENS, ModelGraph, Tensor, Weights
from ..errors import UnsupportedError
from ..hyperparams import MAX_LAYERS, MAX_WIDTH, Hyperparams
from ..rope import Rope
from . import ROPE_HALVES, Architecture, TensorMap, gemma2, register
from ._layers import Layers, layer_windows
from ._sources import map_gated

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint

_INPUT_WIDTH, _N_SHARED = "embedding_length_per_layer_input", "attention.shared_kv_layers"
_STILL = 1e30  # the factor of a pair that RoPE does not turn
_EXPERTS_NORMS = {
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def _head_size(hp: Hyperparams, window: int | None) -> int:
    return hp._keys.count("attention.key_length_swa", hp.head_size) if window else hp.head_size


def _n_caching(hp: Hyperparams) -> int:
    """How many layers have a cache. Each later one reads that of the last of its own kind."""
    windows, n = layer_windows(hp, 6), hp.n_layer - hp._keys.count(_N_SHARED, 0, least=0, most=hp.n_layer)
    if set(windows[:n]) != set(windows):
        raise UnsupportedError(
            f"'{hp._keys.origin}' has layers that read the cache of another model, as an assistant does. "
            "Use the model that it assists."
        )
    return n


def _layer_inputs(model: Layers, x: Tensor, width: int) -> Tensor:
    """(tokens, layers, width): a row of a second table, with a projection of the embedding `x`."""
    g, hp = model.g, model.hp
    table = model.w("per_layer_token_embd", hp.n_vocab, hp.n_layer * width)
    projected = model.linear(x, "per_layer_model_proj", hp.n_layer * width) * hp.n_embd**-0.5
    # A given vector has no token, and takes the row of padding, 0, which is the index of the best of one.
    rows = g.get_rows(table, g.top_k(x[:, :1], 1)) if g._variant.reads == "embeddings" else g.embed(table)
    normed = model.rms_norm(g.heads(projected, width), "per_layer_proj_norm")
    return (normed + rows.reshape(TOKENS, -1, width) * math.sqrt(width)) * math.sqrt(0.5)


def _feed_forward(blk: Layers, x: Tensor) -> Tensor:
    g, hp = blk.g, blk.hp
    h = blk.gated(blk.rms_norm(x, "ffn_norm"), g.gelu)
    if not blk.w.shape("ffn_gate_inp"):
        return h
    routed_by = g.rms_norm(x, blk.w.array("ffn_gate_inp.scale", hp.n_embd) * hp.n_embd**-0.5, hp.eps)
    d_expert = hp._keys.count("expert_feed_forward_length")
    mixed = blk.experts(
        blk.rms_norm(x, "pre_ffw_norm_2"), d_expert, lambda gate, up: g.gelu(gate) * up, routed_by
    )
    return blk.rms_norm(h, "post_ffw_norm_1") + blk.rms_norm(mixed, "post_ffw_norm_2")


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    model, keys = Layers(g, hp, w), hp._keys
    table, factors, n_caching = model.table(), model.rope_factors(), _n_caching(hp)
    n_turned = keys.count("rope.dimension_count_swa", _head_size(hp, 1))
    local = Rope(n_turned, keys.positive("rope.freq_base_swa", 10000.0), pairs_halves=True)
    x = g.embed(table, math.sqrt(hp.n_embd))
    inputs = _layer_inputs(model, x, width) if (width := keys.count(_INPUT_WIDTH, 0, least=0)) else None
    caches: dict[int | None, tuple[Tensor, Tensor]] = {}
    for i, window in enumerate(layer_windows(hp, 6)):
        blk = Layers(g, replace(hp.block(i), head_size=_head_size(hp, window)), w.block(i))
        h, turn = blk.rms_norm(x, "attn_norm"), (local, None) if window else (hp.rope, factors)
        if i < n_caching:
            q, k, v = blk.qkv(h, may_lack_values=True)
            caches[window] = g.rope(blk.rms_norm(k, "attn_k_norm"), *turn), g.rms_norm(v, eps=hp.eps)
        else:
            q = g.heads(blk.linear(h, "attn_q", hp.n_head * blk.hp.head_size), blk.hp.head_size)
            blk.w.ignore("attn_k*", "attn_v.*")  # the published files have them all the same
        h = g.attention(
            g.rope(blk.rms_norm(q, "attn_q_norm"), *turn), *caches[window], scale=1, window=window
        )
        x = x + blk.rms_norm(blk.linear(h, "attn_output", hp.n_embd), "post_attention_norm")
        x = x + blk.rms_norm(_feed_forward(blk, x), "post_ffw_norm")
        if inputs is not None:
            h = g.gelu(blk.linear(x, "inp_gate", width)) * inputs[:, i]
            x = x + blk.rms_norm(blk.linear(h, "proj", hp.n_embd), "post_norm")
        scale = blk.w.values("layer_output_scale", 1)
        x = g.layer_output(x if scale is None else x * float(scale[0]), i)
    return gemma2.capped_logits(model, x, table, 30.0)


def _read_full_heads(c: "Checkpoint", has_window: list[bool]) -> tuple[int, int]:
    """The full layers' head size and number of key heads. transformers now states them for each layer."""
    config, n_heads = c.config, c.config.count("num_key_value_heads")
    if "per_layer_config" not in config:
        own = config.count("num_global_key_value_heads", n_heads)
        return config.count("global_head_dim", 512), own if config.flag(
            "attention_k_eq_v", False
        ) else n_heads
    stated = config.section("per_layer_config")
    layers = {key.lstrip("0") or "0": stated.get(key) for key in stated if stated.get(key)}
    last = stated.section(next((key for key in stated if stated.get(key)), ""))
    alike = {str(i): {key: last.get(key) for key in last} for i, flag in enumerate(has_window) if not flag}
    if (layers and layers != alike) or set(last) - {"head_dim", "num_key_value_heads"}:
        raise UnsupportedError(
            f"'{config.origin}' has a per_layer_config that cannot be converted. "
            "It may only give all full layers one head_dim and one num_key_value_heads."
        )
    return last.count("head_dim", config.count("head_dim")), last.count("num_key_value_heads", n_heads)


def read_config(c: "Checkpoint") -> Hyperparams:
    config, count = c.config, c.config.count
    c.require("hidden_activation", "gelu_pytorch_tanh")
    c.require("use_bidirectional_attention", "vision", False)  # which leaves text causal
    c.require("attention_bias", False)
    is_unified = "unified" in config.text("model_type")
    c.assume(head_dim=256, num_attention_heads=8, num_key_value_heads=4, tie_word_embeddings=True)
    c.assume(sliding_window=1024 if is_unified else 512, max_position_embeddings=131072)
    c.assume(hidden_size_per_layer_input=0 if is_unified else 256)
    c.alias(moe_intermediate_size="expert_intermediate_size")
    n_layer = count("num_hidden_layers", most=MAX_LAYERS)
    has_window = c.layers_of_kind("sliding_attention", [(i + 1) % 6 > 0 for i in range(n_layer)])
    has_window[-1] = False  # as in transformers, whatever the config says
    d_local, n_local = count("head_dim", most=MAX_WIDTH), count("num_key_value_heads")
    c.settings["head_dim"], c.settings["num_key_value_heads"] = _read_full_heads(c, has_window)

    by_kind = config.section("rope_parameters")
    local, full = by_kind.section("sliding_attention"), by_kind.section("full_attention")
    c.require("rope_type", "default", section=local)
    c.require("rope_type", "proportional", "default", section=full)
    c.require("rope_scaling", None)
    c.settings["rope_parameters"] = {"rope_theta": full.positive("rope_theta", 1e6)}
    hp = c.read_hyperparams(has_window=True)
    factors = np.ones(hp.head_size // 2, np.float32)
    if full.get("rope_type") != "default":
        share = full.positive("partial_rotary_factor", 1.0 if "rope_type" in full else 0.25)
        factors *= full.positive("factor", 1.0)
        factors[int(share * hp.head_size // 2) :] = _STILL
    c.add("rope_freqs", factors)

    n_shared = count("num_kv_shared_layers", 0, least=0, most=n_layer)
    c.keys |= {
        "attention.sliding_window": count("sliding_window"),
        "attention.sliding_window_pattern": has_window,
        "attention.key_length_swa": d_local,
        "attention.value_length_swa": d_local,
        "rope.dimension_count_swa": d_local,
        "rope.freq_base_swa": local.positive("rope_theta", 10000.0),
        "final_logit_softcapping": config.positive("final_logit_softcapping", 0.0),
        _N_SHARED: n_shared,
        _INPUT_WIDTH: count("hidden_size_per_layer_input", 0, least=0),
        "attention.keys_are_values": config.flag("attention_k_eq_v", False),
    }
    if n_local != hp.n_head_kv:
        c.keys["attention.head_count_kv"] = [n_local if flag else hp.n_head_kv for flag in has_window]
    if config.flag("use_double_wide_mlp", False):
        c.keys["feed_forward_length"] = [hp.n_ff] * (n_layer - n_shared) + [2 * hp.n_ff] * n_shared
    if config.flag("enable_moe_block", False):
        c.alias(num_experts_per_tok="top_k_experts")
        c.read_experts(count("num_experts"), count("top_k_experts"))
        c.keys["expert_feed_forward_length"] = count("moe_intermediate_size")
    return hp


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d, width, n_experts = hp.n_embd, hp.read(_INPUT_WIDTH, int, 0), hp.read("expert_count", int, 0)
    n_caching = _n_caching(hp)
    c.embedding_and_output("model.embed_tokens", "lm_head", hp.n_vocab, d)
    c.copy("output_norm", "model.norm", d)
    if width:
        c.copy("per_layer_token_embd", "model.embed_tokens_per_layer", hp.n_vocab, hp.n_layer * width)
        c.copy("per_layer_model_proj", "model.per_layer_model_projection", hp.n_layer * width, d)
        c.copy("per_layer_proj_norm", "model.per_layer_projection_norm", width)
    for i, window in enumerate(layer_windows(hp, 6)):
        blk, layer, d_head = f"blk.{i}", f"model.layers.{i}", _head_size(hp, window)
        for name, source in (gemma2.NORMS | (_EXPERTS_NORMS if n_experts else {})).items():
            c.copy(f"{blk}.{name}", f"{layer}.{source}", d)
        c.copy(f"{blk}.attn_q", f"{layer}.self_attn.q_proj", hp.n_head * d_head, d)
        c.copy(f"{blk}.attn_q_norm", f"{layer}.self_attn.q_norm", d_head)
        if i < n_caching:
            for part in "k" if not window and hp.read("attention.keys_are_values", bool, False) else "kv":
                c.copy(
                    f"{blk}.attn_{part}", f"{layer}.self_attn.{part}_proj", hp.block(i).n_head_kv * d_head, d
                )
            c.copy(f"{blk}.attn_k_norm", f"{layer}.self_attn.k_norm", d_head)
        else:
            c.ignore(f"layers.{i}.self_attn.[kv]_*")
        c.copy(f"{blk}.attn_output", f"{layer}.self_attn.o_proj", d, hp.n_head * d_head)
        map_gated(c, hp, i)
        if n_experts:
            c.copy(f"{blk}.ffn_gate_inp", f"{layer}.router.proj", n_experts, d)
            c.parameter(f"{blk}.ffn_gate_inp.scale", f"{layer}.router.scale", d)
            c.experts(blk, f"{layer}.experts", n_experts, hp.read("expert_feed_forward_length", int), d)
            c.parameter(f"{blk}.ffn_down_exps.scale", f"{layer}.router.per_expert_scale", n_experts)
        if width:
            c.copy(f"{blk}.inp_gate", f"{layer}.per_layer_input_gate", width, d)
            c.copy(f"{blk}.proj", f"{layer}.per_layer_projection", d, width)
            c.copy(f"{blk}.post_norm", f"{layer}.post_per_layer_input_norm", d)
        c.parameter(f"{blk}.layer_output_scale.weight", f"{layer}.layer_scalar", 1)
    c.ignore("vision_*", "audio_*", "embed_vision.*", "embed_audio.*")


register(
    Architecture(
        name="gemma4",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
