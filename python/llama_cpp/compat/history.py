"""The tokens that a `Llama` has read, and their logits. Their cache rows are the scheduler's to keep."""

import operator
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from ..errors import ArgumentError
from ..loaded import Loaded
from ..scheduling import Evaluation
from .hooks import Logits


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, a, b)))


def evaluate(state: Loaded, tokens: list[int], n_rows: int) -> Logits:
    request = Evaluation(tokens, n_rows, state.n_vocab, state.scheduler.limit)
    state.scheduler.run([request])
    return request.logits


class History:
    """Logits are computed when they are first asked for. Other tokens get another `History`."""

    def __init__(self, tokens: list[int], last: Logits | None = None) -> None:
        self.tokens, self.last = tokens, last
        self._rows: list[Logits] = []  # of the first tokens

    def moved_to(self, tokens: list[int]) -> "History":
        moved = History(tokens)
        if self._rows:
            moved._rows = self._rows[: common_length(self.tokens, tokens)]
        return moved

    def last_logits(self, state: Loaded) -> Logits:
        if not self.tokens:
            raise ArgumentError("No token has been read, so there are no logits. Call eval first.")
        if self.last is None:
            is_known = len(self._rows) == len(self.tokens)
            self.last = self._rows[-1] if is_known else evaluate(state, self.tokens, 1)[0]
        return self.last

    def all_logits(self, state: Loaded) -> list[Logits]:
        if n_missing := len(self.tokens) - len(self._rows):
            self._rows = [*self._rows, *evaluate(state, self.tokens, n_missing)]
        return self._rows

    def scores(self, state: Loaded, *, logits_all: bool) -> Logits:
        if logits_all and self.tokens:
            return np.array(self.all_logits(state))
        scores = np.zeros((len(self.tokens), state.n_vocab), np.float32)  # untouched rows take no memory
        if self.tokens:
            scores[-1] = self.last_logits(state)
        return scores
