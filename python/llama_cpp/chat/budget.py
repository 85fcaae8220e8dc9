"""Bounds the time and the memory of one rendering. A template comes with a model's file, and is a program.

Every value that it makes is measured. An operation whose result could be far larger than its operands is
measured before it runs.
"""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jinja2.exceptions import SecurityError

MAX_SECONDS = 20  # of this thread's CPU time; some published templates are quadratic in the messages
MAX_VALUE = 4 << 20  # characters or items of one value, beyond GROWTH times those of the input
GROWTH = 16
MAX_MADE = 1 << 29  # characters over all values, beyond GROWTH squared times those of the input
MAX_INTEGER_BITS = 1 << 14

# Their results grow with a number among their arguments, or with a text that they put in many places.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round"}
_SPREADING = {"indent", "tojson", "expandtabs", "wordwrap", "translate", "urlize", "fromkeys"}
_FORMATTING = {"%", "format", "format_map", "strftime_now"}


def _require_bits(n_bits: int) -> None:
    if n_bits > MAX_INTEGER_BITS:
        raise SecurityError(f"it makes a number of over {MAX_INTEGER_BITS:,} bits")


class Budget:
    def __init__(self, given: object) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._safe_until = time.monotonic() + MAX_SECONDS  # this clock is far quicker to read
        self._sizes: dict[
            int, tuple[object, int]
        ] = {}  # of containers, which are kept so that ids stay theirs
        self._most = MAX_VALUE + GROWTH * self.size(given)
        self._n_left = MAX_MADE + GROWTH * (self._most - MAX_VALUE)
        self._n_written = 0

    def size(self, value: object) -> int:
        """About the length of its text. A part that occurs twice counts twice, but is looked at once."""
        if isinstance(value, str | bytes | range):
            return len(value)
        if isinstance(value, int):
            return value.bit_length()
        if not isinstance(value, list | tuple | Mapping | MappingView):
            return 1
        if id(value) not in self._sizes:
            parts: Any = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._sizes[id(value)] = value, sum(1 + self.size(part) for part in parts)
        return self._sizes[id(value)][1]

    def _require(self, size: int) -> None:
        if size > self._most:
            raise SecurityError(f"it makes a value of over {self._most:,} characters")
        if time.monotonic() > self._safe_until and time.thread_time() > self._deadline:
            raise SecurityError(f"it takes over {MAX_SECONDS} seconds")

    def made(self, value: Any) -> Any:
        if isinstance(value, Iterator):
            return self.each_of(value)
        if isinstance(value, int):
            _require_bits(value.bit_length())
        is_new = id(value) not in self._sizes
        self._require(self.size(value))
        if is_new and isinstance(value, str | bytes | list | tuple | dict):
            self._n_left -= len(value) * (1 if isinstance(value, str | bytes) else 64)
        if self._n_left < 0:
            raise SecurityError("its values take too much memory in all")
        return value

    def each_of(self, items: Iterable[Any]) -> Iterator[Any]:
        total = 0
        for item in items:
            self._require(total := total + self.size(item))
            yield item

    def written(self, value: Any) -> Any:
        """A macro's text is written again by its caller, so the bound is a few times that of a value."""
        self._n_written += self.size(value)
        self._require(self._n_written // 4)
        return value

    def before(self, name: str, operands: list[Any]) -> None:
        """`name` is an operator, a filter or a method. The first operand is what it works on."""
        if len(operands) > 1 or name in _FORMATTING:
            self._require(self._foreseen(name, operands[0], operands[1:]))

    def _foreseen(self, name: str, subject: Any, others: list[Any]) -> int:
        numbers = [abs(each) for each in [subject, *others] if isinstance(each, int)]
        if name == "*":
            return (
                0
                if len(numbers) != 1
                else numbers[0] * self.size(others[0] if isinstance(subject, int) else subject)
            )
        if name == "**":
            if len(numbers) == 2:
                _require_bits(numbers[1] * (numbers[0].bit_length() - 1))
            return 0
        largest = max(map(self.size, others), default=0)
        if name in _PADDING:
            return max(numbers, default=0) * (1 + largest)
        if name in _SPREADING:
            return self.size(subject) * max(
                each if isinstance(each, int) else self.size(each) for each in others
            )
        if name == "join":  # as a method or as a filter, one of them goes between the items of the other
            return max(len(items) * self.size(gap) for items, gap in _pairs(subject, others[0]))
        if name == "replace":
            text, old = (each if isinstance(each, str) else str(each) for each in (subject, others[0]))
            return text.count(old) * largest
        if name in _FORMATTING and isinstance(subject, str | bytes):
            # A width is in the pattern, or is an argument that the pattern refers to.
            pattern = str(subject)
            sources = f"{pattern} {others}" if re.search(r"\*|:[^}]*\{", pattern) else pattern
            width = max((int(digits[:20]) for digits in re.findall(r"\d+", sources)), default=0)
            return (pattern.count("%") + pattern.count("{")) * max(width, largest)
        return 0


def _pairs(a: Any, b: Any) -> list[tuple[Any, Any]]:
    """Which of two may be the items. Of two texts either may be, and else it is the one that is none."""
    orders = [(items, gap) for items, gap in ((a, b), (b, a)) if hasattr(items, "__len__")]
    return [each for each in orders if not isinstance(each[0], str)] or orders or [((), "")]


current: ContextVar[Budget] = ContextVar("budget")


@contextmanager
def limited(given: object) -> Iterator[None]:
    token = current.set(Budget(given))
    try:
        yield
    finally:
        current.reset(token)
