"""A KV cache that the caller manages, and the logits of its last decode."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .. import arguments, forking
from ..arguments import INT32_MAX, MAX_SEQ_ID, integer
from ..batch import Batch
from ..errors import ArgumentError, EngineError
from ..model import Model
from ..params import ContextParams
from ..plan import Plan
from ..timings import Stopwatch
from .base import Draws
from .samplers import Samplers


class _Output(NamedTuple):
    rows: NDArray[np.float32]
    wanted: NDArray[np.bool_]  # for each place in the batch, whether it has a row
    is_one_row: bool


class Context(Samplers):
    """Decodes batches into its own cache. It keeps the model's weights alive, even if the model is closed."""

    def __init__(self, model: Model, params: ContextParams | None = None) -> None:
        if not isinstance(model, Model):
            raise arguments.wrong_type("model", model, "a Model")
        if not isinstance(params, ContextParams | None):
            raise arguments.wrong_type("params", params, "a ContextParams")
        self._model = model
        self._params = replace(params) if params else ContextParams()
        self._plan = Plan(model._loaded().weights(), self._params, self._params.n_seq_max)
        self._max_seq_id = self._params.n_seq_max - 1 if self._params.n_seq_max > 1 else MAX_SEQ_ID
        self._output: _Output | None = None
        self._vocabulary = model._loaded().vocabulary
        self._draws = Draws.start(self._params.seed)
        self._stopwatch = Stopwatch(0.0)
        self._lock = threading.RLock()
        forking.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def close(self) -> None:
        """Free the cache. A call that another thread has begun still finishes."""
        self._plan = None
        self._output = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def model(self) -> Model:
        return self._model

    @property
    def n_ctx(self) -> int:
        """The most positions that the cache may hold, over all sequences."""
        return self._open_plan().n_ctx

    @property
    def n_batch(self) -> int:
        self._open_plan()
        return self._params.n_batch

    @property
    def n_ubatch(self) -> int:
        """The most tokens that are computed at once."""
        return self._open_plan().n_ubatch

    @property
    def n_seq_max(self) -> int:
        return self._open_plan().n_sequences

    def eval(self, tokens: Sequence[int], n_past: int) -> None:
        """Drop what sequence 0 holds from position `n_past` on, and read `tokens` there."""
        self.decode(Batch.get_one(tokens, pos_zero=integer("n_past", n_past)))

    def decode(self, batch: Batch) -> None:
        """Add the batch to the cache. If that fails, the cache and the logits stay as they were."""
        if not isinstance(batch, Batch):
            raise arguments.wrong_type("batch", batch, "a Batch")
        tokens, positions, seq_counts, seq_ids, wanted = batch._columns()
        if not len(tokens):
            raise ArgumentError("There are no tokens to decode.")
        if self._max_seq_id < MAX_SEQ_ID and (highest := max(seq_ids.tolist())) > self._max_seq_id:
            raise ArgumentError(
                f"The batch uses sequence {highest}, but n_seq_max={self._params.n_seq_max} allows ids up "
                f"to {self._max_seq_id}."
            )
        logits_all = self._params.logits_all
        if logits_all:
            wanted[:] = True
        with self._lock:
            native = self._open_plan().native
            rows = native.decode(tokens, positions, seq_counts, seq_ids, wanted, batch._is_run)
            self._output = _Output(rows, wanted, batch._is_run and not logits_all and len(rows) == 1)

    def _last_output(self) -> _Output:
        output = self._output
        self._open_plan()
        if output is None:
            raise EngineError("There are no logits yet. Call eval or decode first.")
        return output

    @property
    def logits(self) -> NDArray[np.float32]:
        """`(n_vocab,)` after `eval` or a `get_one` batch. Else, or with `logits_all`, one row an output."""
        output = self._last_output()
        return output.rows[0] if output.is_one_row else output.rows

    def logits_ith(self, i: int) -> NDArray[np.float32]:
        """The logits of the token at place `i` in the last batch. A negative `i` counts from its end."""
        rows, wanted, _ = self._last_output()
        place = integer("The place in the batch", i, -len(wanted), len(wanted) - 1)
        if not wanted[place]:
            raise ArgumentError(f"The token at place {i} has no logits, as the batch did not ask for them.")
        row: NDArray[np.float32] = rows[np.count_nonzero(wanted[:place])]
        return row

    @property
    def kv_cache_token_count(self) -> int:
        """Positions in the cache. One that several sequences share counts once."""
        with self._lock:
            return self._open_plan().native.token_count

    def kv_cache_clear(self) -> None:
        with self._lock:
            self._open_plan().native.clear()

    def kv_cache_seq_rm(self, seq_id: int, p0: int, p1: int) -> None:
        """Drop the positions in [p0, p1). A negative id is every sequence, and a negative bound is open."""
        seq_id = integer("seq_id", seq_id, -INT32_MAX, self._max_seq_id)
        p0, p1 = integer("p0", p0, -INT32_MAX), integer("p1", p1, -INT32_MAX)
        with self._lock:
            self._open_plan().native.seq_rm(seq_id, p0, p1)
