"""Turning a generation's bytes into text that is safe to show: whole characters, and no stop string."""

import codecs
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Withheld(NamedTuple):
    """What cannot be shown until later tokens tell what it is."""

    text: str = ""  # may be the start of a stop string
    partial: bytes = b""  # the first bytes of a character


def next_piece(
    withheld: Withheld, data: bytes, stops: Sequence[str], *, is_last: bool
) -> tuple[str, Withheld, bool]:
    """The text that `data` releases, what is withheld now, and whether a stop string was met.

    A character that is still unfinished after the last token is left out.
    """
    data = withheld.partial + data
    decoded, n_used = codecs.utf_8_decode(data, "replace", False)
    text = withheld.text + decoded
    end = len(text)
    if stops:
        if found := [start for stop in stops if (start := text.find(stop)) >= 0]:
            return text[: min(found)], Withheld(), True
        if not is_last:
            end = possible_start(text, stops)
    return text[:end], Withheld(text[end:], data[n_used:]), False


def possible_start(text: str, strings: Collection[str]) -> int:
    """Where the longest ending of `text` that begins one of `strings` starts."""
    for start in range(len(text)):
        ending = text[start:]
        if any(string.startswith(ending) for string in strings):
            return start
    return len(text)
