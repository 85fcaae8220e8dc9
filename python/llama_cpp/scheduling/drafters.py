"""Where the guesses of speculative decoding come from: the text itself, a function, or a smaller model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..errors import ArgumentError, EngineError
from ..network import Network
from ..params import ContextParams
from ..sampling import log_softmax_at
from ..tokenizer import Vocabulary
from .request import Request
from .scheduler import Scheduler
from .speculation import MAX_DRAFT

Guess: TypeAlias = Callable[[NDArray[np.int32]], Sequence[int] | NDArray[np.integer[Any]]]

MIN_LOGPROB = -1.0  # a draft model that is less sure than this is wrong more often than a guess repays
MAX_CATCH_UP = 256  # tokens of a prompt that a draft model reads in one step of its target
MAX_PADDING = 512  # tokens by which the vocabularies of one family's sizes may differ at their ends


def from_ngrams(tokens: NDArray[np.int32], shortest: int = 2, longest: int = 6) -> NDArray[np.int32]:
    """What followed the latest of the longest earlier matches of the text's ending."""
    ends, n_matched = np.arange(len(tokens) - 1), 0
    while n_matched < min(longest, len(tokens)):
        reaching = ends[ends >= n_matched]
        if not len(matches := reaching[tokens[reaching - n_matched] == tokens[-1 - n_matched]]):
            break
        ends, n_matched = matches, n_matched + 1
    if n_matched < shortest:
        return tokens[:0]
    # A match near the end is a text that repeats itself.
    return np.resize(tokens[ends[-1] + 1 :][:MAX_DRAFT], MAX_DRAFT)


class FunctionDrafter:
    def __init__(self, guess: Guess, n_vocab: int) -> None:
        self._guess, self._n_vocab = guess, n_vocab

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        drafts = {}
        for request, count in counts.items():
            try:
                guessed = self._guess(np.array(request.tokens[: request.length], np.int32))
                drafts[request] = arguments.token_array("draft", guessed, self._n_vocab)[:count].tolist()
            except Exception as error:  # it is the user's function, and may run in another caller's thread
                request.error = error
        return drafts


class _Guessing(Request):
    """Takes the likeliest token for as long as the model is sure of it. With none wanted, it only reads."""

    def __init__(self, tokens: list[int], n_wanted: int) -> None:
        super().__init__(tokens)
        self.n_known, self._end = len(tokens), len(tokens) + n_wanted
        self._is_done = False
        self.checkpoints.add(len(tokens))

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    @property
    def complete(self) -> bool:
        return self._is_done

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        token = int(logits[0].argmax())
        if is_sure := len(self.tokens) < self._end and log_softmax_at(logits, [token])[0] >= MIN_LOGPROB:
            self.tokens.append(token)
        self._is_done = not is_sure or len(self.tokens) == self._end


class ModelDrafter:
    """Runs the draft model in a context of its own, so that its other users are not disturbed."""

    def __init__(self, network: Network, own: Vocabulary, params: ContextParams, target: Vocabulary) -> None:
        self._n_shared = min(own.n_vocab, target.n_vocab)
        _check_vocabularies(network.file.name, own, target)
        self._scheduler = Scheduler(network, own, params, n_expendable=MAX_DRAFT + 1)
        self._n_read: WeakKeyDictionary[Request, int] = WeakKeyDictionary()

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        guessings = {}
        for request, count in counts.items():
            count = min(count, self._scheduler.limit.n_tokens - request.length)
            n_read = self._n_read[request] = min(request.length, self._n_read.get(request, 0) + MAX_CATCH_UP)
            if count > 0 and max(tokens := request.tokens[:n_read]) < self._n_shared:
                guessings[request] = _Guessing(tokens, count if n_read == request.length else 0)
        n_live = sum(n + MAX_DRAFT for request, n in self._n_read.items() if not request.has_ended())
        self._scheduler.between_steps(lambda batcher: setattr(batcher, "n_reserved", n_live))
        with suppress(ArgumentError, EngineError, MemoryError):  # the text is right without guesses too
            self._scheduler.run(list(guessings.values()))
        return {
            request: list(
                takewhile(lambda token: token < self._n_shared, guessing.tokens[guessing.n_known :])
            )
            for request, guessing in guessings.items()
        }


def _check_vocabularies(name: str, own: Vocabulary, target: Vocabulary) -> None:
    way_out = "Take a smaller model of the same family, or draft='ngram'."
    if abs(own.n_vocab - target.n_vocab) > MAX_PADDING:
        raise ArgumentError(
            f"The draft model '{name}' has {own.n_vocab:,} tokens, not {target.n_vocab:,}. {way_out}"
        )
    pairs = zip(own.all_token_bytes(), target.all_token_bytes(), strict=False)
    for token, (mine, theirs) in enumerate(pairs):
        if mine and theirs and mine != theirs:  # control tokens and padding may differ
            raise ArgumentError(
                f"The draft model '{name}' has another vocabulary: its token {token} is {mine!r:.40}, "
                f"not {theirs!r:.40}. {way_out}"
            )
