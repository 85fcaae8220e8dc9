"""How a generation chooses its tokens and where it ends: the keywords, their defaults and their checks."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, TypedDict

from . import _native, arguments
from .arguments import FLOAT_TINY, integer, number
from .constants import LLAMA_DEFAULT_SEED
from .errors import ArgumentError, ArgumentTypeError, ModelFileError
from .gguf_file import GGUFFile


class SamplingOptions(TypedDict, total=False):
    """The keywords of `generate`, `chat` and the streams. `None` asks for the default."""

    stop: str | Sequence[str] | None
    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    frequency_penalty: float | None
    presence_penalty: float | None


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    stops = tuple(value) if arguments.is_sequence(value) or isinstance(value, set | frozenset) else (value,)
    if not all(isinstance(stop, str) for stop in stops):
        raise arguments.wrong_type(name, value, "a string or a list of strings")
    if "" in stops:
        raise ArgumentError("A stop string cannot be empty.")
    return stops


class _Option(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]
    file_key: str | None = None


_fraction = partial(number, least=0, most=1)
_OPTIONS = {
    "stop": _Option((), _stop_strings),
    "seed": _Option(LLAMA_DEFAULT_SEED, arguments.seed),
    "temperature": _Option(0.8, partial(number, least=0), "general.sampling.temp"),
    "top_k": _Option(40, partial(integer, least=-1), "general.sampling.top_k"),
    "top_p": _Option(0.95, _fraction, "general.sampling.top_p"),
    "min_p": _Option(0.0, _fraction, "general.sampling.min_p"),
    "repeat_penalty": _Option(1.0, partial(number, least=FLOAT_TINY), "general.sampling.penalty_repeat"),
    "repeat_last_n": _Option(64, partial(integer, least=-1), "general.sampling.penalty_last_n"),
    "frequency_penalty": _Option(0.0, number),
    "presence_penalty": _Option(0.0, number),
}


def _default(name: str, file: GGUFFile) -> Any:
    default, check, key = _OPTIONS[name]
    if key is None or key not in file.metadata:
        return default
    try:
        return check(key, file.metadata[key])
    except (ArgumentError, ArgumentTypeError) as error:
        raise ModelFileError(f"In '{file.path.name}', {error} Pass {name} to override it.") from None


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None
    stop: tuple[str, ...]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    frequency_penalty: float
    presence_penalty: float

    @classmethod
    def resolve(cls, max_tokens: int | None, options: Mapping[str, Any], file: GGUFFile, seed: int) -> Self:
        """Each setting is the caller's, else the model's, else ours."""
        for name in options:
            if name not in _OPTIONS:
                raise ArgumentTypeError(arguments.unknown_name(name, "Generation", ["max_tokens", *_OPTIONS]))
        given = {"seed": seed} | {name: value for name, value in options.items() if value is not None}
        values = {
            name: option.check(name, given[name]) if name in given else _default(name, file)
            for name, option in _OPTIONS.items()
        }
        return cls(max_tokens=None if max_tokens is None else integer("max_tokens", max_tokens), **values)

    @property
    def penalty_window(self) -> int:
        """How many of the last tokens the sampler needs to see."""
        if self.repeat_penalty == 1 and not self.frequency_penalty and not self.presence_penalty:
            return 0
        return arguments.INT32_MAX if self.repeat_last_n < 0 else self.repeat_last_n

    def make_sampler(self) -> _native.Sampler:
        """Without a seed, each sampler gets its own."""
        is_random = self.seed in (-1, LLAMA_DEFAULT_SEED)
        return _native.Sampler(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=int.from_bytes(os.urandom(8)) if is_random else self.seed,
        )
