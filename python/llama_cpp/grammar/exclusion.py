"""Shows that no value fits two schemas. Only then is `oneOf` the same as `anyOf`, which a grammar can say."""

from collections.abc import Hashable
from itertools import combinations
from typing import Any, NamedTuple

from . import limits
from .documents import Document

_KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_DEPTH = 8
_MAX_STEPS = 1_000_000


class _Outline(NamedTuple):
    """What every value of a schema has. It may say too little, but never too much."""

    kinds: frozenset[str] = frozenset(_KINDS.values())
    values: frozenset[Hashable] | None = None
    required: frozenset[str] = frozenset()
    properties: tuple[dict[str, Any], ...] = ()

    def both(self, other: "_Outline") -> "_Outline":
        known = [values for values in (self.values, other.values) if values is not None]
        return _Outline(
            self.kinds & other.kinds,
            frozenset.intersection(*known) if known else None,
            self.required | other.required,
            tuple({id(named): named for named in self.properties + other.properties}.values()),
        )


def _of_values(values: list[Any]) -> _Outline:
    # All arrays count as one value, and so do all objects.
    keys = frozenset((_KINDS[type(v)], None if isinstance(v, list | dict) else v) for v in values)
    return _Outline(frozenset(kind for kind, _ in keys), keys)


class Exclusion:
    """For the parts of one document, whose keywords have been checked."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._outlines: dict[int, _Outline] = {}
        self._n_steps = 0

    def overlap(self, schema: dict[str, Any]) -> tuple[int, int] | None:
        """Two options of the schema's `oneOf` that a value might both fit."""
        shared = self._own(schema)
        outlines = [shared.both(self._outline(option)) for option in schema["oneOf"]]
        for (i, first), (j, second) in combinations(enumerate(outlines), 2):
            if not self._apart(first, second, _MAX_DEPTH):
                return i, j
        return None

    def _apart(self, first: _Outline, second: _Outline, depth: int) -> bool:
        self._n_steps += 1
        limits.check("The number of pairs that the schema's 'oneOf' compares", self._n_steps, _MAX_STEPS)
        if not depth:
            return False
        kinds = first.kinds & second.kinds
        if first.values is not None and second.values is not None and first.values.isdisjoint(second.values):
            return True
        if kinds != {"object"}:
            return not kinds
        return any(
            self._apart(self._property(first, name), self._property(second, name), depth - 1)
            for name in sorted(first.required | second.required)
        )

    def _property(self, outline: _Outline, name: str) -> _Outline:
        found = _Outline()
        for schema in outline.properties:
            rest = True if "patternProperties" in schema else schema.get("additionalProperties", True)
            found = found.both(self._outline(schema.get("properties", {}).get(name, rest)))
        return found

    def _outline(self, schema: Any) -> _Outline:
        if isinstance(schema, bool):
            return _Outline() if schema else _Outline(frozenset())
        if id(schema) not in self._outlines:
            self._outlines[id(schema)] = self._whole(schema)
        return self._outlines[id(schema)]

    def _whole(self, schema: dict[str, Any]) -> _Outline:
        outline = self._outline(self._document.target(schema)) if "$ref" in schema else _Outline()
        if "$ref" in schema and self._document.ignores_beside_ref:
            return outline
        for part in schema.get("allOf", ()):
            outline = outline.both(self._outline(part))
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            kinds = frozenset().union(*(self._outline(option).kinds for option in schema[keyword]))
            outline = outline.both(_Outline(kinds))
        return outline.both(self._own(schema))

    def _own(self, schema: dict[str, Any]) -> _Outline:
        outline = _Outline(required=frozenset(schema.get("required", ())), properties=(schema,))
        if "type" in schema:
            names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
            outline = outline._replace(kinds=frozenset("number" if n == "integer" else n for n in names))
        if "const" in schema:
            outline = outline.both(_of_values([schema["const"]]))
        return outline.both(_of_values(schema["enum"])) if "enum" in schema else outline
