"""Mistral Nemo and 7B: `[TOOL_CALLS][{"name": ..., "arguments": {...}, "id": ...}, ...]`."""

import re
from collections.abc import Mapping

from ..fitting import CALL_ID, Message, call_id, calls_of, exchanges, results_by_call
from ..rules import Rules, literal
from ..schemas import enforceable
from ..tools import Schema
from ..transcript import Call
from .base import Syntax, json_calls


class Mistral(Syntax):
    signs = ("[TOOL_CALLS]",)
    false_signs = ("[ARGS]",)
    openers = ("[TOOL_CALLS]",)
    separator = ", "

    def fit(self, messages: list[Message]) -> list[Message]:
        """The template refuses an id of any other shape, such as OpenAI's."""
        for turn, (message, results) in enumerate(exchanges(messages)):
            for place, (call, own) in enumerate(
                zip(calls_of(message), results_by_call(message, results), strict=True)
            ):
                given = str(call.get("id") or f"{turn} {place}")
                call["id"] = given if re.fullmatch(CALL_ID, given) else call_id(given)
                for result in own:
                    result["tool_call_id"] = call["id"]
        return messages

    def parse(self, opener: str, body: list[str], schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        return json_calls("".join(body))

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        head = literal(f'{{"name": {literal(name)}, "arguments": ')
        return f'{head} {rules.json(enforceable(schema))} /(, "id": "{CALL_ID}")?\\}}/'

    def calls_rule(self, rules: Rules, call: str, *, is_one: bool) -> str:
        return (
            f'{rules.marker("[TOOL_CALLS]")} /[ ]?\\[/ {super().calls_rule(rules, call, is_one=is_one)} "]"'
        )
