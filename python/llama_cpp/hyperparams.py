"""A model's sizes and constants, and the GGUF keys that hold them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from . import arguments
from .errors import ArgumentError, ModelFileError, UnsupportedError
from .fields import Fields, is_integer, is_number
from .gguf_file import GGUFFile, ModelKeys
from .rope import BETA_FAST, BETA_SLOW, Rope

# Far above any real model, and low enough that a product of two still fits the engine's integers.
MAX_LAYERS = 4096
MAX_HEADS = 4096
MAX_WIDTH = 1 << 24

RMS_EPS_KEY, LAYER_NORM_EPS_KEY = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"

# The sizes that may differ from layer to layer, with their keys.
_BY_LAYER = {"n_ff": "feed_forward_length", "n_head_kv": "attention.head_count_kv"}

_Value = TypeVar("_Value", bool, int, float, str)
_KINDS = {
    bool: (lambda value: isinstance(value, bool), "true or false"),
    int: (is_integer, "an integer"),
    float: (lambda value: is_number(value) and math.isfinite(value), "a finite number"),
    str: (lambda value: isinstance(value, str), "a string"),
}


@dataclass(frozen=True)
class Hyperparams:
    n_vocab: int
    n_ctx_train: int
    n_embd: int
    n_layer: int
    n_ff: int  # this and `n_head_kv` are the largest of any layer; see `block`
    n_head: int
    n_head_kv: int
    head_size: int
    eps: float  # of the norms, whichever kind they are
    rope: Rope
    sliding_window: int | None = None  # how many positions a token sees, its own among them
    n_ctx: int = field(default=0, compare=False)  # how long a sequence of the context being planned may be
    _keys: Fields = field(default=Fields({}, ""), compare=False, repr=False)

    def read(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        """One of the architecture's own keys, with or without its prefix. With no default it is required."""
        if kind not in _KINDS:
            raise ArgumentError(f"kind must be bool, int, float or str, not {arguments.shown(kind)}.")
        if arguments.text("key", key) not in self._keys:
            key = key.removeprefix(self._keys.prefix)
        if key.startswith(("general.", "tokenizer.")) and key not in self._keys:
            raise ArgumentError(
                f"read takes only the keys under {self._keys.prefix!r}, and {key!r} is not one."
            )
        return kind(self._keys.checked(key, default, *_KINDS[kind]))

    def block(self, index: int) -> Self:
        """The same, with one layer's own `n_ff` and `n_head_kv`."""
        index = arguments.integer("index", index, 0, self.n_layer - 1)
        stated = {name: self._keys.get(key) for name, key in _BY_LAYER.items()}
        own: dict[str, Any] = {name: int(each[index]) for name, each in stated.items() if _is_list(each)}
        return replace(self, **own) if own else self

    def _layer_flags(self, key: str) -> list[bool] | None:
        """The key's flag for each layer, if it is a list."""
        if not _is_list(flags := self._keys.get(key)):
            return None
        if len(flags) != (n_blocks := self._keys.count("block_count")):
            self._keys.refuse(key, f"a flag for each of the {n_blocks} layers")
        return [bool(flag) for flag in flags[: self.n_layer]]

    @classmethod
    def from_file(cls, file: GGUFFile) -> Self:
        architecture = ModelKeys(file).text("general.architecture")
        keys = ModelKeys(file, f"{architecture}.")
        n_embd = keys.count("embedding_length", most=MAX_WIDTH)
        n_blocks = keys.count("block_count", most=MAX_LAYERS)
        n_head, *others = _sizes(keys, "attention.head_count", most=MAX_HEADS)
        if others:
            raise UnsupportedError(
                f"'{keys.origin}' has a different attention.head_count for each layer, "
                "which this version cannot run."
            )
        if "attention.key_length" not in keys and n_embd % n_head:
            keys.refuse("attention.head_count", f"a divisor of the embedding length, {n_embd},")
        head_size = keys.count("attention.key_length", n_embd // n_head, most=MAX_WIDTH // n_head)
        if (value_size := keys.count("attention.value_length", head_size)) != head_size:
            raise UnsupportedError(
                f"'{keys.origin}' has keys of {head_size} values a head and values of {value_size}. "
                "Only heads of one size are supported."
            )
        n_ctx_train = keys.count("context_length")
        window = keys.count("attention.sliding_window", 0, least=0) or None
        # A model whose feed-forwards are all experts may state only their width.
        expert_width = keys.get("expert_feed_forward_length")
        usual_n_ff = expert_width if is_integer(expert_width) and 0 < expert_width <= MAX_WIDTH else None
        hyperparams = cls(
            n_vocab=keys.count("vocab_size", _implied_vocab_size(file), most=MAX_WIDTH),
            n_ctx_train=n_ctx_train,
            n_embd=n_embd,
            # The last blocks may only guess further tokens, and are then no part of the forward pass.
            n_layer=n_blocks - keys.count("nextn_predict_layers", 0, least=0, most=n_blocks - 1),
            n_ff=max(_sizes(keys, _BY_LAYER["n_ff"], usual_n_ff, most=MAX_WIDTH)),
            n_head=n_head,
            n_head_kv=max(_sizes(keys, _BY_LAYER["n_head_kv"], n_head, most=MAX_HEADS)),
            head_size=head_size,
            eps=keys.positive(
                RMS_EPS_KEY, keys.positive(LAYER_NORM_EPS_KEY) if LAYER_NORM_EPS_KEY in keys else None
            ),
            rope=_read_rope(keys, head_size, n_ctx_train, "rope_factors_long.weight" in file.tensors),
            sliding_window=window,
            n_ctx=n_ctx_train,
            _keys=keys,
        )
        for each in {hyperparams.block(i) for i in range(hyperparams.n_layer)}:
            each._check(keys.origin)
        return hyperparams

    def _check(self, origin: str) -> None:
        """Refuse sizes that do not fit each other."""
        if self.n_head % self.n_head_kv:
            raise ModelFileError(
                f"'{origin}' has {self.n_head} query heads, which cannot be shared evenly among its "
                f"{self.n_head_kv} key and value heads."
            )
        if self.rope.n_dims % 2:
            raise ModelFileError(
                f"'{origin}' asks for RoPE over {self.rope.n_dims} values of a head, but RoPE turns pairs."
            )
        if self.rope.is_yarn and self.rope.base <= 1:
            raise ModelFileError(
                f"'{origin}' has a RoPE base of {self.rope.base:g}, but YaRN needs one over 1."
            )

    def _to_keys(self, eps_key: str, *, has_rope: bool) -> dict[str, int | float | str]:
        """What `from_file` reads, without the architecture's prefix."""
        keys: dict[str, int | float | str] = {
            "vocab_size": self.n_vocab,
            "context_length": self.n_ctx_train,
            "embedding_length": self.n_embd,
            "block_count": self.n_layer,
            "feed_forward_length": self.n_ff,
            "attention.head_count": self.n_head,
            "attention.head_count_kv": self.n_head_kv,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            eps_key: self.eps,
            **(_rope_keys(self.rope) if has_rope else {}),
        }
        if self.sliding_window is not None:
            keys["attention.sliding_window"] = self.sliding_window
        return keys


def _is_list(value: object) -> bool:
    """A file's lists of numbers are arrays, and those of a conversion are not yet."""
    return isinstance(value, np.ndarray | list)


def _sizes(keys: Fields, key: str, default: int | None = None, *, most: int) -> set[int]:
    """The values of a size that a file may give once, or for each layer."""
    value = keys.get(key)
    if not isinstance(value, np.ndarray):
        return {keys.count(key, default, most=most)}
    n_blocks = keys.count("block_count")
    if value.dtype.kind not in "iu" or len(value) != n_blocks or not 1 <= value.min() <= value.max() <= most:
        keys.refuse(key, f"a whole number from 1 to {most:,}, or one for each of the {n_blocks} layers,")
    return set(value.tolist())


def _implied_vocab_size(file: GGUFFile) -> int | None:
    if "tokenizer.ggml.tokens" in file.metadata and (
        n_tokens := file.metadata.length("tokenizer.ggml.tokens")
    ):
        return n_tokens
    embedding = file.tensors.get("token_embd.weight")
    return embedding.shape[0] if embedding and embedding.shape else None


def _read_rope(keys: Fields, head_size: int, n_ctx_train: int, has_long_factors: bool) -> Rope:
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn") and not (kind == "longrope" and has_long_factors):
        raise UnsupportedError(
            f"'{keys.origin}' uses {kind!r} RoPE scaling, which this version cannot run. "
            "It knows linear scaling, YaRN, and the frequency factors that Llama 3 and LongRoPE store."
        )
    rope = Rope(
        n_dims=keys.count("rope.dimension_count", head_size - head_size % 2, most=head_size),
        base=keys.positive("rope.freq_base", 10000.0),
        scale=stated_rope_scale(keys),
        attn_factor=keys.positive("rope.scaling.attn_factor", 1.0),
        n_ctx_orig=keys.count("rope.scaling.original_context_length", 0, least=0) or n_ctx_train,
    )
    if kind != "yarn":
        return rope
    # Like llama.cpp, we leave rope.scaling.yarn_attn_factor alone: in some files it replaces YaRN's gain,
    # and in others it multiplies it.
    ext_factor = keys.checked(
        "rope.scaling.yarn_ext_factor", -1, lambda v: is_number(v) and v <= 1, "a number up to 1"
    )
    return replace(
        rope,
        ext_factor=1.0 if ext_factor < 0 else float(ext_factor),
        beta_fast=keys.positive("rope.scaling.yarn_beta_fast", BETA_FAST),
        beta_slow=keys.positive("rope.scaling.yarn_beta_slow", BETA_SLOW),
    )


def _rope_keys(rope: Rope) -> dict[str, int | float | str]:
    """Only keys that llama.cpp reads too, so YaRN's betas must be the usual ones."""
    keys: dict[str, int | float | str] = {"rope.dimension_count": rope.n_dims, "rope.freq_base": rope.base}
    if rope.scale != 1:
        keys["rope.scaling.type"] = "yarn" if rope.is_yarn else "linear"
        keys["rope.scaling.factor"] = 1 / rope.scale
    if rope.n_ctx_orig:
        keys["rope.scaling.original_context_length"] = rope.n_ctx_orig
    if rope.attn_factor != 1:
        keys["rope.scaling.attn_factor"] = rope.attn_factor
    return keys


def stated_rope_scale(keys: Fields) -> float:
    """What positions are multiplied by, also under a kind of scaling that cannot be run."""
    key = "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"  # the older name
    # Some writers store a factor of zero to mean no scaling.
    is_unscaled = keys.get("rope.scaling.type") == "none" or keys.get(key) == 0
    return 1.0 if is_unscaled else 1 / keys.positive(key, 1.0)
