"""The keywords of JSON Schema: which are enforced, which only describe, and which are refused."""

import math
from collections.abc import Callable
from typing import Any

from ..arguments import INT32_MAX
from ..fields import is_integer, is_number
from . import limits

_Form = tuple[Callable[[Any], bool], str]

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _count(most: int) -> _Form:
    return lambda v: is_integer(v) and 0 <= v <= most, f"a whole number from 0 to the limit of {most:,}"


def _is_finite(value: Any) -> bool:
    return is_number(value) and -math.inf < value < math.inf


def _is_type(value: Any) -> bool:
    return all(name in _TYPES for name in value) if isinstance(value, list) and value else value in _TYPES


_STRING: _Form = (lambda v: isinstance(v, str), "a string")
_NUMBER: _Form = (_is_finite, "a finite number")
_BOUND: _Form = (lambda v: isinstance(v, bool) or _is_finite(v), "a finite number")
_SCHEMA: _Form = (lambda v: isinstance(v, dict | bool), "a schema")
_LIST: _Form = (lambda v: isinstance(v, list) and bool(v), "a list that is not empty")
_PROPERTIES: _Form = (
    lambda v: isinstance(v, dict) and len(v) <= limits.MAX_PROPERTIES,
    f"an object within the limit of {limits.MAX_PROPERTIES:,} keys",
)
_NAMES: _Form = (
    lambda v: isinstance(v, list) and len(v) <= limits.MAX_PROPERTIES and all(isinstance(n, str) for n in v),
    f"a list of names within the limit of {limits.MAX_PROPERTIES:,}",
)

# Each with a test of its value, and the words for what passes.
ENFORCED: dict[str, _Form] = {
    "type": (_is_type, f"one of {', '.join(_TYPES)}, or a list of them"),
    "minimum": _NUMBER,
    "maximum": _NUMBER,
    "exclusiveMinimum": _BOUND,
    "exclusiveMaximum": _BOUND,
    "multipleOf": (lambda v: _is_finite(v) and 0 < v <= INT32_MAX, f"a number above 0, up to {INT32_MAX:,}"),
    "minLength": _count(INT32_MAX),
    "maxLength": _count(INT32_MAX),
    "pattern": _STRING,
    "format": _STRING,
    "prefixItems": (lambda v: isinstance(v, list), "a list"),
    "items": (lambda v: isinstance(v, dict | bool | list), "a schema"),
    "additionalItems": _SCHEMA,
    "minItems": _count(limits.MAX_ITEMS),
    "maxItems": _count(limits.MAX_ITEMS),
    "properties": _PROPERTIES,
    "patternProperties": _PROPERTIES,
    "additionalProperties": _SCHEMA,
    "required": _NAMES,
    "minProperties": _count(limits.MAX_ITEMS),
    "maxProperties": _count(limits.MAX_ITEMS),
    "const": (lambda v: True, "a value"),
    "enum": _LIST,
    "$ref": _STRING,
    "allOf": _LIST,
    "anyOf": _LIST,
    "oneOf": (
        lambda v: isinstance(v, list) and 0 < len(v) <= limits.MAX_OPTIONS,
        f"a list of 1 to the limit of {limits.MAX_OPTIONS:,} schemas",
    ),
}

_DESCRIPTIVE = (
    "$schema $id id $anchor $defs definitions $comment title description default examples example deprecated "
    "readOnly writeOnly contentEncoding contentMediaType contentSchema discriminator externalDocs"
)
_LACKING = (
    "not if then else contains minContains maxContains uniqueItems propertyNames dependencies "
    "dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties $dynamicRef $dynamicAnchor "
    "$recursiveRef $recursiveAnchor $vocabulary nullable x-guidance"
)
DESCRIPTIVE, LACKING = frozenset(_DESCRIPTIVE.split()), frozenset(_LACKING.split())
KNOWN = sorted({*ENFORCED, *DESCRIPTIVE})
_ASK_NOTHING: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "nullable": [False],
    "propertyNames": [True, {}, {"type": "string"}],
}


def asks_nothing(keyword: str, value: Any) -> bool:
    is_extension = keyword.startswith("x-") and keyword not in LACKING
    return keyword in DESCRIPTIVE or is_extension or value in _ASK_NOTHING.get(keyword, ())


# llguidance's own patterns for these let in 29 February of any year, the year 0 and a 60th second.
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_MINUTE})"
OWN_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
FORMATS = (*OWN_FORMATS, "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
