"""The tokens that a `Llama` has read, and their logits. Their cache rows are the scheduler's to keep."""

import numpy as np

from ..errors import ArgumentError
from ..loaded import Loaded
from ..memory import zero_rows
from ..scheduling import Evaluation
from ..scheduling.prefix_cache import common_length
from .hooks import Logits


def evaluate(state: Loaded, tokens: list[int], n_rows: int) -> Logits:
    request = Evaluation(tokens, n_rows, state.n_vocab, state.scheduler.limit)
    state.scheduler.run([request])
    return request.logits


class History:
    """Logits are computed when they are first asked for. Other tokens get another `History`."""

    def __init__(self, tokens: list[int], last: Logits | None = None) -> None:
        self.tokens, self.last = tokens, last
        self._rows: Logits = np.empty((0, 0), np.float32)  # with room to grow, and handed on
        self._n_rows = 0  # that are known

    def moved_to(self, tokens: list[int]) -> "History":
        moved = History(tokens)
        if self._n_rows:
            moved._rows, moved._n_rows = self._rows, min(self._n_rows, common_length(self.tokens, tokens))
        return moved

    def last_logits(self, state: Loaded) -> Logits:
        if not self.tokens:
            raise ArgumentError("No token has been read, so there are no logits. Call eval first.")
        if self.last is None:
            is_known = self._n_rows == len(self.tokens)
            self.last = (
                self._rows[self._n_rows - 1].copy() if is_known else evaluate(state, self.tokens, 1)[0]
            )
        return self.last

    def all_logits(self, state: Loaded) -> Logits:
        n_known, n_tokens = self._n_rows, len(self.tokens)
        if n_tokens > len(self._rows):
            grown = zero_rows("rows of logits", 2 * n_tokens, state.n_vocab)
            grown[:n_known] = self._rows[:n_known].reshape(-1, state.n_vocab)
            self._rows = grown
        if n_tokens > n_known:
            self._rows[n_known:n_tokens] = evaluate(state, self.tokens, n_tokens - n_known)
            self._n_rows = n_tokens
        return self._rows[:n_tokens]

    def scores(self, state: Loaded, *, logits_all: bool) -> Logits:
        if logits_all and self.tokens:
            return self.all_logits(state)
        scores = zero_rows("rows of logits", len(self.tokens), state.n_vocab)
        if self.tokens:
            scores[-1] = self.last_logits(state)
        return scores
