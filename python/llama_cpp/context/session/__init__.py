"""Saves and restores a context. docs/context.md states the format, which every later release must read."""

from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...arguments import integer, token_array
from ...errors import ContextFullError, SessionFileError
from ...plan import Plan
from ...variant import Adapter
from ..base import Draws
from ..output import Output
from . import container, rows
from .origin import check_same, origin_of


class State(NamedTuple):
    """What a session holds beside the cache."""

    tokens: list[int]
    draws: Draws
    output: Output | None


def save(path: Path, plan: Plan, adapters: tuple[Adapter, ...], state: State) -> None:
    runs = rows.find_runs(plan.native)
    arrays: dict[str, NDArray[Any]] = {
        "tokens": np.array(state.tokens, "<i4"),
        "runs": np.array(runs, "<i4"),
        **rows.marks(plan.native, keeps_tokens=plan.computes_with(adapters)),
        **_output_arrays(state.output),
    }
    header = {
        "origin": origin_of(plan, adapters),
        "seed": state.draws.seed,
        "n_draws": state.draws.n_made,
        "is_one_row": bool(state.output and state.output.is_one_row),
        "arrays": {name: array.size for name, array in arrays.items()},
    }
    n_bytes = sum(array.nbytes for array in arrays.values()) + rows.n_stored_bytes(plan.native)
    container.write(path, header, n_bytes, chain(arrays.values(), rows.dump(plan.native, runs)))


def load(path: Path, plan: Plan, adapters: tuple[Adapter, ...], max_seq_id: int) -> State:
    """Fills the empty cache of `plan`."""
    origin = origin_of(plan, adapters)
    with container.reading(path) as reader:
        try:
            check_same(reader.name, reader.header["origin"], origin)
            return _restore(reader, plan, adapters, max_seq_id)
        except (SessionFileError, ContextFullError):
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise reader.damaged(f"its parts do not fit each other ({error!r:.200})") from None


_DTYPES = {
    "tokens": "<i4",
    "runs": "<i4",
    "row_tokens": "<i4",
    "row_losses": "<i4",
    "states": "<i4",
    "wanted": "u1",
    "logits": "<f4",
    "embeddings": "<f4",
    "pooled_ids": "<i4",
    "pooled": "<f4",
}


def _output_arrays(output: Output | None) -> dict[str, NDArray[Any]]:
    if output is None:
        return {}
    arrays = {"wanted": output.wanted, "logits": output.logits, "embeddings": output.embeddings}
    if output.pooled:
        arrays |= {"pooled_ids": np.array([*output.pooled]), "pooled": np.array([*output.pooled.values()])}
    return {name: np.asarray(array, _DTYPES[name]) for name, array in arrays.items() if array is not None}


def _restore(reader: container.Reader, plan: Plan, adapters: tuple[Adapter, ...], max_seq_id: int) -> State:
    header = reader.header
    arrays = {
        name: reader.read(_DTYPES[name], integer(name, size, 0, 1 << 62))
        for name, size in header["arrays"].items()
    }
    runs = [rows.Run(*run) for run in arrays["runs"].reshape(-1, len(rows.Run._fields)).tolist()]
    _check_room(reader.name, runs, plan, max_seq_id)
    rows.restore(plan.native, runs, arrays, reader)
    if reader.n_left:
        raise reader.damaged("its body holds more than its header describes")
    return State(
        token_array("tokens", arrays["tokens"], plan.network.hyperparams.n_vocab).tolist(),
        Draws(*(integer(key, header[key], 0, 2**64 - 1) for key in ("seed", "n_draws"))),
        _output(arrays, header["is_one_row"], plan, adapters) if "wanted" in arrays else None,
    )


def _check_room(name: str, runs: list[rows.Run], plan: Plan, max_seq_id: int) -> None:
    n_positions = sum(integer("A run's length", run.n_rows, 1) for run in runs if run.source == rows.STORED)
    if n_positions > plan.n_ctx:
        raise ContextFullError(
            f"'{name}' holds {n_positions} positions, but n_ctx is {plan.n_ctx}. Raise n_ctx."
        )
    if (highest := max((run.seq_id for run in runs), default=0)) > max_seq_id:
        raise SessionFileError(
            f"'{name}' holds sequence {highest}, but this context's ids end at {max_seq_id}. Raise n_seq_max."
        )


def _output(
    arrays: dict[str, NDArray[Any]], is_one_row: bool, plan: Plan, adapters: tuple[Adapter, ...]
) -> Output:
    hyperparams, wanted = plan.network.hyperparams, arrays["wanted"] != 0
    n_rows = int(np.count_nonzero(wanted))
    output = Output(wanted, bool(is_one_row) and n_rows == 1, adapters=adapters)
    if "embeddings" in arrays:
        output.embeddings = arrays["embeddings"].reshape(n_rows, hyperparams.n_embd)
    if "logits" in arrays or output.embeddings is None:
        output.logits = arrays["logits"].reshape(n_rows, hyperparams.n_vocab)
    if "pooled" in arrays:
        vectors = arrays["pooled"].reshape(-1, hyperparams.n_embd)
        output.pooled = dict(zip(arrays["pooled_ids"].tolist(), vectors, strict=True))
    return output
