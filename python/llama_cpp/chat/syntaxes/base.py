"""What most syntaxes share: a thought between two markers, then an answer with calls between two more."""

import json
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn

from ..fitting import Message, one_call_a_turn
from ..messages import plain
from ..rules import Rules
from ..scanner import Scan, Scanner
from ..tools import Schema
from ..transcript import Call, Transcript

_THINK = ("<think>", "</think>")
_DEPTH_IN_MESSAGE = 4  # of a call's arguments


class Situation(NamedTuple):
    """What the prompt leaves a reply to do."""

    schemas: Mapping[str, Schema]
    may_call: bool
    thought: Literal["open", "closed", "optional"]


class Quote(NamedTuple):
    """A part of a call in which its closer is only text."""

    opener: str
    closers: tuple[str, ...]
    escapes: tuple[str, ...] = ()


# JSON has no line end in a string, so a stray quote does not swallow the calls after it.
JSON_STRING = Quote('"', ('"', "\n"), ('\\"', "\\\\"))


class Syntax:
    """This one has no calls. A subclass gives its markers, `parse` and `call_rule`."""

    signs: ClassVar[tuple[str, ...]] = ()  # all are in the text of its templates
    false_signs: ClassVar[tuple[str, ...]] = ()  # any shows another syntax that looks like it

    thought: tuple[str, str] | None = None
    thought_gap = '("\\n" | "\\n\\n")?'  # what a grammar allows after it
    openers: tuple[str, ...] = ()  # of a call
    first_openers: tuple[str, ...] = ()  # count only before any answer
    closers: tuple[str, ...] = ()  # with none, calls last to the end of the reply
    quote = JSON_STRING
    separator: str | None = None  # between calls; `None` if a turn holds only one
    ignored: tuple[str, ...] = ()  # around calls
    greetings: tuple[str, ...] = ()  # ignored at the start
    enders: tuple[str, ...] = ()  # end the reply, even where the vocabulary has no such token

    def __init__(self, text: str, words: Collection[str]) -> None:
        self.words = words
        if self.thought is None and any(marker in text for marker in _THINK):
            self.thought = _THINK

    @property
    def has_calls(self) -> bool:
        return bool(self.signs)

    def markers(self) -> list[str]:
        """All that may hold a control token."""
        quotes = [self.quote.opener, *self.quote.closers]
        others = [*self.ignored, *self.greetings, *self.enders]
        return [*(self.thought or ()), *self.openers, *self.first_openers, *self.closers, *quotes, *others]

    def thought_after(self, prompt: str) -> Literal["open", "closed", "optional"]:
        ending = prompt.rstrip()
        if self.thought is None or ending.endswith(self.thought[1]):
            return "closed"
        return "open" if ending.endswith(self.thought[0]) else "optional"

    def fit(self, messages: list[Message]) -> list[Message]:
        """Change messages that the syntax's templates would refuse or garble."""
        return one_call_a_turn(messages) if self.has_calls and self.separator is None else messages

    # Reading

    def read(self, scanner: Scanner, out: Transcript, situation: Situation) -> Scan[None]:
        if (yield from scanner.next_is(self.greetings, out.answer.add)):
            out.answer.interrupt()
        if self.thought:
            opener, closer = self.thought
            if situation.thought == "open":
                yield from scanner.next_is([opener], out.thoughts.add)  # some models repeat it
                marker: str | None = opener
            else:
                marker = yield from scanner.next_is(self.thought, out.answer.add)
            if marker:
                out.answer.interrupt()
            if marker == opener:
                yield from think(scanner, out, [closer])

        out.expects_marker = situation.may_call
        markers = [*self.enders, *([*self.openers, *self.ignored] if situation.may_call else ())]
        marker = yield from scanner.next_is(self.first_openers if situation.may_call else (), out.answer.add)
        while marker := marker or (yield from scanner.until(markers, out.answer.add)):
            if marker in self.enders:
                return
            if marker in self.ignored:
                out.answer.interrupt()
            else:
                yield from self._read_call(marker, scanner, out, situation)
            marker = None

    def _read_call(self, opener: str, scanner: Scanner, out: Transcript, situation: Situation) -> Scan[None]:
        quote = self.quote
        parts: list[list[str]] = [[]]
        outside, inside = [quote.opener, *self.closers], [*quote.closers, *quote.escapes]
        while (
            marker := (yield from scanner.until(outside, parts[-1].append, verbatim=True))
        ) == quote.opener:
            quoted = [quote.opener]
            while marker := (yield from scanner.until(inside, quoted.append, verbatim=True)):
                quoted.append(marker)
                if marker in quote.closers:
                    break
            parts += [quoted, []]
        body = ["".join(part) for part in parts]
        try:
            calls, rest = self.parse(opener, body, situation.schemas)
            accept(calls, out)
            if any(closer.startswith(rest.strip()) for closer in self.closers):  # the reply was cut in it
                rest = ""
        except (ValueError, RecursionError):
            rest = "".join([opener, *body, marker or ""])
        out.answer.add(rest)

    def parse(self, opener: str, body: list[str], schemas: Mapping[str, Schema]) -> tuple[list[Call], str]:
        """The calls, and any text after them. Every second part of `body` is quoted.

        What is no call raises `ValueError`, and then goes to the answer as it was written.
        """
        raise NotImplementedError

    # Grammars

    def thought_rule(self, rules: Rules, situation: Situation) -> str:
        if self.thought is None or situation.thought == "closed":
            return ""
        rest = f"{rules.text_before(self.thought[1])} {self.thought_gap}"
        return rest if situation.thought == "open" else f"({rules.marker(self.thought[0])} {rest})?"

    def lead_rule(self, rules: Rules, situation: Situation) -> str:
        """What comes before an answer."""
        return self.thought_rule(rules, situation)

    def no_call_rule(self, rules: Rules) -> str:
        """An answer that begins no call."""
        unlike = [f"~(/\\s*/ {rules.marker(opener)} /(?s:.*)/)" for opener in self.first_openers]
        return rules.lexeme(unlike, [*self.openers, *self.ignored, *self.enders])

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        raise NotImplementedError

    def calls_rule(self, rules: Rules, call: str, *, is_one: bool) -> str:
        return (
            call if is_one or self.separator is None else f"{call} ({rules.marker(self.separator)} {call})*"
        )


def think(scanner: Scanner, out: Transcript, closers: list[str]) -> Scan[str | None]:
    out.is_thinking = True
    out.thoughts.interrupt()
    closer = yield from scanner.until(closers, out.thoughts.add)
    out.is_thinking = False
    return closer


def accept(calls: list[Call], out: Transcript) -> None:
    """Take all the calls, or raise `ValueError` if one could not go back in as a message."""
    for name, arguments, _ in calls:
        if not isinstance(name, str) or not name or not isinstance(arguments, dict):
            raise ValueError("not a name with arguments")
        plain(name, "name")
        plain(arguments, "arguments", _DEPTH_IN_MESSAGE)
    out.calls += calls
    out.answer.interrupt()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


# Models put line ends in strings as they are.
DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def json_calls(text: str) -> tuple[list[Call], str]:
    """The calls in `{"name": ..., "arguments": ...}`, or in a list or a row of those, and the text after."""
    found: list[Call] = []
    end = 0
    while (start := _next_value(text, end)) is not None:
        try:
            value, after = DECODER.raw_decode(text, start)
            found += [_json_call(each) for each in (value if isinstance(value, list) else [value])]
        except ValueError:
            if not end:
                raise
            break
        end = after
    if not found:
        raise ValueError("no call")
    return found, text[end:]


def _next_value(text: str, start: int) -> int | None:
    while start < len(text) and (text[start].isspace() or text[start] in ",;"):
        start += 1
    return start if text[start : start + 1] in ("{", "[") else None


def _json_call(value: Any) -> Call:
    # Any other key would be lost.
    if not isinstance(value, dict) or value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters"))
    if isinstance(arguments, str):
        arguments = DECODER.decode(arguments)
    return Call(value.get("name", ""), {} if arguments is None else arguments, value.get("id"))
