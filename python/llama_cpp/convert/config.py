"""Reads the keys of config.json that the decoders of transformers share."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..architectures import Architecture, find_for_model_type
from ..errors import UnsupportedError
from ..fields import Fields
from ..hyperparams import MAX_HEADS, MAX_LAYERS, MAX_WIDTH, Hyperparams
from ..rope import Rope
from .files import CONFIG, read_fields

_ROPE_TYPES = ("default", "linear", "llama3")


def read_config(folder: Path) -> tuple[Fields, Architecture]:
    """Needs no weights, so a model that we cannot convert is refused before they are downloaded."""
    config = read_fields(folder / CONFIG)
    architecture = find_for_model_type(config.text("model_type"))
    if "quantization_config" in config:
        method = config.section("quantization_config").text("quant_method", "an unnamed method")
        raise UnsupportedError(
            f"'{config.origin}' describes a model that is already quantized, with {method}. "
            "Use the original model, or a GGUF of it."
        )
    _rope_settings(config)
    return config, architecture


def read_hyperparams(config: Fields, sliding_window: int | None) -> Hyperparams:
    n_embd = config.count("hidden_size", most=MAX_WIDTH)
    n_head = config.count("num_attention_heads", most=min(MAX_HEADS, n_embd))
    head_size = config.count("head_dim", n_embd // n_head, most=MAX_WIDTH // n_head)
    n_ctx_train = config.count("max_position_embeddings", 2048)
    kind, rope = _rope_settings(config)
    hyperparams = Hyperparams(
        n_vocab=config.count("vocab_size", most=MAX_WIDTH),
        # Up to the window's length, full attention is exact. An engine that ignores windows stays right.
        n_ctx_train=min(n_ctx_train, sliding_window or n_ctx_train),
        n_embd=n_embd,
        n_layer=config.count("num_hidden_layers", most=MAX_LAYERS),
        n_ff=config.count("intermediate_size", most=MAX_WIDTH),
        n_head=n_head,
        n_head_kv=config.count("num_key_value_heads", n_head, most=MAX_HEADS),
        head_size=head_size,
        rms_eps=config.positive("rms_norm_eps", 1e-6),
        rope=Rope(
            n_dims=head_size,
            base=rope.positive("rope_theta", config.positive("rope_theta", 10000.0)),
            scale=1 / rope.positive("factor") if kind == "linear" else 1.0,
        ),
        sliding_window=sliding_window if sliding_window and sliding_window < n_ctx_train else None,
    )
    hyperparams.check(config.origin)
    return hyperparams


def rope_factors(config: Fields, rope: Rope) -> NDArray[np.float32] | None:
    """What Llama 3 divides each frequency by: 1 for short waves, `factor` for long ones, a blend between."""
    kind, settings = _rope_settings(config)
    if kind != "llama3":
        return None
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if high <= low:
        settings.refuse("high_freq_factor", f"more than low_freq_factor, {low:g},")
    frequencies = rope.base ** (-np.arange(0, rope.n_dims, 2) / rope.n_dims)
    turns = settings.count("original_max_position_embeddings") * frequencies / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / settings.positive("factor")), np.float32)


def _rope_settings(config: Fields) -> tuple[str, Fields]:
    """transformers 5 writes `rope_parameters`; before it, there were `rope_scaling` and `rope_theta`."""
    settings = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = settings.text("rope_type", settings.text("type", "default"))
    if kind not in _ROPE_TYPES:
        raise UnsupportedError(
            f"'{config.origin}' uses {kind!r} RoPE scaling, which this version cannot run. "
            f"The known kinds are: {', '.join(_ROPE_TYPES)}."
        )
    if settings.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1.0)) != 1:
        raise UnsupportedError(f"'{config.origin}' has a partial_rotary_factor, which cannot be converted.")
    return kind, settings
