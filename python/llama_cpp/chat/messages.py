"""Checks OpenAI-shaped messages, and copies them into the plain data that a template may see."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .. import arguments
from ..errors import ArgumentError, ArgumentTypeError, UnsupportedError

_MAX_DEPTH = 64
# Some clients put media beside the content, where a template would pass over it.
_MEDIA_FIELDS = ("image", "images", "audio", "video", "videos")
_RESERVED = ("messages", "add_generation_prompt")


def read_messages(chat: object) -> list[dict[str, Any]]:
    """A string is one message from the user. Every message leaves with a string as its content."""
    if isinstance(chat, str):
        chat = [{"role": "user", "content": chat}]
    if isinstance(chat, Mapping | bytes) or not isinstance(chat, Iterable):
        raise ArgumentTypeError(f"A chat must be a str or a list of messages, not {type(chat).__name__}.")
    messages = [_read_message(message, f"messages[{index}]") for index, message in enumerate(chat)]
    if not messages:
        raise ArgumentError("A chat needs at least one message.")
    return messages


def template_kwargs(given: object) -> Mapping[str, Any] | None:
    """A caller's `chat_template_kwargs`."""
    if not isinstance(given, Mapping | None):
        raise arguments.wrong_type("chat_template_kwargs", given, "a dict")
    if given and "tools" in given:
        raise ArgumentError("'tools' is an argument of its own, and cannot be in chat_template_kwargs.")
    return given


def read_variables(variables: object) -> dict[str, Any]:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping):
        raise ArgumentTypeError(f"A template's variables must be a dict, not {type(variables).__name__}.")
    for name in variables:
        arguments.text("A template variable's name", name)
        if name in _RESERVED:
            raise ArgumentError(f"{name!r} is an argument of its own, and cannot be a template variable.")
    return {name: plain(value, name) for name, value in variables.items()}


def _read_message(message: object, where: str) -> dict[str, Any]:
    message = _unwrapped(message)
    if not isinstance(message, Mapping):
        raise ArgumentTypeError(
            f"{where} must be a dict with a role and content, not {type(message).__name__}."
        )
    if "role" not in message:
        raise _lacks("role", message, where)
    role = arguments.text(f"{where}['role']", message["role"])
    if "content" not in message and role != "assistant":  # whose message may be tool calls alone
        raise _lacks("content", message, where)
    # Templates test whether a key is there, and clients write these for a key that is not.
    fields = {
        key: value
        for key, value in message.items()
        if value is not None and not (isinstance(value, list | tuple) and not value)
    }
    for field in _MEDIA_FIELDS:
        if field in fields:
            raise UnsupportedError(f"{where} has {field!r}, but only text is supported.")
    fields["content"] = _read_content(fields.get("content", ""), f"{where}['content']")
    copy: dict[str, Any] = plain(fields, where)
    return copy


def _lacks(key: str, message: Mapping[Any, Any], where: str) -> ArgumentError:
    return ArgumentError(f"{where} has no {key!r}. Its keys are {arguments.shown(list(message))}.")


def _read_content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ArgumentTypeError(
            f"{where} must be a str, a list of text parts or None, not {type(content).__name__}."
        )
    return "".join(_read_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _read_part(part: object, where: str) -> str:
    part = _unwrapped(part)
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise ArgumentTypeError(f"{where} must be a text part, not {type(part).__name__}.")
    if part.get("type") != "text":
        raise UnsupportedError(
            f"{where} has the type {arguments.shown(part.get('type'))}, but only 'text' is supported."
        )
    return arguments.text(f"{where}['text']", part.get("text"))


def _unwrapped(value: object) -> object:
    """The `openai` client's replies are pydantic models, and people append them to a chat as they are."""
    dump = getattr(value, "model_dump", None)
    return dump() if callable(dump) and not isinstance(value, type) else value


def plain(value: object, where: str, depth: int = 0) -> Any:
    """A copy in JSON's types: the sandbox would let a template call any other object's methods."""
    if depth > _MAX_DEPTH:
        raise ArgumentError(f"{where:.60} is nested more than {_MAX_DEPTH} levels deep.")
    value = value.item() if isinstance(value, np.generic) else _unwrapped(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(arguments.text(where, value))
    if isinstance(value, int):
        return _writable(int(value), where)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Mapping):
        return {
            _plain_key(key, where): plain(item, f"{where}[{key!r:.40}]", depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
    raise ArgumentTypeError(f"{where} must be data that JSON can hold, not {type(value).__name__}.")


def _writable(value: int, where: str) -> int:
    """Templates, grammars and error messages all write it out."""
    try:
        str(value)
    except ValueError:
        raise ArgumentError(
            f"{where} is an integer of over {sys.get_int_max_str_digits():,} digits, "
            "which Python does not write out. Pass it as a string."
        ) from None
    return value


def _plain_key(key: object, where: str) -> Any:
    if not isinstance(key, str | int | float | None):
        raise ArgumentTypeError(f"A key of {where} must be a str or a number, not {type(key).__name__}.")
    return plain(key, f"A key of {where}")
