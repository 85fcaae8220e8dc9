"""Tells the control tokens that a chat template writes from text that only spells one.

Before the template is compiled, the first character of each control token in its own text is swapped for a
mark: a lone surrogate, which no message may hold. A mark lasts through whatever the template does to its
strings, and only a token that begins at one is a control token. So it does not matter how a template cuts,
trims or joins messages; escaping the messages instead would miss a token that those steps put together.
"""

import re
from collections.abc import Iterable, Iterator

from ..errors import ChatTemplateError
from ..tokenizer.added import AddedTokens

_MARKS = range(0xD800, 0xE000)
_MARK = re.compile("[\ud800-\udfff]")
# Where `str.format` or `%` fills something into a literal.
_PLACEHOLDER = re.compile(r"(\{\w*\}|%s)")
_ROLES = {"system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"}


class Marks:
    def __init__(self, controls: AddedTokens, literals: Iterable[str]) -> None:
        self._controls = controls
        self._fragments = {part for literal in literals for part in _PLACEHOLDER.split(literal)[::2]}
        self._fillers = self._fragments | {
            spelling for role in _ROLES for spelling in (role, role.upper(), role.capitalize())
        }
        self._longest = max(map(len, controls.ids), default=0)
        self._firsts = {token[0] for token in controls.ids}
        # A mark stands for the tokens that may begin at it. They all have the same first character.
        self._marks: dict[frozenset[str], str] = {}
        self._tokens: dict[str, frozenset[str]] = {}
        self._originals: dict[int, str] = {}

    def add(self, literal: str) -> str:
        """Mark the control tokens in a piece of the template's own text."""
        parts = _PLACEHOLDER.split(literal)
        parts[::2] = map(self._add_to_fragment, parts[::2])
        return "".join(parts)

    def remove(self, text: str) -> str:
        return _MARK.sub(lambda mark: self._originals.get(ord(mark[0]), "\ufffd"), text)

    def split(self, marked: str) -> Iterator[str | int]:
        """The ids of the marked control tokens, and the plain texts around them."""
        text, end = self.remove(marked), 0
        for mark in _MARK.finditer(marked):
            start = mark.start()
            found = [token for token in self._tokens.get(mark[0], ()) if text.startswith(token, start)]
            if found and start >= end:
                token = max(found, key=len)
                yield text[end:start]
                yield self._controls.ids[token]
                end = start + len(token)
        yield text[end:]

    def _add_to_fragment(self, fragment: str) -> str:
        letters, end = list(fragment), 0
        for start, token in self._controls.find(fragment):
            letters[start] = self._mark(frozenset([token]))
            end = start + len(token)
        for start in range(max(end, len(fragment) - self._longest), len(fragment)):
            if fragment[start] in self._firsts and (tokens := self._assembled_from(fragment[start:])):
                letters[start] = self._mark(tokens)
        return "".join(letters)

    def _assembled_from(self, opening: str) -> frozenset[str]:
        """The tokens that the template can end with its own words or a role, as in `'<|' + role + '|>'`."""
        begun = (token for token in self._controls.ids if token.startswith(opening))
        return frozenset(token for token in begun if self._can_write(token[len(opening) :]))

    def _can_write(self, rest: str) -> bool:
        closings = (rest[cut:] for cut in range(len(rest)) if cut == 0 or rest[:cut] in self._fillers)
        return any(fragment.startswith(closing) for closing in closings for fragment in self._fragments)

    def _mark(self, tokens: frozenset[str]) -> str:
        if tokens not in self._marks:
            if len(self._marks) == len(_MARKS):
                raise ChatTemplateError(f"It writes more than {len(_MARKS):,} different control tokens.")
            mark = self._marks[tokens] = chr(_MARKS[len(self._marks)])
            self._tokens[mark] = tokens
            self._originals[ord(mark)] = min(tokens)[0]
        return self._marks[tokens]
