"""The work that the scheduler does: a row of tokens, and what to do with their logits.

Ctrl-C can arrive between any two lines. So `accept` first makes writes that it can safely repeat, and then
moves the request on with a single assignment.
"""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, ContextFullError, EngineError, LlamaError
from ..memory import zero_rows
from ..plan import Limit
from ..sampling import TokenLogprob, log_softmax_at, token_logprobs
from ..tokenizer import Vocabulary


class Request(ABC):
    # What `accept` raises on its own account. Anything else is for the thread that drives, as Ctrl-C is.
    own_errors: tuple[type[Exception], ...] = (LlamaError, MemoryError)

    def __init__(self, prompt: list[int]) -> None:
        if not prompt:
            raise ArgumentError("The prompt has no tokens, so there is nothing to continue.")
        self.tokens = prompt  # only the first `length` count
        self.error: Exception | None = None
        self.cancelled = False
        self.is_watched = False  # someone reads it as it is made
        # After so many tokens, recurrent layers keep their state for later requests that begin alike.
        self.checkpoints: set[int] = set()
        self.successor: Request | None = None  # joins the back of the queue when this one has ended
        self.n_reused: int | None = None  # tokens that the cache held when it first ran

    @property
    def length(self) -> int:
        """How many tokens are known so far."""
        return len(self.tokens)

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The logits of the tokens from here on are needed. Those before it may come from the cache."""

    @property
    @abstractmethod
    def complete(self) -> bool: ...

    @property
    def n_to_come(self) -> int:
        """The most tokens that it may still add to its own."""
        return 0

    @abstractmethod
    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        """Take the rows for the tokens from `first_wanted` on."""

    def has_ended(self) -> bool:
        return self.cancelled or self.error is not None or self.complete


class Evaluation(Request):
    """Collects the logits of the prompt's last `n_rows` tokens."""

    def __init__(self, prompt: list[int], n_rows: int, n_vocab: int, limit: Limit) -> None:
        super().__init__(prompt)
        if len(prompt) > limit.n_tokens:
            raise ContextFullError(
                f"The prompt has {len(prompt)} tokens, but the context holds {limit.n_tokens}. {limit.advice}"
            )
        self.logits = zero_rows("rows of output", n_rows, n_vocab)
        self._n_filled = 0
        self.checkpoints.add(len(prompt) - 1)

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - len(self.logits) + self._n_filled

    @property
    def complete(self) -> bool:
        return self._n_filled == len(self.logits)

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        n_filled = self._n_filled + len(logits)
        self.logits[self._n_filled : n_filled] = logits
        self._n_filled = n_filled


class Scoring(Request):
    """Finds the log-probability of each token from `start` on, and keeps no logits."""

    def __init__(self, tokens: list[int], start: int) -> None:
        super().__init__(tokens[:-1])
        self._targets = np.array(tokens[start:], np.int32)
        self.logprobs = np.empty(len(self._targets))
        self.is_greedy = np.empty(len(self._targets), np.bool_)
        self._n_filled = 0

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - len(self._targets) + self._n_filled

    @property
    def complete(self) -> bool:
        return self._n_filled == len(self._targets)

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        rows = slice(self._n_filled, self._n_filled + len(logits))
        self.logprobs[rows], self.is_greedy[rows] = score(logits, self._targets[rows])
        self._n_filled = rows.stop


class Echo(Request):
    """Finds what a generation's `logprobs` would hold for each of the prompt's tokens but the first."""

    def __init__(self, prompt: list[int], n_top: int) -> None:
        super().__init__(prompt)
        self._n_top = n_top
        self.logprobs: list[TokenLogprob] = []

    @property
    def length(self) -> int:
        return len(self.tokens) - 1

    @property
    def first_wanted(self) -> int:
        return len(self.logprobs)

    @property
    def complete(self) -> bool:
        return len(self.logprobs) == self.length

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        first = len(self.logprobs) + 1
        targets = zip(logits, self.tokens[first : first + len(logits)], strict=True)
        try:
            self.logprobs += [token_logprobs(row, token, self._n_top) for row, token in targets]
        except ArgumentError as error:
            raise unusable(error) from None


def score(
    logits: NDArray[np.float32], targets: NDArray[np.int32]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each row, its target's log-probability, and whether greedy sampling would take the target."""
    try:
        return log_softmax_at(logits, targets), logits.argmax(axis=1) == targets
    except ArgumentError as error:
        raise unusable(error) from None


def unusable(error: ArgumentError) -> EngineError:
    return EngineError(f"The model's output is not usable; its weights may be damaged. {error}")
