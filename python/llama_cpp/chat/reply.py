"""Reads a chat's reply in its template's syntax, and holds it to `tool_choice` and a grammar."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress

from ..completion import ToolCall
from ..errors import GrammarError, UnsupportedError
from ..grammar import Grammar, library
from ..grammar.matcher import Mask, Matcher
from ..reading import Reader, Reading
from ..tokenizer import Vocabulary
from .constraint import Constraint, Matchers
from .fitting import CALL_ID, call_id
from .rules import Rules
from .scanner import Scanner, Spelling
from .syntaxes import Situation, Syntax
from .template import Prompt
from .tools import Tools, naming
from .transcript import Transcript

_log = logging.getLogger(__name__)


def reader_for(
    prompt: Prompt, tools: Tools, grammar: Grammar | None, vocabulary: Vocabulary, trim_space: bool
) -> Reader:
    """A grammar or a tool's schema that cannot run raises here."""
    syntax = prompt.syntax
    if tools.schemas and not syntax.has_calls:
        unknown = "The chat template writes tool calls in a syntax that this version does not know"
        if tools.choice == "required":
            raise UnsupportedError(f"{unknown}, so tool_choice cannot demand one.")
        _log.warning("%s, so they will come back as text.", unknown)
    could_call = syntax.has_calls and prompt.invites_calls
    if not could_call and not syntax.thought:
        return Reader(grammar._matcher(vocabulary, trim_space=trim_space) if grammar else None)

    situation = Situation(
        tools.schemas, could_call and tools.choice != "none", syntax.thought_after(prompt.text)
    )
    if could_call and tools.choice == "none" and grammar is None:
        rules = Rules(vocabulary)
        grammar = rules.grammar(syntax.no_call_rule(rules))
    matchers = None
    if grammar or tools.choice == "required":
        matchers = _matchers(syntax, situation, tools, grammar, vocabulary, trim_space)
    return Reply(syntax, situation, Spelling(syntax.markers(), vocabulary.control_tokens), matchers)


def _matchers(
    syntax: Syntax,
    situation: Situation,
    tools: Tools,
    answer: Grammar | None,
    vocabulary: Vocabulary,
    trim_space: bool,
) -> Matchers:
    def calls_to(names: list[str]) -> Matcher:
        rules = Rules(vocabulary)
        call = rules.choice(syntax.call_rule(rules, name, tools.schemas[name]) for name in names)
        several = syntax.calls_rule(rules, call, is_one=tools.is_single or tools.chosen is not None)
        start = f"{syntax.thought_rule(rules, situation)} {several}"
        return rules.grammar(start)._matcher(vocabulary, trim_space=trim_space)

    calls = lead = first = later = None
    if situation.may_call and tools.schemas:
        library.load()  # its lack is no tool's fault
        names = [tools.chosen] if tools.chosen else list(tools.schemas)
        try:
            calls = calls_to(names)
        except GrammarError:
            for name in names:  # llguidance does not say which part of a grammar it refused
                with naming(name):
                    calls_to([name])
            raise
    if answer and tools.choice != "required":
        rules = Rules(vocabulary)
        if start := syntax.lead_rule(rules, situation):
            lead = rules.grammar(start)._matcher(vocabulary, trim_space=trim_space)
        first = answer._matcher(vocabulary, trim_space=trim_space)
        later = answer._matcher(vocabulary) if lead and trim_space else first
    return Matchers(calls, lead, first, later, vocabulary.eog)


class Reply(Reader):
    def __init__(
        self, syntax: Syntax, situation: Situation, spelling: Spelling, matchers: Matchers | None
    ) -> None:
        self._syntax, self._situation, self._spelling, self._matchers = syntax, situation, spelling, matchers
        super().__init__()

    def restart(self) -> None:
        self._scanner, self._transcript = Scanner(self._spelling), Transcript()
        self._scan = self._syntax.read(self._scanner, self._transcript, self._situation)
        self._constraint = Constraint(self._matchers) if self._matchers else None

    def allowed(self) -> Mask | None:
        return self._constraint.allowed() if self._constraint else None

    def feed(self, token: int, data: bytes, *, is_last: bool) -> Reading:
        constraint, transcript = self._constraint, self._transcript
        if constraint:
            constraint.take(token, data)
            if constraint.is_answering:  # and so it is text, whatever markers it spells
                answer, constraint.answer = b"".join(constraint.answer), []
                return Reading(answer)
        self._scanner.add(token, data, is_last=is_last)
        is_done = True
        with suppress(StopIteration):
            next(self._scan)
            is_done = False
        if is_done or not transcript.expects_marker:
            transcript.answer.release()
        if constraint and (transcript.is_thinking or transcript.calls):
            constraint.rule_out_answer()
        return Reading(transcript.answer.take().encode(), transcript.thoughts.take(), is_done and not is_last)

    def release(self) -> None:
        self._matchers = self._constraint = None

    def reasoning(self) -> str | None:
        return "".join(self._transcript.thoughts.parts) or None

    def tool_calls(self, tokens: Sequence[int]) -> list[ToolCall]:
        calls: dict[str, ToolCall] = {}
        # So a seed repeats the ids too, and those of a conversation's turns still differ.
        origin = call_id(str(tokens)) if self._transcript.calls else ""
        for name, arguments, own in self._transcript.calls:
            is_usable = isinstance(own, str) and re.fullmatch(CALL_ID, own) and own not in calls
            key = str(own) if is_usable else call_id(f"{origin} {len(calls)}")
            calls[key] = {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}
        return list(calls.values())
