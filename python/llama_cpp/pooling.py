"""One embedding for a sequence, from those of its tokens."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from . import constants
from .constants import PoolingType
from .errors import UnsupportedError


def check_poolable(kind: PoolingType, asked: int | str, model_name: str) -> None:
    """`asked` is the caller's `pooling_type`. Where `kind` is another, it is the model's own."""
    if kind == constants.LLAMA_POOLING_TYPE_RANK:
        subject = f"'{model_name}' is a reranker" if kind != asked else f"{kind.name} is a reranker's"
        raise UnsupportedError(
            f"{subject}: it gives scores, and no embeddings. Call Model.rerank. "
            "For embeddings, set pooling_type to MEAN, CLS or LAST."
        )


def needed_rows(kind: PoolingType, n_tokens: int) -> range:
    if kind == constants.LLAMA_POOLING_TYPE_CLS:
        return range(1)
    return range(n_tokens - 1 if kind == constants.LLAMA_POOLING_TYPE_LAST else 0, n_tokens)


class Pool(NamedTuple):
    """The mean of the needed rows. They are added one by one, so it is the same however they are cut."""

    total: NDArray[np.float64]
    n_rows: int

    @classmethod
    def empty(cls, width: int) -> Self:
        return cls(np.zeros(width), 0)

    def adding(self, rows: NDArray[np.float32]) -> "Pool":
        total = self.total.copy()
        for row in rows:
            total += row
        return Pool(total, self.n_rows + len(rows))

    def result(self) -> NDArray[np.float32]:
        return (self.total / self.n_rows).astype(np.float32)
