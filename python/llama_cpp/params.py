"""The settings of a model and of a context. A field is checked whenever it is set."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import _native, arguments, constants, overrides
from .arguments import FLOAT_MAX, FLOAT_TINY, MAX_SEQ_ID, flag, integer, member, number
from .constants import GGMLType, PoolingType, RopeScalingType, SplitMode
from .errors import ArgumentError, UnsupportedError
from .settings import Checked, optional, setting


def _shares(name: str, value: Any) -> list[float]:
    if not arguments.is_sequence(value):
        raise arguments.wrong_type(name, value, "a sequence of numbers")
    return [number(f"{name}[{i}]", share, 0) for i, share in enumerate(value)]


def _rope_number(name: str, value: Any, least: float = -FLOAT_MAX) -> float:
    """RoPE divides by these, and the engine holds them in 32 bits."""
    checked = number(name, value, least)
    if 0 < checked < FLOAT_TINY:
        raise ArgumentError(
            f"{name} must be at least {FLOAT_TINY:g}, or 0 for the model's own, not {checked:g}."
        )
    return checked


def _cache_type(name: str, value: Any) -> GGMLType:
    kind = member(name, value, GGMLType, _CACHE_TYPES)
    if kind not in _CACHE_TYPES:
        known = ", ".join(each.name for each in _CACHE_TYPES)
        raise UnsupportedError(f"{name}={kind.name} is not supported. The cache holds one of {known}.")
    return kind


_CACHE_TYPES = (
    constants.GGML_TYPE_F16,
    constants.GGML_TYPE_F32,
    constants.GGML_TYPE_Q8_0,
    constants.GGML_TYPE_Q4_0,
)
_positive = partial(integer, least=1)
_not_negative = partial(_rope_number, least=0)
_threads = optional(partial(integer, least=1, most=_native.MAX_THREADS))


@dataclass
class ModelParams(Checked):
    """How a model is loaded."""

    n_gpu_layers: int | None = setting(None, optional(partial(integer, least=-1)))
    split_mode: int | str = setting(constants.LLAMA_SPLIT_MODE_LAYER, partial(member, kind=SplitMode))
    main_gpu: int = setting(0, integer)
    tensor_split: Sequence[float] | None = setting(None, optional(_shares))
    vocab_only: bool = setting(False, flag)
    use_mmap: bool = setting(True, flag)
    use_mlock: bool = setting(False, flag)
    kv_overrides: overrides.Overrides | None = setting(None, optional(overrides.checked))


@dataclass
class ContextParams(Checked):
    """How a context computes, and how much it may hold."""

    seed: int = setting(constants.LLAMA_DEFAULT_SEED, arguments.seed)
    n_ctx: int = setting(0, integer)
    n_batch: int = setting(2048, _positive)
    n_ubatch: int = setting(512, _positive)
    n_seq_max: int = setting(1, partial(integer, least=1, most=MAX_SEQ_ID + 1))
    n_threads: int | None = setting(None, _threads)
    n_threads_batch: int | None = setting(None, _threads)
    rope_scaling_type: int | str = setting(
        constants.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED, partial(member, kind=RopeScalingType)
    )
    rope_freq_base: float = setting(0.0, _not_negative)
    rope_freq_scale: float = setting(0.0, _not_negative)
    # A negative factor leaves the choice to the model.
    yarn_ext_factor: float = setting(-1.0, number)
    yarn_attn_factor: float = setting(1.0, _rope_number)
    yarn_beta_fast: float = setting(32.0, _rope_number)
    yarn_beta_slow: float = setting(1.0, _rope_number)
    yarn_orig_ctx: int = setting(0, integer)
    pooling_type: int | str = setting(
        constants.LLAMA_POOLING_TYPE_UNSPECIFIED, partial(member, kind=PoolingType)
    )
    defrag_thold: float = setting(-1.0, number)
    type_k: int | str = setting(constants.GGML_TYPE_F16, _cache_type)
    type_v: int | str = setting(constants.GGML_TYPE_F16, _cache_type)
    logits_all: bool = setting(False, flag)
    embeddings: bool = setting(False, flag)
    offload_kqv: bool = setting(True, flag)


Params = ContextParams


def thread_counts(params: ContextParams) -> tuple[int, int]:
    """For one token, and for many."""
    n_threads = params.n_threads or _native.default_thread_count()
    return n_threads, params.n_threads_batch or n_threads
