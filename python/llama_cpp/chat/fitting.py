"""Fits OpenAI-shaped messages to what a template reads. They are copies, and are changed in place."""

import hashlib
import json
import string
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from .messages import plain

Message = dict[str, Any]

CALL_ID = "[A-Za-z0-9]{9}"
_ID_LETTERS = string.ascii_letters + string.digits
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")


def call_id(origin: str) -> str:
    """Nine letters and digits, as Mistral's template demands."""
    digest = hashlib.blake2b(origin.encode(), digest_size=9).digest()
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest)


def calls_of(message: Message) -> list[dict[str, Any]]:
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    return function if isinstance(function, dict) else call


def fit_thoughts(message: Message, words: Collection[str]) -> None:
    """Give the thoughts under each of their names that is among the template's `words`."""
    thoughts = [message[key] for key in _THOUGHT_KEYS if message.get(key)]
    for key in _THOUGHT_KEYS:
        if thoughts and key in words:
            message.setdefault(key, thoughts[0])


def fit_call(call: dict[str, Any], words: Collection[str], *, as_text: bool, where: str) -> None:
    function = function_of(call)
    if "name" not in function:
        return
    arguments = function.get("arguments") or {}
    if as_text and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    elif not as_text and isinstance(arguments, str):
        decoded = None
        with suppress(ValueError, RecursionError):  # a model's broken JSON is still a part of the history
            decoded = json.loads(arguments)
        if isinstance(decoded, dict):
            arguments = plain(decoded, where)
    fitted = {"name": function["name"], "arguments": arguments}  # in the order that the model writes them
    if function is not call:
        call["function"] = fitted | function | fitted
    else:
        call |= fitted | ({"function": fitted} if "function" in words else {})


def exchanges(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    index = 0
    while index < len(messages):
        end = index + 1
        has_calls = bool(calls_of(messages[index]))
        while has_calls and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        yield messages[index], messages[index + 1 : end]
        index = end


def results_by_call(message: Message, results: list[Message]) -> list[list[Message]]:
    """A result belongs to the call whose id it has, or else to the call at its own place."""
    calls = calls_of(message)
    places = {str(call["id"]): place for place, call in enumerate(calls) if call.get("id")}
    grouped: list[list[Message]] = [[] for _ in calls]
    for place, result in enumerate(results):
        grouped[places.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
    return grouped


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """For a template that would refuse a second call, or drop it."""
    fitted = []
    for message, results in exchanges(messages):
        if not calls_of(message):
            fitted.append(message)
        for call, own in zip(calls_of(message), results_by_call(message, results), strict=True):
            fitted += [message | {"tool_calls": [call]}, *own]
            message = {"role": message["role"], "content": ""}
    return fitted
