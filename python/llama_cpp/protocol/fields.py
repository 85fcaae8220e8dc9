"""The fields of a body that say how tokens are chosen. Null is the same as a missing field."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import arguments
from ..errors import ArgumentError, UnsupportedError
from ..loaded import Loaded
from ..sampling import Sampling, SamplingOptions, asks_for_chance
from .call import Json
from .limits import MAX_N, MAX_STOP_LENGTH, MAX_STOPS

# What other servers call the same keywords.
_ALIASES = {"repetition_penalty": "repeat_penalty", "mirostat": "mirostat_mode"}
KEYWORDS = SamplingOptions.__annotations__.keys() - {"logprobs"}
_BANNED = -100  # the least bias that OpenAI takes


def as_whole(value: Any) -> Any:
    """JSON has one kind of number, and tables with gaps write 4 as 4.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def flag(body: Json, name: str, default: bool = False) -> bool:
    value = body.get(name, default)
    if not isinstance(value, bool):
        raise arguments.wrong_type(name, value, "true or false")
    return value


def count(body: Json, name: str, least: int = 0, most: int = arguments.INT32_MAX) -> int | None:
    if isinstance(value := body.get(name), bool):
        raise arguments.wrong_type(name, value, "an integer")
    return None if value is None else arguments.integer(name, value, least, most)


def schema_of(response_format: Any) -> Any:
    """What `json_schema=` takes for it, or `None` for plain text."""
    if response_format is None:
        return None
    if not isinstance(response_format, Mapping):
        raise arguments.wrong_type("response_format", response_format, "an object with a 'type'")
    kind = response_format.get("type")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ArgumentError(
            "response_format's type must be 'text', 'json_object' or 'json_schema', "
            f"not {arguments.shown(kind)}."
        )
    named = response_format.get("json_schema")
    schema = (named if isinstance(named, Mapping) else response_format).get("schema")
    if schema is None and kind == "json_schema":
        raise ArgumentError("A response_format of the type 'json_schema' needs json_schema: {'schema': ...}.")
    return {"type": "object"} if schema is None else schema


def _options(state: Loaded, body: Json) -> Json:
    options = {_ALIASES.get(name, name): value for name, value in body.items()}
    options = {name: value for name, value in options.items() if name in KEYWORDS}
    for name, value in options.items():
        if isinstance(value, bool) and name != "json_schema":
            raise ArgumentError(f"{name} cannot be {str(value).lower()}.")
    if (schema := schema_of(body.get("response_format"))) is not None:
        if options.keys() & {"grammar", "json_schema"}:
            raise ArgumentError("Give only one of response_format, json_schema and grammar.")
        options["json_schema"] = schema
    if isinstance(seed := options.get("seed"), int) and -(2**63) <= seed < -1:
        options["seed"] = seed % 2**64
    biases = options.get("logit_bias", {})
    if isinstance(biases, dict):
        biases = {token: -math.inf if bias == _BANNED else bias for token, bias in biases.items()}
        if flag(body, "ignore_eos"):
            biases |= dict.fromkeys(state.vocabulary.eog, -math.inf)
        options["logit_bias"] = biases
    return options


def samplings(state: Loaded, body: Json, max_tokens: int | None, n_logprobs: int | None) -> list[Sampling]:
    """One for each of the `n` choices. With a seed, choice i has the seed plus i."""
    n = count(body, "n", 1, MAX_N) or 1
    if count(body, "best_of", 1) not in (None, n):
        raise UnsupportedError("best_of is not supported. Ask for n choices with logprobs, and pick one.")
    first = state.sampling(max_tokens, _options(state, body) | {"logprobs": n_logprobs})
    if len(first.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in first.stop):
        raise ArgumentError(f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH:,} characters.")
    if asks_for_chance(first.seed):
        return [first] * n
    return [replace(first, seed=(first.seed + index) % 2**64) for index in range(n)]
