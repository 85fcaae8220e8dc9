"""From a request's JSON to its call. Nothing in a body names a file or a URL that would be opened."""

import json
from collections.abc import Callable
from typing import Any

from .. import arguments
from ..chat import read_tools, template_kwargs
from ..errors import ArgumentError, UnsupportedError
from ..loaded import Loaded
from . import fields
from .call import Call, Json, StreamedCall
from .chat import ChatCall
from .embedding import EmbeddingCall
from .fields import count, flag
from .limits import MAX_ITEMS, MAX_TOP_LOGPROBS
from .rerank import RerankCall
from .text import Prompt, TextCall

DEFAULT_TEXT_TOKENS = 16  # OpenAI's

# A reply that passed over one of these would not be what was asked for. Other unknown fields are ignored.
_REFUSED = {
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    "audio": "Only text is.",
    "web_search_options": "The server fetches nothing.",
    "chat_template": "Set it where the model is opened.",
}


def parse_body(data: bytes | str) -> Json:
    try:
        body = json.loads(data)
    except ValueError as error:
        raise ArgumentError(f"This is not valid JSON: {error}.") from None
    except RecursionError:
        raise ArgumentError("The JSON is nested too deeply.") from None
    if not isinstance(body, dict):
        raise arguments.wrong_type("A request", body, "a JSON object")
    return body


def read_call(state: Loaded, model_name: str, path: str, body: Json) -> Call:
    """`path` is one of `ENDPOINTS`. The body's `model` is not looked at, as programs have it built in."""
    body = {name: fields.as_whole(value) for name, value in body.items() if value is not None}
    for name in filter(body.get, _REFUSED):
        raise UnsupportedError(f"{name} is not supported. {_REFUSED[name]}")
    call = ENDPOINTS[path](state, model_name, body)
    if isinstance(call, StreamedCall):
        call.streams = flag(body, "stream")
        options = _object(body, "stream_options")
        call.includes_usage = options.get("include_usage") is not None and flag(options, "include_usage")
    return call


def _required(body: Json, name: str) -> Any:
    if name not in body:
        raise ArgumentError(f"The request has no '{name}'.")
    return body[name]


def _object(body: Json, name: str) -> Json:
    if not isinstance(value := body.get(name, {}), dict):
        raise arguments.wrong_type(name, value, "an object")
    return value


def _items(body: Json, name: str, most: int) -> list[Any]:
    """A text, token ids, or a list of either."""
    if not isinstance(given := _required(body, name), str | list):
        raise arguments.wrong_type(name, given, "a text, token ids, or a list of either")
    if given == []:
        raise ArgumentError(f"{name} is an empty list.")
    items: list[Any] = list(given) if arguments.is_many(given) else [given]
    if len(items) > most:
        raise ArgumentError(f"{name} has {len(items):,} items, but this request may have {most:,}.")
    return items


def _max_tokens(body: Json, default: int | None) -> int | None:
    name = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    most = count(body, name, -1)
    return default if most is None else None if most == -1 else most


def _as_system(message: Any) -> Any:
    """OpenAI's newer name for that role is one that few models have seen."""
    is_developer = isinstance(message, dict) and message.get("role") == "developer"
    return message | {"role": "system"} if is_developer else message


def _chat(state: Loaded, model_name: str, body: Json) -> Call:
    if not isinstance(messages := _required(body, "messages"), list):
        raise arguments.wrong_type("messages", messages, "a list")
    n_top = count(body, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if n_top and not flag(body, "logprobs"):
        raise ArgumentError("top_logprobs needs logprobs: true.")
    variables = _object(body, "chat_template_kwargs")
    if "reasoning_effort" in body:
        variables = {
            "reasoning_effort": arguments.text("reasoning_effort", body["reasoning_effort"])
        } | variables
    return ChatCall(
        state,
        model_name,
        [_as_system(message) for message in messages],
        fields.samplings(
            state, body, _max_tokens(body, None), n_top or 0 if flag(body, "logprobs") else None
        ),
        read_tools(body.get("tools"), body.get("tool_choice")),
        template_kwargs(variables),
        parallel_calls=flag(body, "parallel_tool_calls", True),
    )


def _text(state: Loaded, model_name: str, body: Json) -> Call:
    n_top = None if body.get("logprobs") is False else count(body, "logprobs", 0, MAX_TOP_LOGPROBS)
    samplings = fields.samplings(state, body, _max_tokens(body, DEFAULT_TEXT_TOKENS), n_top)
    given = _items(body, "prompt", MAX_ITEMS // len(samplings))
    prompts = [Prompt.of(state, each, body.get("suffix")) for each in given]
    return TextCall(state, model_name, prompts, samplings, echo=flag(body, "echo"))


def _embedding(state: Loaded, model_name: str, body: Json) -> Call:
    if (encoding := body.get("encoding_format", "float")) not in ("float", "base64"):
        raise ArgumentError(f"encoding_format must be 'float' or 'base64', not {encoding!r:.40}.")
    return EmbeddingCall(
        state,
        model_name,
        _items(body, "input", MAX_ITEMS),
        truncate=flag(body, "truncate"),
        dimensions=count(body, "dimensions", 1, state.weights().hyperparams.n_embd),
        as_base64=encoding == "base64",
    )


def _rerank(state: Loaded, model_name: str, body: Json) -> Call:
    if not isinstance(documents := _required(body, "documents"), list):
        raise arguments.wrong_type("documents", documents, "a list")
    if len(documents) > MAX_ITEMS:
        raise ArgumentError(f"documents has {len(documents):,} items, but a request may have {MAX_ITEMS:,}.")
    return RerankCall(state, model_name, _required(body, "query"), documents, body)


ENDPOINTS: dict[str, Callable[[Loaded, str, Json], Call]] = {
    "/v1/chat/completions": _chat,
    "/v1/completions": _text,
    "/v1/embeddings": _embedding,
    "/v1/rerank": _rerank,
}
