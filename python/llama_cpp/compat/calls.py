"""Tool calls in llama-cpp-python's shapes, which include OpenAI's older `functions`."""

import uuid
from collections.abc import Mapping
from typing import Any

from .. import arguments
from ..chat import Tools, read_tools
from ..chat.fitting import call_id
from ..chat.messages import read_messages
from ..errors import ArgumentError
from ..protocol import Json


def tools_of(functions: Any, function_call: Any, tools: Any, tool_choice: Any) -> Tools:
    if functions and tools:
        raise ArgumentError("Pass tools or the older functions, not both.")
    if functions is not None and not arguments.is_sequence(functions):
        raise arguments.wrong_type("functions", functions, "a list of function definitions")
    return read_tools(functions or tools, tool_choice if function_call is None else function_call)


def modernised(messages: Any) -> list[Json]:
    """With the older `function_call` and the role `function` as templates know them."""
    read, latest = read_messages(messages), None
    for index, message in enumerate(read):
        if isinstance(function := message.pop("function_call", None), Mapping):
            call = {"id": call_id(str(index)), "type": "function", "function": function}
            first = message.setdefault("tool_calls", [call])[0]
            latest = first.get("id") if isinstance(first, Mapping) else None
        if message["role"] == "function":
            message |= {"role": "tool"} | ({"tool_call_id": latest} if latest else {})
    return read


class ChatShape:
    """Edits a reply's choice, or each chunk's in turn."""

    def __init__(self, *, shows_function_call: bool, answers_for: str | None = None) -> None:
        """With `answers_for`, the model's answer is the arguments of a call to that tool."""
        self._shows_function_call, self._answers_for = shows_function_call, answers_for

    def __call__(self, choice: Json) -> None:
        is_chunk = "delta" in choice
        message = choice["delta" if is_chunk else "message"]
        if self._answers_for:
            self._make_call(message, is_chunk=is_chunk)
            if choice["finish_reason"] == "stop":
                choice["finish_reason"] = "tool_calls"
        if is_chunk and "role" in message:
            message.pop("content", None)
        calls = message.get("tool_calls")
        if calls and self._shows_function_call and not calls[0].get("index"):
            message["function_call"] = dict(calls[0]["function"])

    def _make_call(self, message: Json, *, is_chunk: bool) -> None:
        if "content" not in message:
            return
        function: Json = {"arguments": message["content"]}
        call: Json = ({"index": 0} if is_chunk else {}) | {"function": function}
        if "role" in message:  # clients join the chunks' strings, so only the first has these
            call |= {"id": call_id(uuid.uuid4().hex), "type": "function"}
            call["function"] = {"name": self._answers_for} | function
        message |= {"content": None, "tool_calls": [call]}
