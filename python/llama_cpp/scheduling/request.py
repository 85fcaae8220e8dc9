"""The work that the scheduler does: a row of tokens, and what to do with their logits.

Ctrl-C can arrive between any two lines. So `accept` first makes writes that it can safely repeat, and then
moves the request on with a single assignment.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..completion import Completion, FinishReason, TokenLogprobs
from ..errors import ArgumentError, ContextFullError, EngineError
from ..plan import Limit
from ..sampling import Sampling, token_logprobs
from ..tokenizer import Vocabulary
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


class Progress(NamedTuple):
    length: int
    n_pieces: int
    withheld: Withheld
    finish_reason: FinishReason | None


class Generation(Request):
    """Draws tokens until one ends the text. With `trim_space`, a space that opens the text is left out."""

    def __init__(
        self, prompt: list[int], sampling: Sampling, vocabulary: Vocabulary, limit: Limit, trim_space: bool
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
        self._matcher = sampling.grammar._matcher(vocabulary) if sampling.grammar else None
        self._constrained: list[int] = []
        self._n_top = sampling.logprobs
        self._logprobs: list[TokenLogprobs] = []
        self._penalty_window = sampling.penalty_window
        self._stops = sampling.stop
        self._trim_space = trim_space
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
        recent = self.tokens[max(0, length - self._penalty_window) : length]
        allowed = None
        if self._matcher:
            del self._constrained[index:]
            allowed = self._matcher.allowed(self._constrained)
        try:
            token = self._sampler.sample(logits[0], recent, index, allowed)
        except ArgumentError as error:
            raise EngineError(
                f"The model's output is not usable; its weights may be damaged. {error}"
            ) from None

        is_end = token in vocabulary.eog
        is_last = is_end or index + 1 == self._max_tokens
        data = b"" if is_end else vocabulary.token_bytes(token)
        if index == 0 and self._trim_space:
            data = data.removeprefix(b" ")
        piece, withheld, met_stop = next_piece(withheld, data, self._stops, is_last=is_last)
        reason: FinishReason | None = "stop" if is_end or met_stop else "length" if is_last else None

        self.tokens[length:] = [token]
        self._constrained[index:] = [token]
        if self._n_top is not None:
            self._logprobs[index:] = [token_logprobs(logits[0], token, self._n_top)]
        self.pieces[n_pieces:] = [piece]
        self.progress = Progress(length + 1, n_pieces + bool(piece), withheld, reason)

    def completion(self) -> Completion:
        length, n_pieces, _, reason = self.progress
        assert reason is not None
        text = "".join(self.pieces[:n_pieces])
        completion = Completion._create(text, self.tokens[self._n_prompt : length], reason, self._n_prompt)
        completion.logprobs = None if self._n_top is None else self._logprobs[: length - self._n_prompt]
        return completion
