"""gpt-oss: a reply is a row of messages, and each one's header names its channel and whom it is to."""

import re

from ..fitting import Message, calls_of
from ..rules import Rules, literal
from ..scanner import Scan, Scanner
from ..schemas import enforceable
from ..tools import Schema
from ..transcript import Call, Transcript
from .base import DECODER, Situation, Syntax, accept, think

_START, _CHANNEL, _CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE, _END = "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]*)")
_MARKER = re.compile(r"<\|\w*(?:\|>|\|?$)|<$")
_HEADER_WORDS = ("assistant", "analysis", "commentary", "final", "json", "to")


class Harmony(Syntax):
    signs = (_CHANNEL, _MESSAGE, "analysis")
    thought = (f"{_CHANNEL}analysis{_MESSAGE}", _END)
    enders = ("<|call|>", "<|return|>")

    def markers(self) -> list[str]:
        return [*super().markers(), _START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END]

    def fit(self, messages: list[Message]) -> list[Message]:
        for message in filter(calls_of, messages):
            if message["content"] and message.get("thinking"):  # the template has one place for the two
                message.update(thinking=f"{message['thinking']}\n\n{message['content']}", content="")
        return super().fit(messages)

    def read(self, scanner: Scanner, out: Transcript, situation: Situation) -> Scan[None]:
        closers = [_END, *self.enders]
        closer: str | None = _END
        while closer == _END:
            out.expects_marker = True
            header = ""
            if opener := (yield from scanner.next_is([_START, _CHANNEL, "to="], out.answer.add)):
                parts = [opener]
                closer = yield from scanner.until([_MESSAGE, *closers], parts.append, verbatim=True)
                header = "".join(parts)
                if closer != _MESSAGE:
                    out.answer.add("" if _is_empty(header) else header)
                    continue
                if out.answer.parts:
                    out.answer.interrupt()
            if recipient := _RECIPIENT.search(header):
                parts = []
                closer = yield from scanner.until(closers, parts.append, verbatim=True)
                if not (situation.may_call and _take_call(recipient[1], "".join(parts), out)):
                    out.answer.add("".join([header, _MESSAGE, *parts]))
            elif "analysis" in header:
                closer = yield from think(scanner, out, closers)
            else:
                out.expects_marker = False
                closer = yield from scanner.until(closers, out.answer.add)

    def thought_rule(self, rules: Rules, situation: Situation) -> str:
        opener = f'{rules.marker(_CHANNEL)} "analysis" {rules.marker(_MESSAGE)}'
        return f"({opener} {rules.text_before(_END)} {rules.marker(f'{_START}assistant')})?"

    def lead_rule(self, rules: Rules, situation: Situation) -> str:
        return (
            f'{self.thought_rule(rules, situation)} {rules.marker(_CHANNEL)} "final" {rules.marker(_MESSAGE)}'
        )

    def call_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        channel, recipient = f'{rules.marker(_CHANNEL)} "commentary"', literal(f" to=functions.{name}")
        # The template writes the first order, and the model the second.
        header = f'({recipient} {channel} | {channel} {recipient}) " " ({rules.marker(_CONSTRAIN)})? "json"'
        return f"{header} {rules.marker(_MESSAGE)} {rules.json(enforceable(schema))}"


def _is_empty(header: str) -> bool:
    """Whether a header that has no message holds nothing but its own words, of which the last may be cut."""
    words = _MARKER.sub(" ", header).split()
    return all(any(known.startswith(word) for known in _HEADER_WORDS) for word in words)


def _take_call(name: str, text: str, out: Transcript) -> bool:
    try:
        accept([Call(name, DECODER.decode(text))], out)
    except (ValueError, RecursionError):
        return False
    return True
