"""Finds the tokens that are matched by their whole text, ahead of any merging."""

import re
from collections.abc import Iterator, Mapping

from ..errors import ModelFileError

MAX_LENGTH = 1024  # a search tries each length at each place in the text


class AddedTokens:
    """Looks up by first character and length: a regex of thousands of tokens takes long to compile."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        lengths: dict[str, set[int]] = {}
        for text, token in ids.items():
            if len(text) > MAX_LENGTH:
                raise ModelFileError(f"The added token {token} has over {MAX_LENGTH:,} characters.")
            lengths.setdefault(text[0], set()).add(len(text))
        self._lengths = {first: sorted(found, reverse=True) for first, found in lengths.items()}
        self._first = re.compile(f"[{re.escape(''.join(lengths))}]" if lengths else "(?!)")

    def at(self, text: str, start: int) -> str | None:
        """The longest token that begins at `start`."""
        for length in self._lengths.get(text[start], ()):
            if (found := text[start : start + length]) in self.ids:
                return found
        return None

    def may_be_in(self, text: str) -> bool:
        return self._first.search(text) is not None

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Each token's start and text, from the left."""
        end = 0
        for match in self._first.finditer(text):
            if match.start() >= end and (found := self.at(text, match.start())):
                yield match.start(), found
                end = match.start() + len(found)

    def split(self, text: str) -> Iterator[str | int]:
        """The ids of the tokens, and the texts around them, which may be empty."""
        end = 0
        for start, found in self.find(text):
            yield text[end:start]
            yield self.ids[found]
            end = start + len(found)
        yield text[end:]
