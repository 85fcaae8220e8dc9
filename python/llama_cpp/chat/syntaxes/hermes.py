"""Hermes, Qwen 2.5, Qwen3 and SmolLM3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

import json
from collections.abc import Mapping

from ..fitting import Message, calls_of, function_of
from ..rules import Rules, literal
from ..schemas import enforceable
from ..tools import Schema
from ..transcript import Call
from .base import Syntax, json_calls


class Hermes(Syntax):
    signs = ("<tool_call>", "</tool_call>")
    false_signs = ("<arg_key>",)
    openers = ("<tool_call>",)
    closers = ("</tool_call>",)
    separator = "\n"

    def fit(self, messages: list[Message]) -> list[Message]:
        if "tool_calls" not in self.words:  # the template asks for calls, but finds them only in the content
            for message in filter(calls_of, messages):
                calls = (json.dumps(function_of(call), ensure_ascii=False) for call in calls_of(message))
                parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
                message["content"] = "\n".join(filter(None, parts))
        return messages

    def parse(self, opener: str, body: list[str], schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        return json_calls("".join(body))

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        head = literal(f'\n{{"name": {literal(name)}, "arguments": ')
        tail = rules.marker("}\n</tool_call>")
        return f"{rules.marker('<tool_call>')} {head} {rules.json(enforceable(schema))} {tail}"
