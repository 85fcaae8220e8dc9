"""Writes the grammar of a reply in llguidance's Lark. Each method gives what can stand in a rule's body."""

import json
from collections.abc import Iterable
from typing import Any

from ..grammar import Grammar
from ..tokenizer import Vocabulary

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    """Text, even if it spells a control token."""
    # JSON leaves DEL as it is, which Lark's strings do not take.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


class Rules:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._controls = vocabulary.control_tokens
        self._lines: list[str] = []
        self._n_names = 0

    def grammar(self, start: str) -> Grammar:
        return Grammar._from_lark("\n".join([f"start: {start}", *self._lines]))

    def new_name(self) -> str:
        self._n_names += 1
        return f"r{self._n_names}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body.strip() or json.dumps('')}")
        return name

    def add(self, body: str) -> str:
        return self.define(self.new_name(), body)

    def choice(self, bodies: Iterable[str]) -> str:
        return self.add(" | ".join(body.strip() or '""' for body in bodies))

    def marker(self, text: str) -> str:
        """A syntax's own text, with its control tokens."""
        parts = self._controls.split(text)
        return " ".join(literal(part) if isinstance(part, str) else f"<[{part}]>" for part in parts).strip()

    def is_text(self, marker: str) -> bool:
        return not any(self._controls.find(marker))

    def lexeme(self, conditions: Iterable[str], without: Iterable[str] = ()) -> str:
        """Text that meets every condition, and holds none of the markers `without`."""
        bans = [f"~({ANY_TEXT} {literal(marker)} {ANY_TEXT})" for marker in without if self.is_text(marker)]
        return self.define(self.new_name().upper(), " & ".join([ANY_TEXT, *conditions, *bans]))

    def text_before(self, closer: str, conditions: Iterable[str] = ()) -> str:
        """Text that meets the conditions, and then `closer`."""
        text = self.lexeme(conditions, [closer.strip()])
        if not self.is_text(closer):
            return f"{text} {self.marker(closer)}"
        # One lexeme for both, or the text would run on into the closer's first letters.
        name = self.new_name()
        self.define(f"{name}[lazy]", f"{text} {literal(closer)}")
        return name

    def json(self, schema: dict[str, Any]) -> str:
        return self.add(f"%json {json.dumps(schema)}")
