"""Reads GBNF, llama.cpp's notation for grammars."""

import re
import string
from typing import NoReturn

from ..errors import GrammarError
from . import characters, limits, nodes
from .nodes import Character, Node, Rules, RuleUse, TokenReference, TokenUse

_BLANKS = re.compile(r"(?:[ \t]+|#.*)*+")
_BLANK_LINES = re.compile(r"(?:[ \t\n]+|#.*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_DEFINES = re.compile(r"[ \t]*::=")
_COUNTS = re.compile(r"\{\s*+([0-9]*+)\s*+(,?)\s*+([0-9]*+)\s*+\}")
_TOKEN = re.compile(r"(!?)(<\[([0-9]{1,10})\]>|<(?!\[)[^>\n]+>)")
_HEX_ESCAPE = re.compile(r"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in string.punctuation}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
ROOT = "root"


def parse(text: str) -> Rules:
    limits.check("The grammar's length", len(text), limits.MAX_LENGTH)
    return _Parser(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))).rules()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._rule = ""
        self._first_uses: dict[str, tuple[int, str]] = {}

    def rules(self) -> Rules:
        rules: Rules = {}
        while self._take(_BLANK_LINES) and self._next:
            self._rule = ""
            self._rule = (self._take(_NAME) or self._expected("a rule's name"))[0]
            if not self._take(_DEFINES):
                self._expected("'::='")
            rules[self._rule] = self._alternatives(0)
            limits.check("The grammar's number of rules", len(rules), limits.MAX_RULES)
            if self._next not in ("", "\n"):
                self._expected("an item or the end of the line")
        for name, place in self._first_uses.items():
            if name not in rules:
                self._at, self._rule = place
                self._fail(f"the rule '{name}' is not defined")
        if ROOT not in rules:
            raise GrammarError(f"The grammar has no rule '{ROOT}', which is where a text starts.")
        return rules

    def _alternatives(self, nesting: int) -> Node:
        options = []
        while True:
            self._take(_BLANK_LINES)
            options.append(self._series(nesting))
            end = self._at
            self._take(_BLANK_LINES)
            if not self._skip("|"):
                self._at = end
                return nodes.choice(options)

    def _series(self, nesting: int) -> Node:
        # Only within parentheses does a series go on over the end of a line.
        blanks = _BLANK_LINES if nesting else _BLANKS
        items = []
        while item := self._item(nesting):
            while self._take(blanks) and (counts := self._counts()):
                item = nodes.repeat(item, *counts)
                # A group takes up to three levels: a choice, a series and a repetition.
                if item.depth > 3 * limits.MAX_NESTING + 3:
                    self._fail(f"repetitions nest deeper than the limit of {limits.MAX_NESTING}")
            items.append(item)
        return nodes.series(items)

    def _item(self, nesting: int) -> Node | None:
        start = self._at
        if self._skip('"'):
            letters = []
            while not self._skip('"'):
                letters.append(self._checked(nodes.letter(self._code(start)), start))
            return nodes.series(letters)
        if self._skip("["):
            return self._class(start)
        if self._skip("."):
            return Character(characters.ANY)
        if self._skip("("):
            if nesting == limits.MAX_NESTING:
                self._fail(f"groups nest deeper than the limit of {limits.MAX_NESTING}")
            group = self._alternatives(nesting + 1)
            if not self._skip(")"):
                self._expected(f"')' to close the group of line {self._line(start)}")
            return group
        if self._next in ("<", "!"):
            token = self._take(_TOKEN) or self._expected("a token such as <[42]> or <think>")
            return TokenUse(TokenReference(int(token[3]) if token[3] else token[2], bool(token[1])))
        if name := self._take(_NAME):
            if not _DEFINES.match(self._text, self._at):
                self._first_uses.setdefault(name[0], (start, self._rule))
                return RuleUse(name[0])
            # The next rule begins, after an empty last alternative.
            line_end = self._text.rfind("\n", 0, start)
            self._at = start if self._text[line_end + 1 : start].strip() else line_end
        return None

    def _class(self, start: int) -> Node:
        negated = self._skip("^")
        ranges = []
        while not self._skip("]"):
            low = high = self._code(start)
            if not self._text.startswith("-]", self._at) and self._skip("-"):
                high = self._code(start)
            if high < low:
                self._fail(f"the range from {chr(low)!r} to {chr(high)!r} runs backwards")
            ranges.append((low, high))
        return self._checked(Character((characters.without if negated else characters.union)(ranges)), start)

    def _checked(self, node: Character, start: int) -> Character:
        if not node.ranges:
            self._fail(f"{self._text[start : self._at][:60]} matches no character")
        return node

    def _code(self, start: int) -> int:
        """The next character of the string or class that opens at `start`."""
        if not self._next:
            self._at = start
            self._fail(f"the {self._next} is never closed")
        if not self._skip("\\"):
            letter = self._next
        elif digits := self._take(_HEX_ESCAPE):
            if (code := int(digits[0][1:], 16)) > characters.LAST:
                self._fail(f"\\{digits[0]} is past the last character, U+10FFFF")
            return code
        else:
            letter = _ESCAPES.get(self._next) or self._expected(
                r"an escape (\n, \r, \t, \xHH, \uHHHH, \UHHHHHHHH or punctuation) after '\'"
            )
        self._at += 1
        return ord(letter)

    def _counts(self) -> tuple[int, int | None] | None:
        if operator := _OPERATORS.get(self._next):
            self._at += 1
            return operator
        if self._next != "{":
            return None
        found = _COUNTS.match(self._text, self._at)
        if not found or not (found[1] or found[3]) or (found[3] and not found[2]):
            self._expected("a count such as {2}, {2,} or {2,5}")
        if any(len(digits) > 10 or int(digits or 0) > limits.MAX_REPEAT for digits in found.group(1, 3)):
            self._fail(f"the count {found[0][:60]} is over the limit of {limits.MAX_REPEAT:,}")
        least = int(found[1] or 0)
        most = int(found[3]) if found[3] else None if found[2] else least
        if most is not None and most < least:
            self._fail(f"the count {found[0]} runs backwards")
        self._at = found.end()
        return least, most

    @property
    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _skip(self, mark: str) -> bool:
        found = self._text.startswith(mark, self._at)
        self._at += found
        return found

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _line(self, at: int) -> int:
        return self._text.count("\n", 0, at) + 1

    def _expected(self, needed: str) -> NoReturn:
        found = self._text[self._at : self._at + 20].partition("\n")[0]
        end = "the end of the line" if self._next else "the end of the text"
        self._fail(f"expected {needed}, but found {repr(found) if found else end}")

    def _fail(self, cause: str) -> NoReturn:
        rule = f", in the rule '{self._rule}'" if self._rule else ""
        raise GrammarError(f"Line {self._line(self._at)} of the grammar{rule}: {cause}.")
