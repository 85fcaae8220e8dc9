"""The settings of a model and of a context. A field is checked whenever it is set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

from . import _native, arguments, constants
from .arguments import MAX_SEQ_ID, flag, integer, member, number
from .constants import GGMLType, PoolingType, RopeScalingType, SplitMode
from .errors import ArgumentTypeError, UnsupportedError

_Check = Callable[[str, Any], Any]
_Value = TypeVar("_Value")


class _UnknownFieldError(ArgumentTypeError, AttributeError):
    """Python raises `TypeError` for an unknown keyword and `AttributeError` for an unknown attribute."""


def _setting(default: _Value, check: _Check) -> _Value:
    return field(default=default, metadata={"check": check})


def _optional(check: _Check) -> _Check:
    return lambda name, value: None if value is None else check(name, value)


def _only(check: _Check, works: Callable[[Any], bool], reason: str) -> _Check:
    """Refuse the valid values that this version would have to ignore."""

    def checked(name: str, value: Any) -> Any:
        value = check(name, value)
        if not works(value):
            raise UnsupportedError(f"{name}={getattr(value, 'name', value)} is not supported: {reason}.")
        return value

    return checked


def _shares(name: str, value: Any) -> list[float]:
    if not arguments.is_sequence(value):
        raise arguments.wrong_type(name, value, "a sequence of numbers")
    return [number(f"{name}[{i}]", share, 0) for i, share in enumerate(value)]


def _overrides(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        raise arguments.wrong_type(name, value, "a dict")
    return value


_NO_YARN = "this version has no YaRN scaling"
_positive = partial(integer, least=1)
_not_negative = partial(number, least=0)
_threads = _optional(partial(integer, least=1, most=_native.MAX_THREADS))
_rope_scaling = _only(
    partial(member, kind=RopeScalingType),
    lambda kind: kind != constants.LLAMA_ROPE_SCALING_TYPE_YARN,
    _NO_YARN,
)
_cache_type = _only(
    partial(member, kind=GGMLType),
    lambda kind: kind in (constants.GGML_TYPE_F16, constants.GGML_TYPE_F32),
    "the cache holds GGML_TYPE_F16 or GGML_TYPE_F32",
)


class _Checked:
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        if len(args) > (most := len(cls.__dataclass_fields__)):
            raise ArgumentTypeError(f"{cls.__name__} has {most} fields, but {len(args)} values were given.")
        for name in fields:
            cls._find(name)
        return super().__new__(cls)

    @classmethod
    def _find(cls, name: str) -> Any:
        if name not in cls.__dataclass_fields__:
            raise _UnknownFieldError(arguments.unknown_name(name, cls.__name__, cls.__dataclass_fields__))
        return cls.__dataclass_fields__[name]

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._find(name).metadata.get("check")  # a subclass's own fields have none
        super().__setattr__(name, check(name, value) if check else value)


@dataclass
class ModelParams(_Checked):
    """How a model is loaded."""

    n_gpu_layers: int | None = _setting(None, _optional(partial(integer, least=-1)))
    split_mode: int = _setting(constants.LLAMA_SPLIT_MODE_LAYER, partial(member, kind=SplitMode))
    main_gpu: int = _setting(0, integer)
    tensor_split: Sequence[float] | None = _setting(None, _optional(_shares))
    vocab_only: bool = _setting(False, flag)
    use_mmap: bool = _setting(True, flag)
    use_mlock: bool = _setting(False, flag)
    kv_overrides: Mapping[str, Any] | None = _setting(
        None,
        _optional(_only(_overrides, lambda keys: not keys, "this version reads a file's keys as they are")),
    )


@dataclass
class ContextParams(_Checked):
    """How a context computes, and how much it may hold."""

    seed: int = _setting(constants.LLAMA_DEFAULT_SEED, arguments.seed)
    n_ctx: int = _setting(0, integer)
    n_batch: int = _setting(2048, _positive)
    n_ubatch: int = _setting(512, _positive)
    n_seq_max: int = _setting(1, partial(integer, least=1, most=MAX_SEQ_ID + 1))
    n_threads: int | None = _setting(None, _threads)
    n_threads_batch: int | None = _setting(None, _threads)
    rope_scaling_type: int = _setting(constants.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED, _rope_scaling)
    rope_freq_base: float = _setting(0.0, _not_negative)
    rope_freq_scale: float = _setting(0.0, _not_negative)
    # A negative factor leaves the choice to the model.
    yarn_ext_factor: float = _setting(-1.0, _only(number, lambda factor: factor <= 0, _NO_YARN))
    yarn_attn_factor: float = _setting(1.0, _only(number, lambda factor: factor < 0 or factor == 1, _NO_YARN))
    yarn_beta_fast: float = _setting(32.0, number)
    yarn_beta_slow: float = _setting(1.0, number)
    yarn_orig_ctx: int = _setting(0, integer)
    pooling_type: int = _setting(constants.LLAMA_POOLING_TYPE_UNSPECIFIED, partial(member, kind=PoolingType))
    defrag_thold: float = _setting(-1.0, number)
    type_k: int = _setting(constants.GGML_TYPE_F16, _cache_type)
    type_v: int = _setting(constants.GGML_TYPE_F16, _cache_type)
    logits_all: bool = _setting(False, flag)
    embeddings: bool = _setting(False, _only(flag, lambda on: not on, "this version computes logits only"))
    offload_kqv: bool = _setting(True, flag)


Params = ContextParams
