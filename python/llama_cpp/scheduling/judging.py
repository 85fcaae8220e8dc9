"""The request behind `Model.rerank`, for a decoder."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..tokenizer import Vocabulary
from .request import Request


class Judgement(Request):
    """Keeps one number of the last token's row. All before that token may come from the cache."""

    def __init__(self, tokens: list[int], logit_of: Callable[[NDArray[np.float32]], float]) -> None:
        super().__init__(tokens)
        self._logit_of = logit_of
        self.logit: float | None = None

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - (self.logit is None)

    @property
    def complete(self) -> bool:
        return self.logit is not None

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        self.logit = self._logit_of(logits[0])
