"""A KV cache that the caller manages, and the results of its last decode."""

import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .. import arguments, forking
from ..arguments import INT32_MAX, MAX_SEQ_ID, integer
from ..batch import Batch, Columns
from ..errors import ArgumentError, ContextFullError, EngineError
from ..hyperparams import Hyperparams
from ..model import Model
from ..params import ContextParams
from ..plan import Plan
from ..pooling import check_poolable
from ..safe_files import check_output, output_file, path_text
from ..timings import Stopwatch, Timings, now_ms, report
from ..variant import Adapter, Variant
from .base import Draws
from .cache import Cache
from .output import BatchPooling, Floats, Output
from .samplers import Samplers

_Path: TypeAlias = str | os.PathLike[str]


class Context(Cache, Samplers):
    """Decodes batches into its own cache. It keeps the model's weights alive, even if the model is closed."""

    def __init__(self, model: Model, params: ContextParams | None = None) -> None:
        if not isinstance(model, Model):
            raise arguments.wrong_type("model", model, "a Model")
        if not isinstance(params, ContextParams | None):
            raise arguments.wrong_type("params", params, "a ContextParams")
        self._model = model
        self._params = replace(params) if params else ContextParams()
        loaded = model._loaded()
        if not self._params.embeddings:
            loaded.weights().require_logits("Call Model.embed, or pass ContextParams(embeddings=True).")
        # Its adapters are this context's own. The model's join them at each decode.
        self._variant = Variant(gives="hidden" if self._params.embeddings else "logits")
        self._plan = Plan(loaded.weights(), self._params, self._params.n_seq_max, self._variant)
        if self._params.embeddings:
            check_poolable(self._plan.pooling_type, self._params.pooling_type, loaded.file.name)
        self._max_seq_id = self._params.n_seq_max - 1 if self._params.n_seq_max > 1 else MAX_SEQ_ID
        self._output: Output | None = None
        self._vocabulary = loaded.vocabulary
        self._draws = Draws.start(self._params.seed)
        self._stopwatch = Stopwatch(loaded.weights().load_ms)
        self._lock = threading.RLock()
        forking.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def close(self) -> None:
        """Free the cache. A call that another thread has begun still finishes."""
        self._plan = None
        self._output = None
        self._variant = Variant()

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

    @property
    def pooling_type(self) -> int:
        """One of `LLAMA_POOLING_TYPE_*`: that of the params, else the model's own."""
        return self._open_plan().pooling_type

    # Decoding

    def eval(self, tokens: Sequence[int], n_past: int, n_tokens: int | None = None) -> None:
        """Drop what sequence 0 holds from `n_past` on, and read `tokens` there, or their first `n_tokens`."""
        self.decode(Batch.get_one(tokens, n_tokens, pos_zero=integer("n_past", n_past)))

    def eval_embd(self, embd: ArrayLike, n_past: int, n_tokens: int | None = None) -> None:
        """`eval` for vectors in place of the tokens' embeddings: `(n, n_embd)`, or the same numbers flat."""
        vectors = arguments.float_rows("embd", embd, self._open_plan().network.hyperparams.n_embd)
        if n_tokens is not None:
            vectors = vectors[: integer("n_tokens", n_tokens, 0, len(vectors))]
        self.decode(Batch._of_vectors(vectors, integer("n_past", n_past)))

    def decode(self, batch: Batch) -> None:
        """Add the batch to the cache. If that fails, the cache and the logits stay as they were."""
        if not isinstance(batch, Batch):
            raise arguments.wrong_type("batch", batch, "a Batch")
        columns = batch._columns()
        if not len(columns.inputs):
            raise ArgumentError("There are no tokens to decode.")
        if self._max_seq_id < MAX_SEQ_ID and (highest := max(columns.seq_ids.tolist())) > self._max_seq_id:
            raise ArgumentError(
                f"The batch uses sequence {highest}, but n_seq_max={self._params.n_seq_max} allows ids up "
                f"to {self._max_seq_id}."
            )
        if self._params.logits_all:
            columns.wanted[:] = True
        with self._lock:
            started = now_ms()
            self._output = self._run(columns, batch._is_run)
            self._stopwatch.decoded(started, len(columns.inputs))

    def _run(self, columns: Columns, is_run: bool) -> Output:
        plan, wanted = self._open_plan(), columns.wanted
        if (n_positions := plan.network.n_positions) and (last := columns.positions.max()) >= n_positions:
            raise ContextFullError(
                f"The batch reaches position {last}, but the model has learned only {n_positions} positions. "
                "Shorten the sequence."
            )
        adapters = self._adapters()
        plan.use(
            self._variant._replace(
                adapters=adapters, reads="tokens" if columns.inputs.ndim == 1 else "embeddings"
            )
        )
        output = Output(
            wanted,
            is_run and not self._params.logits_all and np.count_nonzero(wanted) == 1,
            adapters=adapters,
        )
        if not self._params.embeddings:
            output.logits = plan.native.decode(*columns, is_run)
            return output
        pooling = BatchPooling(plan.pooling_type, columns)
        rows = plan.native.decode(*columns._replace(wanted=pooling.computed), is_run)
        output.embeddings, output.pooled = rows[wanted[pooling.computed]], pooling.pool(rows)
        return output

    # Results

    def _last_output(self) -> Output:
        output = self._output
        self._open_plan()
        if output is None:
            raise EngineError("There are no logits or embeddings yet. Call eval or decode first.")
        return output

    def _logits(self, output: Output) -> Floats:
        if output.logits is None:
            assert output.embeddings is not None
            output.logits = self._open_plan().logits_of(output.embeddings, output.adapters)
        return output.logits

    @property
    def logits(self) -> Floats:
        """`(n_vocab,)` after `eval` or a `get_one` batch. Else, or with `logits_all`, one row an output."""
        output = self._last_output()
        return output.shaped(self._logits(output))

    def logits_ith(self, i: int) -> Floats:
        """The logits of the token at place `i` in the last batch. A negative `i` counts from its end."""
        output = self._last_output()
        return output.row(self._logits(output), i, "logits")

    def _embedded(self) -> tuple[Output, Floats]:
        output = self._last_output()
        if output.embeddings is None:
            raise ArgumentError(
                "The last decode gave no embeddings. They need ContextParams(embeddings=True)."
            )
        return output, output.embeddings

    @property
    def embeddings(self) -> Floats:
        """The last layer's normed output, for the tokens and in the shape of `logits`."""
        output, rows = self._embedded()
        return output.shaped(rows).copy()  # so that scaling it in place does not change the logits

    def embeddings_ith(self, i: int) -> Floats:
        """The embedding of the token at place `i` in the last batch."""
        output, rows = self._embedded()
        return output.row(rows, i, "embedding").copy()

    def embeddings_seq(self, seq_id: int) -> Floats:
        """The pooled embedding of the sequence's tokens in the last batch."""
        output, _ = self._embedded()
        if not output.pooled:
            raise ArgumentError(
                "embeddings_seq needs a pooling_type of LLAMA_POOLING_TYPE_MEAN, _CLS or _LAST."
            )
        if self._seq_id(seq_id) not in output.pooled:
            raise ArgumentError(f"The last batch had no token of sequence {seq_id}.")
        return output.pooled[seq_id].copy()

    # What later decodes compute. Rows that the cache holds stay as they are.

    def _adapters(self) -> tuple[Adapter, ...]:
        return (*self._open_plan().network.adapters, *self._variant.adapters)

    def set_causal_attn(self, causal_attn: bool) -> None:
        """Without it, a token also sees the later ones of its sequence in the same batch."""
        with self._lock:
            self._open_plan()
            self._variant = self._variant._replace(is_causal=arguments.flag("causal_attn", causal_attn))

    def apply_lora_from_file(
        self, lora_path: _Path, scale: float = 1.0, base_model_path: _Path | None = None, n_threads: int = 1
    ) -> None:
        """Add a GGUF adapter or a PEFT folder to this context alone. The last two arguments do nothing."""
        adapter = self._open_plan().network.load_lora(lora_path, scale)
        with self._lock:
            self._variant = self._variant._replace(adapters=(*self._variant.adapters, adapter))

    def apply_control_vector(self, data: ArrayLike | None, n_embd: int, il_start: int, il_end: int) -> None:
        """Add row `il - 1` of `data` to each layer's output, from `il_start` to `il_end`.

        A negative bound is open, and `None` clears.
        """
        network = self._open_plan().network
        vectors = {} if data is None else _by_layer(network.hyperparams, data, n_embd, il_start, il_end)
        weights = network.load_control_vectors(vectors)
        with self._lock:
            self._variant = self._variant._replace(control_vectors=weights)

    # Sessions

    def save_session_file(self, session_path: _Path, session_tokens: Sequence[int]) -> None:
        """Write the cache, the last outputs and the random state, with tokens for the caller's own use."""
        from . import session

        path = check_output(output_file(session_path, "session_path"))
        with self._lock:
            plan = self._open_plan()
            tokens = arguments.token_array("session_tokens", session_tokens, plan.network.hyperparams.n_vocab)
            session.save(
                path, plan, self._adapters(), session.State(tokens.tolist(), self._draws, self._output)
            )

    def load_session_file(self, session_path: _Path) -> list[int]:
        """Go back to a saved state, and return its tokens. If that fails, nothing changes."""
        from . import session

        path = Path(path_text(session_path, "session_path"))
        with self._lock:
            plan = Plan(self._open_plan().network, self._params, self._params.n_seq_max, self._variant)
            state = session.load(path, plan, self._adapters(), self._max_seq_id)
            self._open_plan()  # another thread may have closed it meanwhile
            self._plan, self._draws, self._output = plan, state.draws, state.output
        return state.tokens

    # Timings

    @property
    def timings(self) -> Timings:
        self._open_plan()
        return self._stopwatch.read()

    def print_timings(self) -> None:
        """To standard error."""
        print(report(self.timings), file=sys.stderr)

    def reset_timings(self) -> None:
        self._open_plan()
        self._stopwatch.reset()


def _by_layer(
    hyperparams: Hyperparams, data: ArrayLike, n_embd: int, il_start: int, il_end: int
) -> dict[int, Floats]:
    if integer("n_embd", n_embd) != hyperparams.n_embd:
        raise ArgumentError(
            f"The control vector's n_embd is {n_embd}, but the model's is {hyperparams.n_embd}."
        )
    rows = arguments.float_rows("data", data, hyperparams.n_embd)
    if len(rows) > hyperparams.n_layer:
        raise ArgumentError(
            f"data has vectors for {len(rows)} layers, but the model has {hyperparams.n_layer}."
        )
    first, last = integer("il_start", il_start, -INT32_MAX), integer("il_end", il_end, -INT32_MAX)
    top = hyperparams.n_layer - 1
    layers = range(max(first, 1), min(top if last < 0 else last, top) + 1)
    if not layers:
        raise ArgumentError(
            f"il_start={first} to il_end={last} holds none of the layers that take a vector, 1 to {top}. "
            "Give the lower bound first, or -1 for an open one. To clear the vector, pass None as data."
        )
    if len(rows) < layers[0]:
        raise ArgumentError(
            f"data has {len(rows)} row(s), so it reaches none of the layers {layers[0]} to {layers[-1]}. "
            f"Row i is for layer i + 1: to give each the same direction, pass np.tile(direction, ({top}, 1))."
        )
    return {layer: row for layer, row in enumerate(rows, 1) if layer in layers}
