"""The regexes with which a PEFT adapter names modules. `re` cannot be stopped, so its work is foreseen."""

import importlib
import re
import time
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ..errors import ModelFileError

MAX_WAYS = 10_000_000  # in which one pattern could try a name: enough for three times `.*`
MAX_SECONDS = 10  # for all the matching of one adapter
MAX_NAME = 100

_parser = importlib.import_module("re._parser")  # it has no public name
_WORDS = [list(_parser.parse(text)) for text in (r"\d", r"\w", "[0-9]", "[^.]")]
_DOT = _parser.parse(r"\.")[0]


class Patterns:
    def __init__(self, patterns: Iterable[str], path: Path) -> None:
        self._path = path
        self._compiled = {pattern: self._compile(pattern) for pattern in patterns}
        self._seconds = 0.0

    def ends(self, pattern: str, module: str) -> bool:
        """Whether `pattern` matches the last parts of the dotted name."""
        if len(module) > MAX_NAME:
            raise ModelFileError(f"'{self._path}' is for a module whose name has over {MAX_NAME} characters.")
        started = time.perf_counter()
        match = self._compiled[pattern].fullmatch(module)
        self._seconds += time.perf_counter() - started
        if self._seconds > MAX_SECONDS:
            raise ModelFileError(f"'{self._path}' has patterns that take over {MAX_SECONDS} s to match.")
        return match is not None

    def _compile(self, pattern: str) -> re.Pattern[str]:
        subject = f"'{self._path}' has the pattern {pattern[:80]!r}"
        try:
            if _n_ways(_parser.parse(f"({pattern})")) > MAX_WAYS:
                raise ModelFileError(f"{subject}, whose repeats allow over {MAX_WAYS:,} ways to match.")
            return re.compile(rf"(?:.*\.)?({pattern})")
        except (re.error, RecursionError, OverflowError) as error:
            raise ModelFileError(f"{subject}, which is invalid: {error}.") from error


def _n_ways(items: Sequence[Any]) -> int:
    """A bound on the backtracking, counted no further than the limit."""
    total = 1
    for (kind, value), following in zip_longest(items, items[1:]):
        match str(kind):
            case "BRANCH":
                total *= sum(map(_n_ways, value[1]))
            case "SUBPATTERN" | "ASSERT" | "ASSERT_NOT":
                total *= _n_ways(value[-1])
            case "ATOMIC_GROUP":
                total *= _n_ways(value)
            case "GROUPREF_EXISTS":
                total *= _n_ways(value[1]) + _n_ways(value[2] or ())
            case "MIN_REPEAT" | "MAX_REPEAT" | "POSSESSIVE_REPEAT":
                least, most, inner = value
                n_turns = min(most, MAX_NAME)
                if not (list(inner) in _WORDS and following == _DOT):  # else it can end in one place only
                    total *= (max(least, n_turns) + 1) * _n_ways(inner) ** n_turns
        total = min(total, MAX_WAYS + 1)
    return total
