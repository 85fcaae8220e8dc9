"""The request behind `Model.embed`."""

import numpy as np
from numpy.typing import NDArray

from ..constants import PoolingType
from ..pooling import Pool, needed_rows
from ..tokenizer import Vocabulary
from .request import Request


class Embedding(Request):
    def __init__(self, tokens: list[int], kind: PoolingType, n_embd: int) -> None:
        super().__init__(tokens)
        self._rows = needed_rows(kind, len(tokens))
        self.pool = Pool.empty(n_embd)

    @property
    def length(self) -> int:
        return self._rows.stop  # attention is causal, so later tokens change nothing

    @property
    def first_wanted(self) -> int:
        return self._rows.start + self.pool.n_rows

    @property
    def complete(self) -> bool:
        return self.pool.n_rows == len(self._rows)

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        self.pool = self.pool.adding(logits)
