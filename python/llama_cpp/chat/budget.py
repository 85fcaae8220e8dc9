"""Bounds the time and the memory of one rendering. A template comes with a model's file, and is a program.

Every value that it makes is measured. An operation whose result could be far larger than its operands is
measured before it runs.
"""

import re
import string
import time
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import contextmanager, suppress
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
_INDENTING = {"indent", "tojson", "expandtabs"}
_SPREADING = {"wordwrap", "translate", "urlize", "fromkeys"}
_STRIPPING = {"strip", "lstrip", "rstrip", "trim"}
_FORMATTING = {"%", "format", "format_map", "strftime_now"}


def _require_bits(n_bits: int) -> None:
    if n_bits > MAX_INTEGER_BITS:
        raise SecurityError(f"it makes a number of over {MAX_INTEGER_BITS:,} bits")


class Budget:
    def __init__(self, given: object) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._safe_until = time.monotonic() + MAX_SECONDS  # this clock is far quicker to read
        # The containers are kept, so that their ids stay theirs.
        self._sizes: dict[int, tuple[object, int]] = {}
        self._largest = self.size(given)
        self._most = MAX_VALUE + GROWTH * self._largest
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
        self._largest = max(self._largest, self.size(value))
        self._require(self._largest)
        if is_new and isinstance(value, str | bytes | list | tuple | dict | MappingView):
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
        largest = max(map(self.size, others), default=0)
        if name == "*" and len(numbers) == 1:
            return numbers[0] * self.size(others[0] if isinstance(subject, int) else subject)
        if name == "**" and len(numbers) == 2:
            _require_bits(numbers[1] * (numbers[0].bit_length() - 1))
        if name in _PADDING:
            return max(numbers, default=0) * (1 + largest)
        if name in _INDENTING:
            return self.size(subject) * max(largest, *numbers, 0)
        if name in _SPREADING:
            return self.size(subject) * max(1 if isinstance(x, int) else self.size(x) for x in others)
        if name in _STRIPPING:  # no size, but the work of one call that cannot be stopped
            return self.size(subject) * largest // 1024
        if name == "join":  # as a method or as a filter, one of them goes between the items of the other
            return max(len(items) * self.size(gap) for items, gap in _pairs(subject, others[0]))
        if name == "replace":
            return _text(subject).count(_text(others[0])) * largest
        if name in _FORMATTING and isinstance(subject, str | bytes):
            return self._formatted(_text(subject), others, largest)
        return 0

    def _formatted(self, pattern: str, arguments: list[Any], largest: int) -> int:
        """`format` is both a filter, with `%` fields, and a method, with braces. So both kinds count."""
        specs = re.findall(r"[%)][-+ #_^\d.*]+", pattern)
        with suppress(ValueError):  # the braces are then plain text, or formatting fails there too
            for _, field, spec, _ in string.Formatter().parse(pattern):
                specs.append(spec or "")
                if "." in (field or "") or "[" in (field or ""):  # it may reach into a namespace
                    largest = max(largest, self._largest)
        widths = " ".join(specs)
        if re.search(r"\{[^}]*[.\[]", widths):
            raise SecurityError("it makes a field whose width is an item or an attribute")
        if "*" in widths or "{" in widths:
            widths += f" {arguments}"
        width = max((int(digits.lstrip("0")[:20] or 0) for digits in re.findall(r"\d+", widths)), default=0)
        return (pattern.count("%") + pattern.count("{")) * max(width, largest)


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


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
