"""How a generation chooses its tokens and where it ends: the keywords, their defaults and their checks."""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from . import _native, arguments
from .arguments import FLOAT_TINY, integer, number
from .constants import LLAMA_DEFAULT_SEED
from .errors import ArgumentError, ArgumentTypeError, ModelFileError
from .gguf_file import GGUFFile

if TYPE_CHECKING:
    from .grammar import Grammar
    from .grammar.base import JsonSchema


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
    tfs_z: float | None
    typical_p: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    mirostat_mode: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: int | None
    grammar: "Grammar | str | None"
    json_schema: "JsonSchema | None"


def asks_for_chance(seed: int) -> bool:
    return seed in (-1, LLAMA_DEFAULT_SEED)


def actual_seed(seed: int) -> int:
    """`seed`, or a new random one where it asks for that."""
    return int.from_bytes(os.urandom(8)) if asks_for_chance(seed) else seed


def check_keywords(call: str, options: Iterable[str], own: Iterable[str] = ()) -> None:
    """`own` are the call's other keywords, for the error to list."""
    known = SamplingOptions.__annotations__
    for name in options:
        if name not in known:
            raise ArgumentTypeError(arguments.unknown_name(name, call, [*own, "max_tokens", *known]))


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


def token_logprobs(logits: NDArray[np.float32], token: int, k: int) -> TokenLogprob:
    """The token's log-probability, and the `k` likeliest tokens with theirs, best first."""
    return TokenLogprob(token, *_native.token_logprobs(logits, token, k))


def log_softmax_at(
    rows: NDArray[np.float32], tokens: Sequence[int] | NDArray[np.int32]
) -> NDArray[np.float64]:
    """Each row's log-probability of its token."""
    return _native.log_softmax_at(rows, np.asarray(tokens, np.int32))


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    stops = tuple(value) if arguments.is_sequence(value) or isinstance(value, set | frozenset) else (value,)
    if not all(isinstance(stop, str) for stop in stops):
        raise arguments.wrong_type(name, value, "a string or a list of strings")
    if "" in stops:
        raise ArgumentError("A stop string cannot be empty.")
    return stops


def _logit_bias(biases: Any, n_vocab: int) -> tuple[tuple[int, float], ...]:
    if not isinstance(biases, Mapping):
        raise arguments.wrong_type("logit_bias", biases, "a dict from token ids to numbers")
    checked = {}
    for key, bias in biases.items():
        is_numeral = isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key)  # JSON's keys are strings
        token = integer("A token id in logit_bias", int(key) if is_numeral else key, 0, n_vocab - 1)
        is_ban = isinstance(bias, numbers.Real) and bias == -math.inf
        checked[token] = -math.inf if is_ban else number(f"logit_bias[{token}], unless it is -inf,", bias)
    if sum(bias == -math.inf for bias in checked.values()) == n_vocab:
        raise ArgumentError("logit_bias bans every token.")
    return tuple(checked.items())


def _max_tokens(value: Any) -> int | None:
    if isinstance(value, numbers.Integral) and value < 0:
        raise ArgumentError(
            f"max_tokens must be 0 or more, not {arguments.shown(value)}. For no limit, pass None."
        )
    return None if value is None else integer("max_tokens", value)


def _n_logprobs(value: Any, n_vocab: int) -> int:
    if isinstance(value, bool):  # False would pass for 0, which asks for them
        raise arguments.wrong_type("logprobs", value, "the number of likeliest tokens to list, 0 or more")
    return integer("logprobs", value, 0, n_vocab)


def _grammar(grammar: Any, json_schema: Any) -> "Grammar | None":
    if grammar is None and json_schema is None:
        return None
    if grammar is not None and json_schema is not None:
        raise ArgumentError("Pass grammar or json_schema, not both.")
    from .grammar import Grammar

    if json_schema is not None:
        return Grammar.from_json_schema(json_schema)
    if isinstance(grammar, str):
        return Grammar.from_gbnf(grammar)
    if not isinstance(grammar, Grammar):
        raise arguments.wrong_type("grammar", grammar, "a Grammar or GBNF text")
    return grammar


class _Option(NamedTuple):
    default: Any
    check: Callable[[str, Any], Any]
    file_key: str | None = None


_fraction = partial(number, least=0, most=1)
_size = partial(number, least=0)
_OPTIONS = {
    "stop": _Option((), _stop_strings),
    "seed": _Option(LLAMA_DEFAULT_SEED, arguments.seed),
    "temperature": _Option(0.8, _size, "general.sampling.temp"),
    "top_k": _Option(40, partial(integer, least=-1), "general.sampling.top_k"),
    "top_p": _Option(0.95, _fraction, "general.sampling.top_p"),
    "min_p": _Option(0.0, _fraction, "general.sampling.min_p"),
    "repeat_penalty": _Option(1.0, partial(number, least=FLOAT_TINY), "general.sampling.penalty_repeat"),
    "repeat_last_n": _Option(64, partial(integer, least=-1), "general.sampling.penalty_last_n"),
    "frequency_penalty": _Option(0.0, number),
    "presence_penalty": _Option(0.0, number),
    "tfs_z": _Option(1.0, _fraction),
    "typical_p": _Option(1.0, _fraction),
    "dynatemp_range": _Option(0.0, _size),
    "dynatemp_exponent": _Option(1.0, _size),
    "mirostat_mode": _Option(0, partial(integer, most=2), "general.sampling.mirostat"),
    "mirostat_tau": _Option(5.0, _size, "general.sampling.mirostat_tau"),
    "mirostat_eta": _Option(0.1, _size, "general.sampling.mirostat_eta"),
}
_REPLACED_BY_MIROSTAT = {"top_k", "tfs_z", "typical_p", "top_p", "min_p", "dynatemp_range"}


def _setting(name: str, given: Mapping[str, Any], file: GGUFFile) -> Any:
    default, check, key = _OPTIONS[name]
    if name in given:
        return check(name, given[name])
    if key is None or key not in file.metadata:
        return default
    try:
        return check(key, file.metadata[key])
    except (ArgumentError, ArgumentTypeError) as error:
        file.metadata.refuse_override(key, str(error).replace(key, "it", 1).removesuffix("."))
        raise ModelFileError(f"In '{file.name}', {error} Pass {name} to override it.") from None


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
    tfs_z: float
    typical_p: float
    dynatemp_range: float
    dynatemp_exponent: float
    mirostat_mode: int
    mirostat_tau: float
    mirostat_eta: float
    logit_bias: tuple[tuple[int, float], ...]
    logprobs: int | None
    grammar: "Grammar | None"
    # Both get the tokens so far and the last row of logits. An exception of theirs ends only this generation.
    edit_logits: Callable[[list[int], NDArray[np.float32]], NDArray[np.float32]] | None = None
    should_stop: Callable[[list[int], NDArray[np.float32]], bool] | None = None

    @classmethod
    def resolve(
        cls, max_tokens: int | None, options: Mapping[str, Any], file: GGUFFile, seed: int, n_vocab: int
    ) -> Self:
        """Each setting is the caller's, else the model's, else ours."""
        given = {"seed": seed} | {name: value for name, value in options.items() if value is not None}
        if given.keys() & _REPLACED_BY_MIROSTAT:  # the model's choice of Mirostat must not silence these
            given.setdefault("mirostat_mode", 0)
        if not _setting("mirostat_mode", given, file):  # nor its unused keys be an error
            given = {name: _OPTIONS[name].default for name in ("mirostat_tau", "mirostat_eta")} | given
        return cls(
            max_tokens=_max_tokens(max_tokens),
            **{name: _setting(name, given, file) for name in _OPTIONS},
            logit_bias=_logit_bias(given["logit_bias"], n_vocab) if "logit_bias" in given else (),
            logprobs=_n_logprobs(given["logprobs"], n_vocab) if "logprobs" in given else None,
            grammar=_grammar(given.get("grammar"), given.get("json_schema")),
        )

    @property
    def penalty_window(self) -> int:
        """How many of the last tokens the sampler needs to see."""
        if self.repeat_penalty == 1 and not self.frequency_penalty and not self.presence_penalty:
            return 0
        return arguments.INT32_MAX if self.repeat_last_n < 0 else self.repeat_last_n

    def make_sampler(self) -> _native.Sampler:
        """Without a seed, each sampler gets its own."""
        return _native.Sampler(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            tfs_z=self.tfs_z,
            typical_p=self.typical_p,
            dynatemp_range=self.dynatemp_range,
            dynatemp_exponent=self.dynatemp_exponent,
            mirostat_mode=self.mirostat_mode,
            mirostat_tau=self.mirostat_tau,
            mirostat_eta=self.mirostat_eta,
            logit_bias=self.logit_bias,
            seed=actual_seed(self.seed),
        )
