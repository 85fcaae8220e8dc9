"""Reads the schema of a tool's arguments, for the syntaxes that do not write them as one JSON text."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from ..errors import GrammarError
from ..fields import is_number
from .tools import Schema

_TYPES: dict[str, Any] = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": int | float,
    "string": str,
    "array": list,
    "object": dict,
}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$defs", "definitions"}
_JOINERS = ("$ref", "anyOf", "oneOf", "allOf")  # the last waits, so that no two choices meet in one schema
_BOUNDS = {
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
# What would take a whole validator to check against a constant of that type.
_UNCHECKED = {
    "string": ("pattern", "format"),
    "array": ("items", "prefixItems"),
    "object": ("properties", "patternProperties", "additionalProperties"),
}
_TIGHTER = {key: pick for keys in _BOUNDS.values() for key, pick in zip(keys, (max, min), strict=True)}
_MAX_STEPS = 10_000

# llguidance knows these formats only inside JSON's quotes.
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,60}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,3}}"
_FORMATS = {
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}",
    "uri": r"[a-z][a-z0-9+.-]*:([A-Za-z0-9._~:\/?@!$&'()*+,;=-]|%[0-9A-F]{2})+(#[A-Za-z0-9._~\/-]*)?",
}


class Member(NamedTuple):
    name: str
    schema: Any
    is_required: bool


def enforceable(schema: Schema) -> Schema:
    """The arguments' schema as llguidance takes it. A keyword that cannot be enforced raises."""
    from ..grammar.schema import checked

    return checked({"type": "object"} | schema)


def fits(value: object, case: Schema) -> bool:
    """Whether the value has the case's type, or is its constant."""
    if "const" in case:
        return bool(value == case["const"]) and isinstance(value, bool) == isinstance(case["const"], bool)
    if isinstance(value, bool):
        return bool(case["type"] == "boolean")
    if isinstance(value, float) and case["type"] == "integer":
        return value.is_integer()
    return isinstance(value, _TYPES[case["type"]])


class Parameters:
    """For a grammar, `root` is what `enforceable` gives."""

    def __init__(self, root: Schema) -> None:
        self.root = {"type": "object"} | root

    def cases(self, schema: Any) -> list[Schema]:
        """Schemas that each have one `type` or a `const`, and together allow what `schema` does."""
        cases: list[Schema] = []
        pending = [schema]
        for _ in range(_MAX_STEPS):
            if not pending:
                return cases
            schema = pending.pop()
            if schema is not False:
                schema = schema if isinstance(schema, dict) else {}
                if joiner := next((key for key in _JOINERS if key in schema), None):
                    pending += reversed(self._opened(schema, joiner))
                else:
                    cases += _by_type(schema)
        self.refuse(f"over {_MAX_STEPS:,} alternatives for one value")

    def some_cases(self, schema: Any) -> list[Schema]:
        """`cases` for a grammar, which must allow something and ignore nothing."""
        cases = self.cases(schema)
        for case in cases:
            if "const" in case and (keywords := [key for key in case if key != "const"]):
                self.refuse(f"'{keywords[0]}' beside 'enum' or 'const'")
        return cases or self.refuse("a value that nothing fits")

    def members(self, case: Schema) -> list[Member]:
        """An object's named members."""
        for keyword in case.keys() & {"minProperties", "maxProperties", "patternProperties", "const"}:
            self.refuse(f"'{keyword}' for an object")
        listed, required = case.get("properties", {}), dict.fromkeys(case.get("required", ()))
        schemas = listed | {n: case.get("additionalProperties", True) for n in required if n not in listed}
        if any(schemas[name] is False for name in required):
            self.refuse("a value that nothing fits")
        return [Member(name, each, name in required) for name, each in schemas.items() if each is not False]

    def string_conditions(self, case: Schema) -> list[str]:
        patterns = [case["pattern"]] if "pattern" in case else []
        if "format" in case:
            patterns.append(_FORMATS.get(case["format"]) or self.refuse(f"the 'format' {case['format']!r}"))
        if case.keys() & {"minLength", "maxLength"}:
            most = int(case["maxLength"]) if "maxLength" in case else ""
            patterns.append(f"(?s:.{{{int(case.get('minLength', 0))},{most}}})")
        return [f"/{pattern}/" for pattern in patterns]

    def standalone(self, case: Schema) -> Schema:
        """A part of the schema as a whole one, whose references still hold."""
        definitions = self.root["$defs"] if '"$ref"' in json.dumps(case) else {}
        return case | {"$defs": definitions, "x-guidance": self.root["x-guidance"]}

    def refuse(self, what: str) -> NoReturn:
        raise GrammarError(
            f"The schema has {what}, which cannot be enforced in this chat template's syntax for calls."
        )

    def _opened(self, schema: Schema, joiner: str) -> list[Any]:
        rest = {key: value for key, value in schema.items() if key != joiner}
        if joiner == "$ref":
            return [self._merged(rest, self._target(schema[joiner]))]
        if joiner != "allOf":
            return [self._merged(rest, option) for option in schema[joiner]]
        first, *later = schema[joiner] or [True]
        return [self._merged(rest | ({joiner: later} if later else {}), first)]

    def _merged(self, one: Schema, other: Any) -> Schema | bool:
        if not isinstance(other, dict):
            return False if other is False else one
        both = one | other
        for key in one.keys() & other.keys() - _NOTES:
            if one[key] == other[key]:
                continue
            if key in _TIGHTER:
                both[key] = _TIGHTER[key](one[key], other[key])
            elif key == "allOf":
                both[key] = one[key] + other[key]
            elif key == "enum":
                texts = set(map(json.dumps, other[key]))
                both[key] = [value for value in one[key] if json.dumps(value) in texts]
            else:
                self.refuse(f"two different '{key}' for one value")
        return both

    def _target(self, reference: str) -> Any:
        from urllib.parse import unquote

        target: Any = self.root
        try:
            base, *steps = unquote(reference).split("/")
            for step in steps if base == "#" else [""]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            self.refuse(f"the reference {reference!r:.60}")
        return target


def _by_type(schema: Schema) -> Iterator[Schema]:
    named = schema.get("type", list(_TYPES))
    cases = [
        schema | {"type": kind} for kind in _TYPES if kind in (named if isinstance(named, list) else [named])
    ]
    if not schema.keys() & {"const", "enum"}:
        yield from filter(_has_values, cases)
        return
    values = schema["enum"] if "enum" in schema else [schema["const"]]
    for value in (each for each in values if "const" not in schema or fits(each, schema)):
        kind = next((case["type"] for case in cases if fits(value, {"type": case["type"]})), None)
        if kind and _keeps_bounds(value, kind, schema):
            unchecked = [key for key in _UNCHECKED.get(kind, ()) if schema.get(key, True) not in (True, {})]
            yield {"const": value} | {key: schema[key] for key in unchecked}


def _bounds(schema: Schema, kind: str) -> tuple[float, float]:
    """Of a number, or of a length. With "auto" nothing has checked them."""
    least, most = (schema.get(key) for key in _BOUNDS[kind])
    return _number_or(least, -math.inf), _number_or(most, math.inf)


def _number_or(value: Any, default: float) -> float:
    number: float = value if is_number(value) else default
    return number


def _has_values(case: Schema) -> bool:
    if case["type"] not in _BOUNDS:
        return True
    least, most = _bounds(case, case["type"])
    if case["type"] == "array" and case.get("items") is False:
        most = min(most, len(case.get("prefixItems", ())))
    return least <= most


def _keeps_bounds(value: Any, kind: str, schema: Schema) -> bool:
    """Whether a constant of the type `kind` meets the keywords beside it, but for those in `_UNCHECKED`."""
    if kind not in _BOUNDS:
        return True
    least, most = _bounds(schema, kind)
    if is_number(value):
        step = _number_or(schema.get("multipleOf"), 0)
        return bool(least <= value <= most and not (step and value % step))
    required = schema.get("required", ()) if kind == "object" else ()
    return least <= len(value) <= most and all(name in value for name in required)
