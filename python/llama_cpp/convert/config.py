"""Reads the keys of config.json that the decoders of transformers share."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..architectures import Architecture, find_for_model_type
from ..errors import UnsupportedError
from ..fields import Fields, is_number
from ..hyperparams import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, Hyperparams
from ..rope import BETA_FAST, BETA_SLOW, Rope, yarn_gain
from .files import CONFIG, read_object

# What each RoPE frequency is divided by, by the tensor's name.
_Factors: TypeAlias = dict[str, NDArray[np.float32]]

_ROPE_TYPES = ("default", "linear", "yarn", "llama3")
_LONG_ROPE_TYPES = ("longrope", "su")


def read_config(folder: Path) -> tuple[dict[str, Any], Architecture]:
    """Needs no weights, so a model that we cannot convert is refused before they are downloaded."""
    settings = read_object(folder / CONFIG)
    config = Fields(settings, str(folder / CONFIG))
    architecture = find_for_model_type(config.text("model_type"))
    method = config.section("quantization_config").text("quant_method", "an unnamed method")
    if "quantization_config" in config and method != architecture.quant_method:
        raise UnsupportedError(
            f"'{config.origin}' describes a model that is already quantized, with {method}. "
            "Use the original model, or a GGUF of it."
        )
    # Of a multimodal model, the text part is converted. Its token ids may stand outside.
    text, is_tied = config.section("text_config"), config.get("tie_word_embeddings") is True
    settings |= {key: text.get(key) for key in text if not (key.endswith("_token_id") and key in config)}
    if is_tied:
        settings["tie_word_embeddings"] = True
    _rope_settings(config, _ROPE_TYPES + _LONG_ROPE_TYPES)
    return settings, architecture


def read_hyperparams(
    config: Fields, *, has_window: bool, has_long_rope: bool, has_partial_rope: bool, eps: float | None
) -> tuple[Hyperparams, _Factors]:
    """Also gives RoPE's factors, where keys cannot state the scaling."""
    n_embd = config.count("hidden_size", most=MAX_WIDTH)
    n_head = config.count("num_attention_heads", most=min(MAX_HEADS, n_embd))
    head_size = config.count("head_dim", n_embd // n_head, most=MAX_WIDTH // n_head)
    n_ctx_train = config.count("max_position_embeddings", 2048)
    if has_long_rope:
        rope, factors = _read_long_rope(config, head_size, n_ctx_train)
    else:
        rope, factors = _read_rope(config, head_size, n_ctx_train, has_partial_rope)
    window = config.count("sliding_window", 0, least=0) if has_window else 0
    hyperparams = Hyperparams(
        n_vocab=config.count("vocab_size", most=MAX_WIDTH),
        n_ctx_train=n_ctx_train,
        n_embd=n_embd,
        n_layer=config.count("num_hidden_layers", most=MAX_LAYERS),
        n_ff=config.count("intermediate_size", most=MAX_WIDTH),
        n_head=n_head,
        n_head_kv=config.count("num_key_value_heads", n_head, most=MAX_HEADS),
        head_size=head_size,
        eps=eps or config.positive("rms_norm_eps", 1e-6),
        rope=rope,
        sliding_window=window or None,
    )
    hyperparams._check(config.origin)
    return hyperparams, factors


def _read_rope(
    config: Fields, head_size: int, n_ctx_train: int, may_be_partial: bool
) -> tuple[Rope, _Factors]:
    kind, settings = _rope_settings(config, _ROPE_TYPES)
    share = _setting(config, settings, "partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and not may_be_partial):
        raise UnsupportedError(f"'{config.origin}' has a partial_rotary_factor, which cannot be converted.")
    n_dims = int(head_size * share) if share < 1 else head_size - head_size % 2
    rope = Rope(n_dims, base=_setting(config, settings, "rope_theta", 10000.0))
    if kind == "linear":
        return replace(rope, scale=1 / settings.positive("factor")), {}
    if kind == "yarn":
        # transformers lets the config's own key win over the section's.
        key = "original_max_position_embeddings"
        return _yarn(rope, settings, n_ctx_train, config.count(key, settings.count(key, n_ctx_train)))
    return rope, {"rope_freqs": _llama3_factors(rope, settings)} if kind == "llama3" else {}


def _setting(config: Fields, settings: Fields, key: str, default: float) -> float:
    return settings.positive(key, config.positive(key, default))


def _read_long_rope(config: Fields, head_size: int, n_ctx_train: int) -> tuple[Rope, _Factors]:
    """Phi-3's, whose first configs called it "su" or "yarn"."""
    kind, settings = _rope_settings(config, ("default", *_LONG_ROPE_TYPES, "yarn"))
    n_dims = int(head_size * min(1, _setting(config, settings, "partial_rotary_factor", 1.0)))
    rope = Rope(n_dims, base=_setting(config, settings, "rope_theta", 10000.0))
    if kind == "default":
        return rope, {}

    def are_factors(value: object) -> bool:
        return (
            isinstance(value, list)
            and len(value) == n_dims // 2
            and all(is_number(v) and v > 0 for v in value)
        )

    needed = f"a list of {n_dims // 2} positive numbers"
    factors = {
        f"rope_factors_{name}": np.array(
            settings.checked(f"{name}_factor", None, are_factors, needed), np.float32
        )
        for name in ("long", "short")
    }
    key = "original_max_position_embeddings"
    n_ctx_orig = config.count(key, settings.count(key, 4096, least=2), least=2)
    stretch = max(1, settings.positive("factor", n_ctx_train / n_ctx_orig))
    gain = settings.positive("attention_factor", math.sqrt(1 + math.log(stretch, n_ctx_orig)))
    return replace(rope, attn_factor=gain, n_ctx_orig=n_ctx_orig), factors


def _yarn(plain: Rope, settings: Fields, n_ctx_train: int, n_ctx_orig: int) -> tuple[Rope, _Factors]:
    def stated(key: str, default: float) -> float:
        return default if settings.get(key) == 0 else settings.positive(key, default)

    factor = settings.positive("factor", n_ctx_train / n_ctx_orig)
    weight, weight_of_all = stated("mscale", 0), stated("mscale_all_dim", 0)
    usual_gain = yarn_gain(factor)
    if weight and weight_of_all:
        usual_gain = yarn_gain(factor, weight) / yarn_gain(factor, weight_of_all)
    gain = settings.positive("attention_factor", usual_gain)
    rope = replace(
        plain,
        scale=1 / factor,
        attn_factor=gain / yarn_gain(factor),
        ext_factor=1.0,
        n_ctx_orig=n_ctx_orig,
        beta_fast=stated("beta_fast", BETA_FAST),
        beta_slow=stated("beta_slow", BETA_SLOW),
    )
    if rope.beta_fast < rope.beta_slow:
        settings.refuse("beta_fast", f"at least beta_slow, {rope.beta_slow:g},")
    if rope.base <= 1:
        settings.refuse("rope_theta", "a number over 1")
    whole_pairs = settings.flag("truncate", True)
    factors = rope.factors(whole_pairs=whole_pairs)
    if factors is None or (whole_pairs and (rope.beta_fast, rope.beta_slow) == (BETA_FAST, BETA_SLOW)):
        return rope, {}
    # llama.cpp reads no other blend from keys, so the file gets the frequencies themselves.
    return replace(plain, attn_factor=gain), {"rope_freqs": factors * np.float32(factor)}


def _llama3_factors(rope: Rope, settings: Fields) -> NDArray[np.float32]:
    """What Llama 3 divides each frequency by: 1 for short waves, `factor` for long ones, a blend between."""
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if high <= low:
        settings.refuse("high_freq_factor", f"more than low_freq_factor, {low:g},")
    frequencies = rope.base ** (-np.arange(0, rope.n_dims, 2) / rope.n_dims)
    turns = settings.count("original_max_position_embeddings") * frequencies / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / settings.positive("factor")), np.float32)


def _rope_settings(config: Fields, known: tuple[str, ...]) -> tuple[str, Fields]:
    """transformers 5 writes `rope_parameters`; before it, there were `rope_scaling` and `rope_theta`."""
    settings = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = settings.text("rope_type", settings.text("type", "default"))
    if kind not in known:
        raise UnsupportedError(
            f"'{config.origin}' uses {kind!r} RoPE scaling, which this version cannot run. "
            f"The known kinds are: {', '.join(known)}."
        )
    return kind, settings
