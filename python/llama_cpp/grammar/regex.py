"""Turns a Python regex into llguidance's syntax, where the same text would not always mean the same."""

import importlib
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache
from typing import Any, NoReturn

import numpy as np

from ..errors import GrammarError
from . import characters, limits
from .characters import Ranges

# `re`'s own parser, so that a pattern means here just what it means there. It has no public name.
_parser = importlib.import_module("re._parser")

_Items = Sequence[tuple[Any, Any]]
_ANYTHING = characters.as_regex(characters.ANY) + "*"
_LACKING = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a negative lookahead or lookbehind",
    "FAILURE": "a negative lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT_BOUNDARY": r"a word boundary (\b)",
    "AT_NON_BOUNDARY": r"a word boundary (\B)",
    "AT_BEGINNING": "an anchor (^) that is not at its start",
    "AT_BEGINNING_STRING": r"an anchor (\A) that is not at its start",
    "AT_END": "an anchor ($) that is not at its end",
    "AT_END_STRING": r"an anchor (\Z) that is not at its end",
}
_CATEGORIES = {"DIGIT": "d", "SPACE": "s", "WORD": "w"}
# `re` warns that these may mean something else one day.
_SET_OPERATOR = re.compile(r"\[\[|--|&&|~~|\|\|")
_MAX_OUTPUT = 10 * limits.MAX_LENGTH


def whole(pattern: str) -> str:
    r"""What `re.fullmatch` matches, but that `\d` is an ASCII digit."""
    return _Writer(pattern, ascii_only="d", margin="").write()


def anywhere(pattern: str) -> str:
    r"""What `re.search` matches, but that `\d`, `\w` and `\s` are ASCII, as they are in JavaScript."""
    return f"^(?:{_Writer(pattern, ascii_only='dws', margin=_ANYTHING).write()})$"


def of_key(pattern: str, has_others: bool) -> str:
    """All that `re.search` matches, since a key that it missed would be held to another schema."""
    dollar = r"\n?" if has_others else ""
    return f"^(?:{_Writer(pattern, ascii_only='', margin=_ANYTHING, dollar=dollar).write()})$"


@cache
def _all_characters() -> str:
    return np.arange(characters.LAST + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _cased_characters() -> str:
    # The planes after the first two have no letters with a case.
    return "".join(c for c in _all_characters()[:0x20000] if c.lower() != c or c.upper() != c)


@cache
def _category(letter: str, is_ascii: bool) -> Ranges:
    text = "".join(map(chr, range(128))) if is_ascii else _all_characters()
    runs = re.finditer(rf"\{letter}+", text, re.ASCII if is_ascii else 0)
    return tuple((run.start(), run.end() - 1) for run in runs)


@lru_cache(maxsize=1024)
def _in_any_case(ranges: Ranges, flags: int) -> Ranges:
    members = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
    found = re.findall(f"[{members}]", _cased_characters(), flags & (re.IGNORECASE | re.ASCII))
    return (*ranges, *((ord(letter), ord(letter)) for letter in found))


def _is_anchor(item: tuple[Any, Any], side: str) -> bool:
    return str(item[0]) == "AT" and str(item[1]).startswith(side)


class _Writer:
    """`margin` is what may stand beyond an end of the pattern that has no anchor, and `dollar` beyond `$`."""

    def __init__(self, pattern: str, ascii_only: str, margin: str, dollar: str = "") -> None:
        self._pattern, self._ascii_only, self._margin = pattern, ascii_only, margin
        self._dollar = dollar
        self._n_written = self._n_optional = 0

    def write(self) -> str:
        limits.check("The regex's length", len(self._pattern), limits.MAX_LENGTH)
        try:
            quiet = _SET_OPERATOR.search(self._pattern)
            with warnings.catch_warnings(action="ignore") if quiet else nullcontext():
                parsed = _parser.parse(self._pattern)
        except RecursionError:
            self._too_deep()
        except (re.error, OverflowError, ValueError) as error:
            self._fail(f"cannot be read: {error}")
        return self._series(parsed, parsed.state.flags, 0, at_start=True, at_end=True) or "(?:)"

    def _series(
        self, parsed: _Items, flags: int, depth: int, at_start: bool = False, at_end: bool = False
    ) -> str:
        # A group takes up to three levels: a repetition, the group and its alternatives.
        if depth > 3 * limits.MAX_NESTING:
            self._too_deep()
        items = list(parsed)
        self._n_optional += sum(str(kind).endswith("_REPEAT") and not value[0] for kind, value in items) + (
            not items
        )
        limits.check("The regex's number of optional parts", self._n_optional, limits.MAX_OPTIONAL)
        opening, closing = self._margin * at_start, self._margin * at_end
        while at_start and items and _is_anchor(items[0], "AT_BEGINNING"):
            opening, items = "", items[1:]
        while at_end and items and _is_anchor(items[-1], "AT_END"):
            closing, items = self._dollar * (str(items[-1][1]) == "AT_END"), items[:-1]
        parts = []
        for i, (kind, value) in enumerate(items):
            # An anchor may stand inside a group at either end, so the margin goes inside too.
            first = at_start and i == 0 and opening == self._margin
            last = at_end and i == len(items) - 1 and closing == self._margin
            if str(kind) == "SUBPATTERN":
                _, added, removed, body = value
                options, inner = (
                    [body],
                    (flags | added) & ~(removed | (re.ASCII if added & re.UNICODE else 0)),
                )
            elif str(kind) == "BRANCH":
                options, inner = value[1], flags
            else:
                parts.append(self._item(str(kind), value, flags, depth))
                continue
            written = "|".join(self._series(option, inner, depth + 1, first, last) for option in options)
            parts.append(f"(?:{written})" if len(options) > 1 else written)
            opening, closing = "" if first else opening, "" if last else closing
        return opening + "".join(parts) + closing

    def _item(self, kind: str, value: Any, flags: int, depth: int) -> str:
        match kind:
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                is_open = most == _parser.MAXREPEAT
                limits.check("A count in the regex", least if is_open else most, limits.MAX_REPEAT)
                return f"(?:{self._series(body, flags, depth + 1)}){{{least},{'' if is_open else most}}}"
            case "ANY":
                ranges = characters.ANY if flags & re.DOTALL else characters.without([(10, 10)])
            case "LITERAL" | "NOT_LITERAL":
                ranges = self._class([("LITERAL", value)], flags, negated=kind == "NOT_LITERAL")
            case "IN":
                negated = str(value[0][0]) == "NEGATE"
                ranges = self._class(value[negated:], flags, negated)
            case _:
                feature = str(value) if kind == "AT" else kind
                self._fail(f"has {_LACKING.get(feature, feature)}, which constrained output lacks")
        written = characters.as_regex(ranges)
        self._n_written += len(written)
        if self._n_written > _MAX_OUTPUT:
            self._fail(f"is over the limit of {_MAX_OUTPUT:,} characters once its classes are written out")
        return written

    def _class(self, members: Iterable[tuple[Any, Any]], flags: int, negated: bool) -> Ranges:
        listed: list[tuple[int, int]] = []
        categories: list[tuple[int, int]] = []
        for kind, value in members:
            if str(kind) == "CATEGORY":
                letter, inverted = _CATEGORIES[str(value).rpartition("_")[2]], "_NOT_" in str(value)
                # To leave out only the ASCII ones would let in characters that `re` refuses.
                is_ascii = bool(flags & re.ASCII) or (letter in self._ascii_only and inverted == negated)
                ranges = _category(letter, is_ascii)
                categories += characters.without(ranges) if inverted else ranges
            else:
                listed.append(value if str(kind) == "RANGE" else (value, value))
        cased = _in_any_case(tuple(listed), flags) if listed and flags & re.IGNORECASE else listed
        return (characters.without if negated else characters.union)([*cased, *categories])

    def _too_deep(self) -> NoReturn:
        self._fail(
            f"nests groups deeper than the limit of {limits.MAX_NESTING}, "
            f"or {3 * limits.MAX_NESTING} without repeats or alternatives"
        )

    def _fail(self, cause: str) -> NoReturn:
        shown = self._pattern if len(self._pattern) <= 80 else self._pattern[:80] + "..."
        raise GrammarError(f"The regex '{shown}' {cause}.") from None
