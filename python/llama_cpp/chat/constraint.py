"""Which tokens may come next in a reply that thinks freely, and then gives calls or a constrained answer.

Up to three grammars read the reply side by side, and a token may come if any of them takes it. They are kept
apart because in one grammar, llguidance's greedy lexer would let a marker hide an answer that begins alike.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ..grammar.matcher import Mask, Matcher


class Matchers(NamedTuple):
    calls: Matcher | None  # the whole of a reply that calls tools
    lead: Matcher | None  # what comes before an answer
    first_answer: Matcher | None  # an answer that opens the reply
    later_answer: Matcher | None  # one that follows a lead
    endings: frozenset[int]


class Constraint:
    def __init__(self, matchers: Matchers) -> None:
        self._matchers = matchers
        self._calls, self._lead, self._answer = matchers.calls, matchers.lead, matchers.first_answer
        self._tokens: list[int] = []
        self._answer_tokens: list[int] = []
        self._masks: tuple[Mask | None, ...] = ()
        self.answer: list[bytes] = []

    @property
    def is_answering(self) -> bool:
        """Whether the tokens of `answer` can be nothing else."""
        return self._calls is None and self._lead is None

    def allowed(self) -> Mask:
        calls = self._calls.allowed(self._tokens) if self._calls else None
        lead = self._lead.allowed(self._tokens) if self._lead else None
        if not self._tokens and lead is not None and not self._may_end(lead):
            self._answer = None
        if lead is not None and self._may_end(lead):
            # The answer begins at the last place where the lead may end. The reply must not end there.
            lead = lead.copy()
            for token in self._matchers.endings:
                lead[token // 32] &= ~np.uint32(1 << token % 32)
            if self._tokens:
                self._answer, self._answer_tokens, self.answer = self._matchers.later_answer, [], []
        answer = self._answer.allowed(self._answer_tokens) if self._answer else None
        self._masks = calls, lead, answer
        return reduce(np.bitwise_or, [mask for mask in self._masks if mask is not None])

    def take(self, token: int, data: bytes) -> None:
        self._calls, self._lead, self._answer = (
            matcher if mask is not None and _has(mask, token) else None
            for matcher, mask in zip((self._calls, self._lead, self._answer), self._masks, strict=True)
        )
        self._tokens.append(token)
        if self._answer:
            self._answer_tokens.append(token)
            self.answer.append(data)

    def rule_out_answer(self) -> None:
        """The text is a thought or a call, even if the answer's grammar would take it too."""
        self._answer = None

    def _may_end(self, mask: Mask) -> bool:
        return any(_has(mask, token) for token in self._matchers.endings)


def _has(mask: Mask, token: int) -> bool:
    return token // 32 < len(mask) and bool(mask.item(token // 32) >> token % 32 & 1)
