"""DeepSeek V3 and R1: `function`, a separator, the name, and the arguments in a block of JSON."""

import re
from collections.abc import Mapping

from ..fitting import Message, calls_of
from ..rules import Rules, literal
from ..schemas import enforceable
from ..tools import Schema
from ..transcript import Call
from .base import DECODER, Syntax

_ALL_BEGIN, _ALL_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_CALL = re.compile(f"function{_SEPARATOR}([^\n]*)\n```json(.*)```", re.DOTALL)


class DeepSeek(Syntax):
    signs = (_BEGIN, "```json")
    openers = (_BEGIN,)
    closers = (_END,)
    separator = "\n"
    ignored = (_ALL_BEGIN, _ALL_END)

    def markers(self) -> list[str]:
        return [*super().markers(), _SEPARATOR]

    def fit(self, messages: list[Message]) -> list[Message]:
        for message in messages:
            for call in calls_of(message):
                call.setdefault("type", "function")
        return messages

    def parse(self, opener: str, body: list[str], schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        if not (call := _CALL.fullmatch("".join(body).strip())):
            raise ValueError("not a call")
        return [Call(call[1].strip(), DECODER.decode(call[2]))], ""

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        head = rules.marker(f"{_BEGIN}function{_SEPARATOR}") + " " + literal(f"{name}\n```json\n")
        return " ".join([head, rules.json(enforceable(schema)), rules.marker(f"\n```{_END}")])

    def calls_rule(self, rules: Rules, call: str, *, is_one: bool) -> str:
        calls = super().calls_rule(rules, call, is_one=is_one)
        return f"{rules.marker(_ALL_BEGIN)} {calls} {rules.marker(_ALL_END)}"
