"""Speculative decoding: how many of its next tokens each generation guesses in a step.

A guess is decoded beside the last real token, and its logits are used only if the sampler then draws that
token. A draw depends on the seed and the token's index alone, so no guess can change a text.
"""

from collections.abc import Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from .request import Request

DEFAULT_DRAFT = 8
MAX_DRAFT = 63  # with the real token, it fits the rows that a window's cache keeps for a rewind
FIRST_DRAFT = 3
# Reading the weights is what guesses share. In a step of this many tokens, that is no longer the cost.
FULL_STEP = 16


class Drafter(Protocol):
    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        """Up to so many tokens that may follow each request's."""


class Speculation:
    def __init__(self, drafter: Drafter, n_draft: int) -> None:
        self._drafter, self._n_draft = drafter, n_draft
        self._lengths: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self.step_size = max(FULL_STEP, n_draft + 1)

    def draft(self, requests: list[Request], room: int) -> dict[Request, list[int]]:
        """Guesses for those that generate, `room` tokens in all."""
        counts = {}
        writers = sorted((request for request in requests if request.n_to_come > 1), key=self._length)
        for place, request in enumerate(writers):
            count = min(self._length(request), request.n_to_come - 1, room // (len(writers) - place))
            if count > 0:
                counts[request] = count
                room -= count
        return self._drafter.propose(counts) if counts else {}

    def _length(self, request: Request) -> int:
        return min(self._lengths.get(request, FIRST_DRAFT), self._n_draft)

    def learn(self, request: Request, n_drafted: int, n_right: int) -> None:
        """Drafts grow while they are right, and shrink towards what was right."""
        length = self._length(request)
        self._lengths[request] = (
            max(length, 2 * n_right) if n_right == n_drafted else (length + n_right) // 2 or 1
        )
