"""The public `Grammar`. Its readers are imported on first use, to keep start-up short."""

import re
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias

from .. import arguments, forking
from ..errors import GrammarError
from ..tokenizer import Vocabulary
from . import elements, library, tokens
from .elements import GrammarElement
from .matcher import Mask, Matcher

if TYPE_CHECKING:
    from .lark import Lark

_FILE_NAME = re.compile(r"(?=.*(?:[/\\]|\.[A-Za-z]))[\w~./\\: -]{1,1000}")  # with a folder or an extension


class _TypeAdapter(Protocol):
    def json_schema(self) -> dict[str, Any]: ...


JsonSchema: TypeAlias = Mapping[str, Any] | str | bool | type | _TypeAdapter


class Grammar:
    """The texts that a model may write. One grammar serves any number of calls, threads and models.

    `rules` has a list of elements for each rule, and a text starts at `rules[start_rule_index]`.
    """

    def __init__(self, rules: Iterable[Iterable[GrammarElement]], start_rule_index: int) -> None:
        from . import lark

        bodies = elements.read(rules)
        start = arguments.integer("start_rule_index", start_rule_index, 0, len(bodies) - 1)
        self.__setstate__(_validated(lark.from_rules(bodies, str(start)), "grammar"))

    @classmethod
    def from_gbnf(cls, text: str) -> Self:
        """The texts of the rule `root`, in llama.cpp's GBNF."""
        from . import gbnf, lark

        _refuse_file_name(text, "grammar")
        return cls._of(lark.from_rules(gbnf.parse(arguments.text("text", text)), gbnf.ROOT), "grammar")

    @classmethod
    def from_regex(cls, pattern: str) -> Self:
        """Texts that `re.fullmatch(pattern, text)` matches."""
        from . import lark, regex

        return cls._of(lark.Lark(f"start: /{regex.whole(arguments.text('pattern', pattern))}/"), "regex")

    @classmethod
    def from_json_schema(cls, schema: JsonSchema) -> Self:
        """JSON that is valid under `schema`: a dict, its JSON text, a pydantic class or a `TypeAdapter`."""
        import json

        from .lark import Lark
        from .schema import checked

        _refuse_file_name(schema, "schema")
        return cls._of(Lark(f"start: %json {json.dumps(checked(schema))}"), "schema")

    @classmethod
    def _from_lark(cls, text: str) -> Self:
        from .lark import Lark

        return cls._of(Lark(text), "grammar")

    @classmethod
    def _of(cls, lark: "Lark", what: str) -> Self:
        grammar = cls.__new__(cls)
        grammar.__setstate__(_validated(lark, what))
        return grammar

    def __getstate__(self) -> "Lark":
        """A copy is at the start of its text, wherever `grammar_accept_token` has taken this one."""
        return self._lark

    def __setstate__(self, lark: "Lark") -> None:
        self._lark = lark
        self._accepted: list[int] = []
        self._after_fork()
        forking.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._own: tuple[tokens.Tokens, Matcher] | None = None

    def _matcher(self, vocabulary: Vocabulary, *, trim_space: bool = False) -> Matcher:
        return Matcher(self._lark.for_vocabulary(vocabulary), tokens.of(vocabulary), trim_space)

    def _allowed(self, vocabulary: Vocabulary) -> Mask:
        with self._lock:
            return self._own_matcher(vocabulary).allowed(self._accepted)

    def _accept(self, vocabulary: Vocabulary, token: int) -> None:
        """A token that does not fit raises, and changes nothing."""
        with self._lock:
            matcher = self._own_matcher(vocabulary)
            n_accepted = len(self._accepted)
            try:
                self._accepted.append(token)
                matcher.follow(self._accepted)
            except BaseException:
                del self._accepted[n_accepted:]
                raise

    def _own_matcher(self, vocabulary: Vocabulary) -> Matcher:
        if self._own is None or self._own[0] is not tokens.of(vocabulary):
            self._own = tokens.of(vocabulary), self._matcher(vocabulary)
        return self._own[1]


def _refuse_file_name(text: object, what: str) -> None:
    """No grammar or schema is made of a path's characters alone."""
    if isinstance(text, str) and _FILE_NAME.fullmatch(text):
        raise GrammarError(
            f"The {what} {text!r} looks like a file's name, but its text is wanted. "
            f"Read the {what} file first."
        )


def _validated(lark: "Lark", what: str) -> "Lark":
    library.validate(lark.without_vocabulary(), what)
    return lark
