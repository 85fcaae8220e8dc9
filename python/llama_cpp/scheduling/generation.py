"""The request that writes text."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..completion import Completion, FinishReason, Piece
from ..errors import ArgumentError, ContextFullError
from ..plan import Limit
from ..reading import Reader, Reading
from ..sampling import Sampling, TokenLogprob, token_logprobs
from ..tokenizer import Vocabulary
from ..withholding import Withheld, next_piece
from .request import Request, unusable


class Progress(NamedTuple):
    length: int
    n_pieces: int
    withheld: Withheld
    finish_reason: FinishReason | None


class Generation(Request):
    """Draws tokens until one ends the text. With `trim_space`, a space that opens the text is left out.

    A grammar's matcher can take megabytes, so one is held only from `prepare` or the first draw to the end.
    """

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        make_reader: Callable[[], Reader],
        limit: Limit,
        *,
        trim_space: bool,
        shows_thoughts: bool = False,
        n_passing: int = 0,
    ) -> None:
        """The prompt's last `n_passing` tokens will not be in the next turn's."""
        super().__init__(prompt)
        self.checkpoints.add(len(prompt) - max(1, n_passing))
        self.n_prompt = len(prompt)
        room = limit.n_tokens - len(prompt)
        if room <= 0:
            raise ContextFullError(
                f"The prompt has {len(prompt)} tokens, but the context holds {limit.n_tokens}, "
                f"the reply included. {limit.advice}"
            )
        self._max_tokens = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        self._sampling = sampling
        self._penalty_window = sampling.penalty_window
        self._stops = sampling.stop
        self._n_top = sampling.logprobs
        self._edit_logits, self._should_stop = sampling.edit_logits, sampling.should_stop
        if self._edit_logits or self._should_stop:
            self.own_errors = (Exception,)
        self._trim_space = trim_space
        self._shows_thoughts = shows_thoughts
        self._make_reader = make_reader
        self.pause_at: int | None = None  # a length at which it counts as ended, until it is submitted again
        self._n_fed: int | None = 0  # `None` while the reader is in use
        self.pieces: list[str] = []  # only the first `progress.n_pieces` count
        self.piece_ends: list[int] = []  # how many tokens had been drawn when each was released
        self.logprobs: list[TokenLogprob] = []  # only those of the drawn tokens count
        self.progress = Progress(len(prompt), 0, Withheld(), None if self._max_tokens else "length")

    @cached_property
    def _reader(self) -> Reader:
        return self._make_reader()

    @cached_property
    def _sampler(self) -> _native.Sampler:
        return self._sampling.make_sampler()

    def prepare(self) -> "Generation":
        """A grammar or a tool's schema that cannot run raises here, and not in a step."""
        _ = self._reader, self._sampler
        self._make_reader = Reader  # its closure would keep a closed model's file
        return self

    def has_ended(self) -> bool:
        return super().has_ended() or self.progress.length == self.pause_at

    @property
    def length(self) -> int:
        return self.progress.length

    @property
    def first_wanted(self) -> int:
        return self.progress.length - 1

    @property
    def complete(self) -> bool:
        return self.progress.finish_reason is not None

    @property
    def n_to_come(self) -> int:
        return (self.pause_at or self.n_prompt + self._max_tokens) - self.progress.length

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        length, n_pieces, withheld, _ = self.progress
        index = length - self.n_prompt
        self._take_reader(index, vocabulary)
        recent = self.tokens[max(0, length - self._penalty_window) : length]
        allowed = self._reader.allowed()
        row = self._edit_logits(self.tokens[:length], logits[0].copy()) if self._edit_logits else logits[0]
        try:
            token = self._sampler.sample(row, recent, index, allowed)
            if self._n_top is not None:
                self.logprobs[index:] = [token_logprobs(logits[0], token, self._n_top)]
        except ArgumentError as error:
            raise unusable(error) from None

        answer, thought, is_end = self._feed(token, index, vocabulary)
        is_end = is_end or bool(self._should_stop and self._should_stop([*self.tokens[:length], token], row))
        is_last = is_end or index + 1 == self._max_tokens
        piece, withheld, met_stop = next_piece(withheld, answer, self._stops, is_last=is_last)
        reason: FinishReason | None = "stop" if is_end or met_stop else "length" if is_last else None
        pieces = [piece] if piece else []
        if self._shows_thoughts:
            thoughts = [Piece._of_thought(thought)] if thought else []
            pieces = [*thoughts, *map(Piece, pieces)]

        self.tokens[length:] = [token]
        self.pieces[n_pieces:] = pieces
        self.piece_ends[n_pieces:] = [index + 1] * len(pieces)
        self._n_fed = index + 1
        self.progress = Progress(length + 1, n_pieces + len(pieces), withheld, reason)
        if reason:
            self._reader.release()
            del self._sampler

    def _take_reader(self, n_tokens: int, vocabulary: Vocabulary) -> None:
        """Leave the reader after `n_tokens` tokens, wherever an interrupted step had taken it."""
        n_fed, self._n_fed = self._n_fed, None
        if n_fed != n_tokens:
            self._reader.restart()
            for index in range(n_tokens):
                self._reader.allowed()
                self._feed(self.tokens[self.n_prompt + index], index, vocabulary)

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
        tokens = self.tokens[self.n_prompt : length]
        calls = self._reader.tool_calls(self.tokens[:length])
        if calls and reason == "stop":
            reason = "tool_calls"
        completion = Completion._create("".join(self.pieces[:n_pieces]), tokens, reason, self.n_prompt)
        completion.reasoning = self._reader.reasoning()
        completion.tool_calls = calls
        completion.logprobs = None if self._n_top is None else self.logprobs[: len(tokens)]
        return completion
