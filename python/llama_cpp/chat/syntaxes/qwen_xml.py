"""Qwen3-Coder and Qwen3.5: `<tool_call><function=name><parameter=key>value</parameter>...`.

A string is written bare, so only the tool's schema tells `"1"` from `1`.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...errors import GrammarError
from ..rules import Rules, literal
from ..schemas import Parameters, enforceable, fits
from ..tools import Schema
from ..transcript import Call
from .base import DECODER, Quote, Syntax

_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>\s*")
_PARAMETER = re.compile(
    r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.DOTALL
)
_VALUE_END = "\n</parameter>"
# The templates write these as Python does.
_WORDS = {"True": True, "False": False, "None": None}


class QwenXml(Syntax):
    signs = ("<tool_call>", "<function=", "<parameter=")
    openers = ("<tool_call>",)
    closers = ("</tool_call>",)
    quote = Quote("<parameter=", ("</parameter>",))
    separator = "\n"

    def parse(self, opener: str, body: list[str], schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        text = "".join(body)
        if not (function := _FUNCTION.match(text)):
            raise ValueError("no function")
        name, end = function[1], function.end()
        parameters = Parameters(schemas.get(name, {}))
        arguments = {}
        while parameter := _PARAMETER.match(text, end):
            key, end = parameter[1], parameter.end()
            arguments[key] = _typed(parameter[2], _cases(parameters, key))
        if text[end:].rstrip() != "</function>":
            raise ValueError("not a parameter")
        return [Call(name, arguments)], ""

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        parameters = Parameters(enforceable(schema))
        objects = []
        for case in parameters.some_cases(parameters.root):
            members = []
            for key, member, is_required in parameters.members(case):
                value = rules.choice(
                    _value_rule(rules, parameters, each) for each in parameters.some_cases(member)
                )
                head = literal(f"<parameter={key}>\n")
                members.append(f'({head} {value} "\\n"){"" if is_required else "?"}')
            objects.append(" ".join(members))
        head = rules.marker("<tool_call>") + " " + literal(f"\n<function={name}>\n")
        return " ".join([head, rules.choice(objects), rules.marker("</function>\n</tool_call>")])


def _cases(parameters: Parameters, key: str) -> list[Schema]:
    """What a parameter may be. With "auto" nothing has checked the schema, and a bad one tells nothing."""
    with suppress(GrammarError, TypeError, AttributeError):
        objects = parameters.cases(parameters.root)
        schemas = [each["properties"][key] for each in objects if key in each.get("properties", ())]
        others = [each.get("additionalProperties") or {} for each in objects]
        if cases := [case for schema in schemas or others for case in parameters.cases(schema)]:
            return cases
    return parameters.cases({})


def _typed(text: str, cases: list[Schema]) -> Any:
    if any(case.get("const") == text for case in cases):
        return text
    try:
        value = _WORDS[text.strip()] if text.strip() in _WORDS else DECODER.decode(text)
    except (ValueError, RecursionError):
        return text
    return value if not isinstance(value, str) and any(fits(value, case) for case in cases) else text


def _value_rule(rules: Rules, parameters: Parameters, case: Schema) -> str:
    if "const" in case:
        value = case["const"]
        return literal(
            (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)) + _VALUE_END
        )
    if case["type"] == "string":
        return rules.text_before(_VALUE_END, parameters.string_conditions(case))
    words = {"boolean": '("true" | "false" | "True" | "False")', "null": '("null" | "None")'}
    return f"{words.get(case['type']) or rules.json(parameters.standalone(case))} {literal(_VALUE_END)}"
