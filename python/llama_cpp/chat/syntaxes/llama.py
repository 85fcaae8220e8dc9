"""Llama 3: a reply that is `{"name": ..., "parameters": {...}}`, or a call after `<|python_tag|>`."""

import re
from collections.abc import Mapping

from ..rules import Rules, literal
from ..schemas import enforceable
from ..tools import Schema
from ..transcript import Call
from .base import Syntax, json_calls

# The template writes a built-in tool's call as `search.call(query="...")`, and escapes nothing.
_BUILT_IN = re.compile(r'(\w+)\.call\(((?:\w+=".*")?)\)', re.DOTALL)
_KEYWORD = re.compile(r'(?:^|", )(\w+)="')


class Llama(Syntax):
    signs = ("ipython", '"parameters": ')
    openers = ("<|python_tag|>",)
    first_openers = ("{",)

    def parse(self, opener: str, body: list[str], schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        text = "".join(body)
        if opener in self.first_openers:
            calls, rest = json_calls(opener + text)
            if not all(isinstance(call.name, str) and call.name in schemas for call in calls):
                raise ValueError("an answer in JSON")  # no marker tells the two apart
            return calls, rest
        if built_in := _BUILT_IN.fullmatch(text.strip()):
            _, *pairs = _KEYWORD.split(built_in[2][:-1])
            return [Call(built_in[1], dict(zip(pairs[::2], pairs[1::2], strict=True)))], ""
        return json_calls(text)

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        head = literal(f'{{"name": {literal(name)}, "parameters": ')
        return f'{head} {rules.json(enforceable(schema))} "}}"'
