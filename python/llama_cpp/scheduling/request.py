"""The work that the scheduler does: a row of tokens, and what to do with their logits.

Ctrl-C can arrive between any two lines. So `accept` first makes writes that it can safely repeat, and then
moves the request on with a single assignment.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..completion import Completion, FinishReason, Piece
from ..errors import ArgumentError, ContextFullError, EngineError
from ..plan import Limit
from ..sampling import Sampling, TokenLogprob, log_softmax_at, token_logprobs
from ..tokenizer import Vocabulary
from .reading import Reader, Reading
from .withholding import Withheld, next_piece


class Request(ABC):
    def __init__(self, prompt: list[int]) -> None:
        if not prompt:
            raise ArgumentError("The prompt has no tokens, so there is nothing to continue.")
        self.tokens = prompt  # only the first `length` count
        self.error: Exception | None = None
        self.cancelled = False

    @property
    @abstractmethod
    def length(self) -> int:
        """How many tokens are known so far."""

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The logits of the tokens from here on are needed. Those before it may come from the cache."""

    @property
    @abstractmethod
    def complete(self) -> bool: ...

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
        self.logits = np.empty((n_rows, n_vocab), np.float32)
        self._n_filled = 0

    @property
    def length(self) -> int:
        return len(self.tokens)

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
    def length(self) -> int:
        return len(self.tokens)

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


def score(
    logits: NDArray[np.float32], targets: NDArray[np.int32]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each row, its target's log-probability, and whether greedy sampling would take the target."""
    try:
        return log_softmax_at(logits, targets), logits.argmax(axis=1) == targets
    except ArgumentError as error:
        raise _unusable(error) from None


def _unusable(error: ArgumentError) -> EngineError:
    return EngineError(f"The model's output is not usable; its weights may be damaged. {error}")


class Progress(NamedTuple):
    length: int
    n_pieces: int
    withheld: Withheld
    finish_reason: FinishReason | None


class Generation(Request):
    """Draws tokens until one ends the text. With `trim_space`, a space that opens the text is left out."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        reader: Reader,
        limit: Limit,
        *,
        trim_space: bool,
        shows_thoughts: bool = False,
    ) -> None:
        super().__init__(prompt)
        self._n_prompt = len(prompt)
        room = limit.n_tokens - len(prompt)
        if room <= 0:
            raise ContextFullError(
                f"The prompt has {len(prompt)} tokens, but the context holds {limit.n_tokens}, "
                f"the reply included. {limit.advice}"
            )
        self._max_tokens = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self._sampler = sampling.make_sampler()
        self._penalty_window = sampling.penalty_window
        self._stops = sampling.stop
        self._n_top = sampling.logprobs
        self._logprobs: list[TokenLogprob] = []
        self._trim_space = trim_space
        self._shows_thoughts = shows_thoughts
        self._reader = reader
        self._n_fed: int | None = 0  # `None` while the reader is in use
        self.pieces: list[str] = []  # only the first `progress.n_pieces` count
        self.progress = Progress(len(prompt), 0, Withheld(), None if self._max_tokens else "length")

    @property
    def length(self) -> int:
        return self.progress.length

    @property
    def first_wanted(self) -> int:
        return self.progress.length - 1

    @property
    def complete(self) -> bool:
        return self.progress.finish_reason is not None

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        length, n_pieces, withheld, _ = self.progress
        index = length - self._n_prompt
        self._take_reader(index, vocabulary)
        recent = self.tokens[max(0, length - self._penalty_window) : length]
        allowed = self._reader.allowed()
        try:
            token = self._sampler.sample(logits[0], recent, index, allowed)
            if self._n_top is not None:
                self._logprobs[index:] = [token_logprobs(logits[0], token, self._n_top)]
        except ArgumentError as error:
            raise _unusable(error) from None

        answer, thought, is_end = self._feed(token, index, vocabulary)
        is_last = is_end or index + 1 == self._max_tokens
        piece, withheld, met_stop = next_piece(withheld, answer, self._stops, is_last=is_last)
        reason: FinishReason | None = "stop" if is_end or met_stop else "length" if is_last else None
        pieces = [piece] if piece else []
        if self._shows_thoughts:
            thoughts = [Piece._of_thought(thought)] if thought else []
            pieces = [*thoughts, *map(Piece, pieces)]

        self.tokens[length:] = [token]
        self.pieces[n_pieces:] = pieces
        self._n_fed = index + 1
        self.progress = Progress(length + 1, n_pieces + len(pieces), withheld, reason)

    def _take_reader(self, n_tokens: int, vocabulary: Vocabulary) -> None:
        """Leave the reader after `n_tokens` tokens, wherever an interrupted step had taken it."""
        n_fed, self._n_fed = self._n_fed, None
        if n_fed != n_tokens:
            self._reader.restart()
            for index in range(n_tokens):
                self._reader.allowed()
                self._feed(self.tokens[self._n_prompt + index], index, vocabulary)

    def _feed(self, token: int, index: int, vocabulary: Vocabulary) -> Reading:
        is_end = token in vocabulary.eog
        data = b"" if is_end else vocabulary.token_bytes(token)
        if index == 0 and self._trim_space:
            data = data.removeprefix(b" ")
        reading = self._reader.feed(token, data, is_last=is_end or index + 1 == self._max_tokens)
        return reading._replace(ends_reply=True) if is_end else reading

    def completion(self) -> Completion:
        length, n_pieces, _, reason = self.progress
        assert reason is not None
        tokens = self.tokens[self._n_prompt : length]
        calls = self._reader.tool_calls(self.tokens[:length])
        if calls and reason == "stop":
            reason = "tool_calls"
        completion = Completion._create("".join(self.pieces[:n_pieces]), tokens, reason, self._n_prompt)
        completion.reasoning = self._reader.reasoning()
        completion.tool_calls = calls
        completion.logprobs = None if self._n_top is None else self._logprobs[: len(tokens)]
        return completion
