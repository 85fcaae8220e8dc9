"""Finds markers in a reply as its tokens come, however they cut it.

A syntax reads a reply as a generator, which yields when it needs more text. Where the vocabulary has a marker
as a control token, only that token is the marker, and it stands in the text as a lone surrogate.
"""

import codecs
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeAlias, TypeVar

from ..tokenizer.added import AddedTokens
from ..withholding import possible_start

_Result = TypeVar("_Result")
Scan: TypeAlias = Generator[None, None, _Result]
Sink: TypeAlias = Callable[[str], object]

_FIRST_STAND_IN = 0xD800


class Spelling:
    """How a syntax's markers look in a reply of one vocabulary."""

    def __init__(self, markers: Iterable[str], controls: AddedTokens) -> None:
        self.stand_ins: dict[int, str] = {}  # by token
        self.restoring: dict[int, str] = {}  # for `str.translate`
        self._spelled: dict[str, str] = {}
        for marker in markers:
            for _, text in controls.find(marker):
                stand_in = self.stand_ins.setdefault(
                    controls.ids[text], chr(_FIRST_STAND_IN + len(self.stand_ins))
                )
                self.restoring[ord(stand_in)] = text
            parts = controls.split(marker)
            self._spelled[marker] = "".join(p if isinstance(p, str) else self.stand_ins[p] for p in parts)
        self.dropping = dict.fromkeys(self.restoring, "")

    def of(self, markers: Iterable[str]) -> dict[str, str]:
        """The markers by how they look."""
        return {self._spelled.get(marker, marker): marker for marker in markers}


class Scanner:
    """It holds no more text than one token's and the start of one marker."""

    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        self._is_over = False

    def add(self, token: int, data: bytes, *, is_last: bool) -> None:
        stand_in = self._spelling.stand_ins.get(token, "")
        self._text += self._decoder.decode(data, final=bool(stand_in) and not is_last) + stand_in
        self._is_over = is_last

    def until(self, markers: Sequence[str], sink: Sink, *, verbatim: bool = False) -> Scan[str | None]:
        """Pass on the text before the first of `markers`, and take that. At the reply's end, give `None`.

        Other control tokens are left out as always, unless `verbatim` asks for their text.
        """
        looks = self._spelling.of(markers)
        table = self._spelling.restoring if verbatim else self._spelling.dropping
        while True:
            text = self._text
            found = [(start, look) for look in looks if (start := text.find(look)) >= 0]
            end, look = min(found, default=(len(text) if self._is_over else possible_start(text, looks), ""))
            self._text = text[end + len(look) :]
            sink(text[:end].translate(table))
            if found or self._is_over:
                return looks.get(look)
            yield

    def next_is(self, markers: Sequence[str], spaces: Sink) -> Scan[str | None]:
        """Pass on white space, and take the marker after it if that is one of `markers`."""
        looks = self._spelling.of(markers)
        while looks:
            text = self._text.lstrip()
            spaces(self._text[: len(self._text) - len(text)])
            self._text = text
            for look, marker in looks.items():
                if text.startswith(look):
                    self._text = text[len(look) :]
                    return marker
            if self._is_over or not any(look.startswith(text) for look in looks):
                break
            yield
        return None
