"""Checks a JSON schema, and rewrites it so that all that llguidance allows under it is valid."""

import math
import re
from fractions import Fraction
from typing import Any, NoReturn

from ..arguments import shown, unknown_name
from ..errors import GrammarError
from ..fields import is_number
from . import keywords, library, limits, nodes, regex
from .documents import Document
from .exclusion import Exclusion

_Schema = dict[str, Any]

# JSON on one line. With blanks only in the separators, no run of them is longer than one.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COPIED = (
    "type",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "required",
    "minProperties",
    "maxProperties",
)
_SHAPING = frozenset(
    [
        "properties",
        "patternProperties",
        "additionalProperties",
        "required",
        "minProperties",
        "items",
        "prefixItems",
    ]
)
_CONTROL = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")  # JSON has only \u for these
# llguidance holds numbers as doubles, which skip whole numbers past this.
_MAX_EXACT = 2**53 - 1
_MAX_INTEGER = 9 * 10**18  # else a model that loops on a digit never stops
_MAX_FRACTIONAL_MULTIPLE = 10**12
_NEAREST_TO_ZERO = 1e-30


def checked(schema: Any) -> _Schema:
    """A schema for Lark's `%json`, from a dict, JSON text, a pydantic model class or a `TypeAdapter`."""
    return _Rewriter(Document(schema)).run()


def _fail(path: str, cause: str) -> NoReturn:
    raise GrammarError(f"The schema, at '{path}', {cause}.")


class _Rewriter:
    """`alone` says that no other schema shapes the same value, so that keys which it does not list can go."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._numbers: dict[tuple[int, bool], int] = {}
        self._definitions: dict[str, Any] = {}
        self._paths: dict[int, tuple[_Schema, str]] = {}
        self._n_subschemas = 0
        self._depth = 0
        self._merged_names: set[str] = set()
        self._n_merged_optional = 0
        self._merged_are_counted = False
        self._has_other_keys = self._has_control_characters = False

    def run(self) -> _Schema:
        root = self._rewrite(self._document.root, "#", alone=True)
        if root is False:
            _fail("#", "is false, so no value fits it")
        self._refuse_loops()
        exclusion = Exclusion(self._document)
        for schema, path in self._paths.values():
            if "oneOf" in schema and (pair := exclusion.overlap(schema)):
                _fail(
                    path,
                    f"has a 'oneOf' whose options {pair[0]} and {pair[1]} may overlap. Use 'anyOf', or tell "
                    "them apart by type, by value or by the value of a required property",
                )
        options: dict[str, Any] = dict(_OPTIONS)
        if self._has_other_keys and not self._has_control_characters:
            # Else "\u0061" would pass for another key than "a", and replace its value.
            options["json_allowed_escapes"] = 'nrbtf\\"'
        return {**({} if root is True else root), "$defs": self._definitions, "x-guidance": options}

    def _rewrite(self, schema: Any, path: str, alone: bool) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            _fail(path, f"has {shown(schema)}, but a schema is an object, true or false")
        self._n_subschemas += 1
        self._depth += 1
        limits.check("The schema's number of parts", self._n_subschemas, limits.MAX_SUBSCHEMAS)
        limits.check("The schema's nesting, through '$ref',", self._depth, limits.MAX_SCHEMA_NESTING)
        self._check_keywords(schema, path)
        self._paths.setdefault(id(schema), (schema, path))

        n_shapers = len(schema.get("allOf", ())) + len(
            schema.keys() & {"anyOf", "oneOf", "$ref", "const", "enum"}
        )
        alone = alone and n_shapers + bool(schema.keys() & _SHAPING) <= 1
        result = {keyword: schema[keyword] for keyword in _COPIED if keyword in schema}
        result |= self._array(schema, path, alone) | self._object(schema, path, alone)
        # These come last, since llguidance reads the keywords on either side of one as two schemas.
        parts = _number(schema, path) + _string(schema, path) + self._each(schema, "allOf", path, alone)
        parts += [{"anyOf": self._each(schema, k, path, alone)} for k in ("anyOf", "oneOf") if k in schema]
        parts += [{k: self._constant(schema[k], path)} for k in ("const", "enum") if k in schema]
        if "$ref" in schema:
            parts.append({"$ref": self._define(schema, alone)})
        if (
            len(parts) == 1
            and isinstance(parts[0], dict)
            and not parts[0].keys() & (_SHAPING | result.keys())
        ):
            result |= parts[0]
        elif parts:
            result["allOf"] = parts
        self._depth -= 1
        return result

    def _check_keywords(self, schema: _Schema, path: str) -> None:
        for keyword, value in schema.items():
            if keyword in keywords.ENFORCED:
                is_valid, needed = keywords.ENFORCED[keyword]
                if not is_valid(value):
                    _fail(path, f"has '{keyword}': {shown(value)}, but {needed} is needed")
            elif keywords.asks_nothing(keyword, value):
                continue
            elif keyword in keywords.LACKING:
                _fail(path, f"has the keyword '{keyword}', which constrained output cannot enforce")
            else:
                hint = unknown_name(keyword[:60], "A schema", keywords.KNOWN)
                raise GrammarError(f"The schema has an unknown keyword at '{path}'. {hint}")

    def _each(self, schema: _Schema, keyword: str, path: str, alone: bool) -> list[Any]:
        return [
            self._rewrite(part, f"{path}/{keyword}/{i}", alone)
            for i, part in enumerate(schema.get(keyword, ()))
        ]

    def _define(self, schema: _Schema, alone: bool) -> str:
        target = self._document.target(schema)
        if (id(target), alone) not in self._numbers:
            number = self._numbers[id(target), alone] = len(self._numbers)
            self._definitions[str(number)] = self._rewrite(target, schema["$ref"], alone)
        return f"#/$defs/{self._numbers[id(target), alone]}"

    def _array(self, schema: _Schema, path: str, alone: bool) -> _Schema:
        first, rest = "prefixItems", "items"
        if first in schema and (isinstance(schema.get(rest), list) or self._document.lacks_prefix_items):
            _fail(path, "has 'prefixItems', which its draft of JSON Schema lacks")
        if isinstance(schema.get(rest), list):
            first, rest = "items", "additionalItems"
        elif "additionalItems" in schema:
            _fail(path, "has 'additionalItems', which means nothing unless 'items' is a list")
        limits.check(
            f"The length of the schema's '{first}'", len(schema.get(first, ())), limits.MAX_PROPERTIES
        )
        result: _Schema = {"prefixItems": self._each(schema, first, path, alone)} if first in schema else {}
        if rest in schema:
            result["items"] = self._rewrite(schema[rest], f"{path}/{rest}", alone)
        return result

    def _object(self, schema: _Schema, path: str, alone: bool) -> _Schema:
        named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
        required = set(schema.get("required", ()))
        if schema.get("minProperties", 0) > len(required) + 1:
            _fail(
                path, "has a 'minProperties' over one more than it requires, which a repeated key would cheat"
            )
        lists_keys = "properties" in schema or bool(patterns)
        closes = alone and lists_keys and required <= named.keys() and "minProperties" not in schema
        others = schema.get("additionalProperties", not closes)
        self._has_other_keys |= others is not False and bool(named or patterns or required)
        self._check_sizes(schema, alone)
        for name in (*named, *required):
            self._constant(name, path)

        result: _Schema = {}
        if named:
            result["properties"] = {
                name: self._rewrite(part, f"{path}/properties/{name}", alone and not patterns)
                for name, part in named.items()
            }
        if patterns:
            result["patternProperties"] = {
                regex.of_key(pattern, has_others=others is not False): self._rewrite(
                    part, f"{path}/patternProperties/{pattern}", alone and not named
                )
                for pattern, part in patterns.items()
            }
            if len(result["patternProperties"]) < len(patterns):
                _fail(path, "has 'patternProperties' that overlap")
        if others is not True:
            result["additionalProperties"] = self._rewrite(others, f"{path}/additionalProperties", alone)
        return result

    def _check_sizes(self, schema: _Schema, alone: bool) -> None:
        """llguidance recurses over an object's keys, and writes it out once for each key that it counts."""
        named, required = schema.get("properties", {}).keys(), set(schema.get("required", ()))
        n_optional, is_counted = (
            len(named - required),
            bool(schema.keys() & {"minProperties", "maxProperties"}),
        )
        if not alone:
            # We do not know which of these meet in one object, so we suppose that all do.
            self._merged_names |= named | required
            self._n_merged_optional += n_optional
            self._merged_are_counted |= is_counted
            n_optional, is_counted = self._n_merged_optional, self._merged_are_counted
            limits.check(
                "The number of properties in combined schemas", len(self._merged_names), limits.MAX_PROPERTIES
            )
        if is_counted:
            limits.check(
                "The number of optional properties under 'minProperties' or 'maxProperties'",
                n_optional,
                limits.MAX_COUNTED_PROPERTIES,
            )

    def _constant(self, value: Any, path: str) -> Any:
        if isinstance(value, dict):
            limits.check("The number of keys in a 'const' or 'enum'", len(value), limits.MAX_PROPERTIES)
        for part in (
            value.items() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        ):
            self._constant(part, path)
        if isinstance(value, float) and not math.isfinite(value):
            _fail(path, f"has {value} in 'const' or 'enum', which JSON cannot hold")
        if is_number(value) and not (abs(value) <= _MAX_EXACT and library.as_read(value) == value):
            _fail(path, f"has {shown(value)} in 'const' or 'enum', past the limit of 15 digits")
        self._has_control_characters |= isinstance(value, str) and bool(_CONTROL.search(value))
        return value

    def _refuse_loops(self) -> None:
        """A schema that applies itself to the very same value has no meaning."""

        def applied(key: int) -> list[int]:
            if not key:
                return list(self._paths)
            schema = self._paths[key][0]
            parts = [part for keyword in ("allOf", "anyOf", "oneOf") for part in schema.get(keyword, ())]
            parts += [self._document.target(schema)] if "$ref" in schema else []
            return [id(part) for part in parts if isinstance(part, dict)]

        heights: dict[int, int] = {}
        for key, _ in nodes.walk(0, applied):
            if key:
                if not heights.keys() >= set(parts := applied(key)):
                    _fail(self._paths[key][1], "leads back to itself through '$ref', with nothing between")
                heights[key] = 1 + max((heights[part] for part in parts), default=0)
                limits.check("The schema's nesting, through '$ref',", heights[key], limits.MAX_SCHEMA_NESTING)


def _string(schema: _Schema, path: str) -> list[Any]:
    parts = [{"pattern": regex.anywhere(schema["pattern"])}] if "pattern" in schema else []
    if (name := schema.get("format")) in keywords.OWN_FORMATS:
        parts.append({"pattern": regex.anywhere(keywords.OWN_FORMATS[name])})
    elif name in keywords.FORMATS:
        parts.append({"format": name})
    elif name is not None:
        _fail(path, f"has the 'format' {name!r:.60}. Those that are enforced: {', '.join(keywords.FORMATS)}")
    return parts


def _number(schema: _Schema, path: str) -> list[Any]:
    """Bounds that hold for a number once it has been read as a double, and not only as it is written."""
    result: _Schema = {}
    reach = None
    if "multipleOf" in schema:
        step = result["multipleOf"] = schema["multipleOf"]
        if Fraction(step).denominator > 256:
            _fail(
                path,
                f"has 'multipleOf': {step}, whose multiples fail validation in binary floating point. "
                "Count whole units, such as cents",
            )
        if schema.get("type") != "integer" or not isinstance(step, int):
            reach = _MAX_FRACTIONAL_MULTIPLE
    for keyword, exclusive, sign in (("maximum", "exclusiveMaximum", 1), ("minimum", "exclusiveMinimum", -1)):
        # With `sign`, both are upper bounds. The oldest drafts make `exclusive` a flag on `keyword`.
        strict: Any = schema.get(keyword) if schema.get(exclusive) is True else schema.get(exclusive)
        bounds = [sign * schema[keyword]] if keyword in schema else []
        if is_number(strict):
            bounds.append(_below(max(-2 * _MAX_EXACT, min(sign * strict, 2 * _MAX_EXACT))))
        if bounds or reach:
            bound = min([*bounds, reach or _MAX_EXACT])
            if bound < -(reach or _MAX_EXACT):
                _fail(
                    path,
                    f"has a '{keyword}' that leaves no number within the limit of {reach or _MAX_EXACT:,}",
                )
            written = bound if abs(bound) >= _NEAREST_TO_ZERO else 0 if bound >= 0 else -_NEAREST_TO_ZERO
            while library.as_read(written) > bound:
                written = _below(written)
            result[keyword] = sign * written or 0
    kinds = schema.get("type", "number")
    if "integer" in kinds and "number" not in kinds:
        result = {"minimum": -_MAX_INTEGER, "maximum": _MAX_INTEGER} | result
    if "multipleOf" not in schema and "number" in kinds and (short := _shortened_bounds(result)):
        return [{"anyOf": [result, {"enum": short}]}]
    return [result] if result else []


def _shortened_bounds(bounds: _Schema) -> list[float]:
    """Under a maximum of 0.95, llguidance takes 0.90 but not 0.9, so we list such numbers."""
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    numbers = {math.trunc(Fraction(bound) * 10**n) / 10**n for bound in bounds.values() for n in range(1, 7)}
    return sorted(x for x in numbers if low < x < high and x % 1 and library.as_read(x) == x)


def _below(bound: float) -> float:
    return math.nextafter(bound, -math.inf) if bound else -_NEAREST_TO_ZERO
