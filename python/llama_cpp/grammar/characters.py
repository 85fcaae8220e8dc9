"""Sets of characters, as sorted ranges of code points with both ends included."""

from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)


def gaps(ranges: Iterable[tuple[int, int]], last: int = LAST) -> Ranges:
    """The numbers from 0 to `last` that are in none of the ranges."""
    found, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            found.append((start, low - 1))
        start = max(start, high + 1)
    return (*found, (start, last)) if start <= last else tuple(found)


def without(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Every other character. Surrogates are in no set, as UTF-8 cannot spell them."""
    return gaps([*ranges, _SURROGATES])


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    return without(gaps(ranges))


ANY = without([])


def _escaped(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def as_regex(ranges: Ranges) -> str:
    """The set in llguidance's regex syntax."""
    if not ranges:
        return r"[^\x{0}-\x{10ffff}]"
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _escaped(ranges[0][0])
    parts = (_escaped(low) if low == high else f"{_escaped(low)}-{_escaped(high)}" for low, high in ranges)
    return f"[{''.join(parts)}]"
