"""How well a model predicts a text, by llama-perplexity's method, and how far it is from a base model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from .batch import Batch
from .context import Context
from .errors import ArgumentError, EngineError
from .model import Model
from .sampling import log_softmax_at

MIN_CTX = 8  # scores three tokens, so that even one chunk has a spread
_MAX_LOGITS = 1 << 25  # held at a time for each model: 128 MiB
_SPARE_TOKENS = 1024  # a text's last tokens may change when more of it is read


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error

    @classmethod
    def of_mean(cls, samples: NDArray[np.float64]) -> "Estimate":
        return cls(float(samples.mean()), float(samples.std(ddof=1)) / math.sqrt(len(samples)))

    def exp(self) -> "Estimate":
        with np.errstate(over="ignore"):
            value = float(np.exp(self.value))
        return Estimate(value, value * self.error)


@dataclass
class Scores:
    """A value for each scored token. All but `losses` need a base model."""

    losses: list[float] = field(default_factory=list)  # in nats, as the divergences are
    base_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    same_top: list[bool] = field(default_factory=list)


def read_chunks(model: Model, source: TextIO, n_ctx: int, most: int | None) -> list[list[int]]:
    """The text in whole chunks of `n_ctx` tokens. With `most`, the rest of a long text is left unread."""
    vocabulary = model._loaded().vocabulary
    n_wanted = math.inf if most is None else most * n_ctx + _SPARE_TOKENS
    text, has_ended = "", False
    tokens: list[int] = []
    while not has_ended and len(tokens) < n_wanted:
        size = -1 if most is None else max(len(text), 1 << 16)
        more = source.read(size)
        text, has_ended = text + more, size < 0 or len(more) < size
        tokens = vocabulary.with_bos(vocabulary.encode(text.removesuffix("\n")))
    if len(tokens) < n_ctx:
        raise ArgumentError(
            f"The text has {len(tokens):,} tokens, but a chunk takes {n_ctx:,}. Give more text, or lower -c."
        )
    start = vocabulary.with_bos([])  # BOS takes the place of each chunk's first token
    firsts = range(0, len(tokens) - n_ctx + 1, n_ctx)[:most]
    return [start + tokens[first + len(start) : first + n_ctx] for first in firsts]


def require_same_vocabulary(model: Model, base: Model) -> None:
    ours, theirs = model._loaded(), base._loaded()
    if ours.n_vocab != theirs.n_vocab:
        difference = f"it has {theirs.n_vocab:,} tokens, and the model has {ours.n_vocab:,}"
    else:
        pairs = enumerate(
            zip(ours.vocabulary.all_token_bytes(), theirs.vocabulary.all_token_bytes(), strict=False)
        )
        if (token := next((token for token, (a, b) in pairs if a != b), None)) is None:
            return
        difference = f"its token {token} is {base.text(token)!r}, and the model's is {model.text(token)!r}"
    raise ArgumentError(f"The base '{theirs.file.name}' has another vocabulary: {difference}.")


class Scorer:
    """Scores the second half of each chunk, where every token has at least half a context before it."""

    def __init__(self, model: Model, base: Model | None, n_ctx: int) -> None:
        if base is not None:
            require_same_vocabulary(model, base)
        self._contexts = [
            Context(each, replace(each._loaded().context_params, n_ctx=n_ctx))
            for each in (model, base)
            if each is not None
        ]
        self._n_rows = max(1, _MAX_LOGITS // model._loaded().n_vocab)
        self.scores = Scores()

    def add(self, chunk: list[int]) -> None:
        first = len(chunk) // 2
        for context in self._contexts:
            context.eval(chunk[:first], 0)
        for start in range(first, len(chunk) - 1, self._n_rows):
            stop = min(start + self._n_rows, len(chunk) - 1)
            batch = Batch(stop - start, 0, 1)
            for position in range(start, stop):
                batch.add(chunk[position], position, [0], True)
            self._score(chunk[start + 1 : stop + 1], *self._logits(batch))

    def _logits(self, batch: Batch) -> Iterator[NDArray[np.float32]]:
        for context in self._contexts:
            context.decode(batch)
            if not math.isfinite(context.logits.sum(dtype=np.float64)):
                name = context.model._loaded().file.name
                raise EngineError(f"'{name}' gives logits that are not finite, so it has no perplexity.")
            yield context.logits

    def _score(
        self, tokens: list[int], rows: NDArray[np.float32], base_rows: NDArray[np.float32] | None = None
    ) -> None:
        self.scores.losses += (-log_softmax_at(rows, tokens)).tolist()
        if base_rows is not None:
            self.scores.base_losses += (-log_softmax_at(base_rows, tokens)).tolist()
            self.scores.divergences += map(_divergence, base_rows, rows)
            self.scores.same_top += (rows.argmax(axis=1) == base_rows.argmax(axis=1)).tolist()


def _divergence(base_logits: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    """KL(base || model). A row at a time stays in the CPU's cache, and doubles resolve the smallest."""
    base, ours = _log_softmax(base_logits), _log_softmax(logits)
    return max(0.0, float((np.exp(base) * (base - ours)).sum()))


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - math.log(np.exp(shifted).sum()))
