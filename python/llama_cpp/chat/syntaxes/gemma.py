"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,n:1}<tool_call|>`, which is JSON but for its quotes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..rules import Rules, literal
from ..schemas import Parameters, enforceable
from ..tools import Schema
from ..transcript import Call
from .base import DECODER, Quote, Syntax

_QUOTE = '<|"|>'
_HEAD = re.compile(r"\s*call:([^{]*)(?=\{)")
_KEY_OR_NONE = re.compile(r"(?<=[{,])([^{}\[\],:]+):|\bNone\b")


class Gemma(Syntax):
    signs = ("<|tool_call>", _QUOTE)
    thought = ("<|channel>thought", "<channel|>")
    thought_gap = ""
    openers = ("<|tool_call>",)
    closers = ("<tool_call|>",)
    quote = Quote(_QUOTE, (_QUOTE,))
    separator = ""
    greetings = ("<|turn>model",)  # the template leaves it to the model after a call that had text beside it
    enders = ("<|tool_response>", "<turn|>")

    def parse(self, opener: str, body: list[str], schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        if not (head := _HEAD.match(body[0])):
            raise ValueError("not a call")
        parts = [body[0][head.end() :], *body[1:]]
        parts[::2] = [_KEY_OR_NONE.sub(_as_json, part) for part in parts[::2]]
        parts[1::2] = [json.dumps(part[len(_QUOTE) :].removesuffix(_QUOTE)) for part in parts[1::2]]
        return [Call(head[1].strip(), DECODER.decode("".join(parts)))], ""

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        parameters = Parameters(enforceable(schema))
        arguments = _Values(rules, parameters).write()
        return " ".join(
            [rules.marker("<|tool_call>"), literal(f"call:{name}"), arguments, rules.marker("<tool_call|>")]
        )


def _as_json(found: re.Match[str]) -> str:
    return "null" if found[1] is None else json.dumps(found[1].strip().strip('"')) + ":"


class _Values:
    """The rules for a schema's values. Each schema has one, so a schema may refer to itself."""

    def __init__(self, rules: Rules, parameters: Parameters) -> None:
        self._rules, self._parameters = rules, parameters
        self._names: dict[str, str] = {}
        self._unwritten: list[tuple[str, Any]] = []

    def write(self) -> str:
        root = self._rule(self._parameters.root)
        while self._unwritten:
            name, schema = self._unwritten.pop()
            self._rules.define(name, self._rules.choice(map(self._case, self._parameters.some_cases(schema))))
        return root

    def _rule(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = self._rules.new_name()
            self._unwritten.append((self._names[key], schema))
        return self._names[key]

    def _case(self, case: Schema) -> str:
        if "const" in case:
            return self._constant(case["const"])
        match case["type"]:
            case "string":
                text = self._rules.text_before(_QUOTE, self._parameters.string_conditions(case))
                return f"{self._rules.marker(_QUOTE)} {text}"
            case "array":
                return f'"[" {self._items(case)} "]"'
            case "object":
                return f'"{{" {self._members(case)} "}}"'
        return self._rules.json(self._parameters.standalone(case))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._rules.marker(_QUOTE)} {literal(value)} {self._rules.marker(_QUOTE)}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            return (
                '"{" '
                + ' "," '.join(f"{self._key(k)} {self._constant(v)}" for k, v in value.items())
                + ' "}"'
            )
        return literal(json.dumps(value))

    def _key(self, name: str) -> str:
        if re.fullmatch(r'[^{}\[\],:"]+', name) and name == name.strip():
            return literal(f"{name}:")
        return f'{self._constant(name)} ":"'

    def _items(self, case: Schema) -> str:
        item = case.get("items", True)
        firsts = case.get("prefixItems") or ([] if item is False else [item])
        least, most = int(case.get("minItems", 0)), case.get("maxItems")
        rest = ""
        if item is not False and (most is None or most > len(firsts)):
            more = f"{max(0, least - len(firsts))},{'' if most is None else int(most) - len(firsts)}"
            rest = f'("," {self._rule(item)}){{{more}}}'
        for place, schema in reversed(list(enumerate(firsts[: None if most is None else int(most)]))):
            comma = '","' if place else ""
            rest = self._rules.add(f"({comma} {self._rule(schema)} {rest}){'' if place < least else '?'}")
        return rest

    def _members(self, case: Schema) -> str:
        members = sorted(self._parameters.members(case), key=lambda member: member.name.lower())  # as trained
        if not members and "properties" not in case and case.get("additionalProperties") is not False:
            member = self._rules.add(rf"/[\w.-]+:/ {self._rule(case.get('additionalProperties', True))}")
            return f'({member} ("," {member})*)?'
        opening = rest = ""  # the members from here on: when none came before, and when one did
        for name, schema, is_required in reversed(members):
            member = f"{self._key(name)} {self._rule(schema)}"
            opening = self._rules.choice([f"{member} {rest}", *([] if is_required else [opening])])
            rest = self._rules.add(f'("," {member}){"" if is_required else "?"} {rest}')
        return opening
