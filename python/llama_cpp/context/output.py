"""What a decode leaves for the caller to read."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..arguments import integer
from ..batch import Columns
from ..constants import LLAMA_POOLING_TYPE_NONE, PoolingType
from ..errors import ArgumentError
from ..pooling import Pool, needed_rows
from ..variant import Adapter

Floats = NDArray[np.float32]


@dataclass
class Output:
    wanted: NDArray[np.bool_]  # for each place in the batch, whether it has a row
    is_one_row: bool
    logits: Floats | None = None  # beside embeddings, they are computed when they are first read
    embeddings: Floats | None = None
    pooled: dict[int, Floats] = field(default_factory=dict)  # by sequence
    adapters: tuple[Adapter, ...] = ()

    def shaped(self, rows: Floats) -> Floats:
        return rows[0] if self.is_one_row else rows

    def row(self, rows: Floats, i: int, what: str) -> Floats:
        place = integer("The place in the batch", i, -len(self.wanted), len(self.wanted) - 1)
        if not self.wanted[place]:
            raise ArgumentError(
                f"The token at place {i} has no {what}, as the batch did not flag it. "
                "Pass logits=True to Batch.add, or set logits_all."
            )
        row: Floats = rows[np.count_nonzero(self.wanted[:place])]
        return row


class BatchPooling:
    """Pools each sequence's tokens in one batch. `computed` marks the tokens that are wanted or pooled."""

    def __init__(self, kind: PoolingType, columns: Columns) -> None:
        self._places: dict[int, list[int]] = {}
        if kind != LLAMA_POOLING_TYPE_NONE:
            owners = np.repeat(np.arange(len(columns.seq_counts)), columns.seq_counts)
            for seq_id, place in zip(columns.seq_ids.tolist(), owners.tolist(), strict=True):
                self._places.setdefault(seq_id, []).append(place)
        self.computed = columns.wanted.copy()
        for seq_id, places in self._places.items():
            self._places[seq_id] = [places[row] for row in needed_rows(kind, len(places))]
            self.computed[self._places[seq_id]] = True

    def pool(self, rows: Floats) -> dict[int, Floats]:
        row_of = np.cumsum(self.computed) - 1
        empty = Pool.empty(rows.shape[1])
        return {
            seq_id: empty.adding(rows[row_of[places]]).result() for seq_id, places in self._places.items()
        }
