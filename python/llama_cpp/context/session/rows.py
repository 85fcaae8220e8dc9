"""A cache as runs of rows, in each sequence's order. Rows that sequences share are stored once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _native
from .container import PIECE_BYTES, Reader

STORED = -1


class Run(NamedTuple):
    """The next rows of `seq_id`. Unless `source` is `STORED`, they are its rows from `first_row` on."""

    seq_id: int
    n_rows: int
    source: int
    first_row: int


def find_runs(cache: _native.Context) -> list[Run]:
    runs: list[Run] = []
    holders: dict[int, dict[int, int]] = {}  # for each cell and each row that it is, the latest sequence
    for seq_id in cache.seq_ids():
        for row, cell in enumerate(cache.seq_rows(seq_id)[1].tolist()):
            by_row = holders.setdefault(cell, {})
            # A source that has it as the same row can share whole pages again.
            first_row = row if row in by_row else next(iter(by_row), row)
            source = by_row.get(first_row, STORED)
            by_row[row] = seq_id
            last = runs[-1] if row else None
            if last and last.source == source and last.first_row + last.n_rows == first_row:
                runs[-1] = Run(seq_id, last.n_rows + 1, source, last.first_row)
            else:
                runs.append(Run(seq_id, 1, source, first_row))
    return runs


def n_stored_bytes(cache: _native.Context) -> int:
    return cache.token_count * (4 + cache.bytes_per_token) + cache.state_count * cache.state_bytes


class _State(NamedTuple):
    """A state of `seq_id`. Unless `source` is `STORED`, it is that sequence's after `source_rows`."""

    seq_id: int
    n_rows: int
    is_checkpoint: int
    source: int
    source_rows: int


def _states(cache: _native.Context) -> list[_State]:
    states = []
    holders: dict[int, tuple[int, int]] = {}
    for seq_id in cache.seq_ids():
        for n_rows, is_checkpoint in cache.seq_states(seq_id):
            holder = holders.setdefault(cache.state_id(seq_id, n_rows), (seq_id, n_rows))
            source = (STORED, 0) if holder == (seq_id, n_rows) else holder
            states.append(_State(seq_id, n_rows, is_checkpoint, *source))
    return states


def _pieces(cache: _native.Context, n_rows: int) -> Iterator[tuple[int, int]]:
    step = max(1, PIECE_BYTES // max(1, cache.bytes_per_token))
    return ((start, min(step, n_rows - start)) for start in range(0, n_rows, step))


def dump(cache: _native.Context, runs: list[Run]) -> Iterator[NDArray[Any]]:
    """For each stored run, its positions and then its rows. Then the states."""
    positions = {
        seq_id: cache.seq_rows(seq_id)[0] for seq_id in {run.seq_id for run in runs if run.source == STORED}
    }
    for seq_id, n_rows, source, first_row in runs:
        if source == STORED:
            yield positions[seq_id][first_row : first_row + n_rows]
            for start, count in _pieces(cache, n_rows):
                yield cache.read_rows(seq_id, first_row + start, count)
    for state in _states(cache):
        if state.source == STORED:
            yield cache.read_state(state.seq_id, state.n_rows)


def marks(cache: _native.Context, *, keeps_tokens: bool) -> dict[str, NDArray[Any]]:
    """With windows or states: what each row can be computed again from, and which layers have freed it."""
    if not (cache.has_windows or cache.state_bytes) or not cache.seq_ids():
        return {}
    tokens, lost = np.concatenate(
        [cache.seq_marks(seq_id) for seq_id in cache.seq_ids()], axis=1, dtype="<i4"
    )
    arrays = {"row_tokens": tokens, "row_losses": lost} if keeps_tokens else {"row_losses": lost}
    return arrays | {"states": np.array(_states(cache), "<i4")} if cache.state_bytes else arrays


def restore(cache: _native.Context, runs: list[Run], arrays: dict[str, NDArray[Any]], reader: Reader) -> None:
    tokens, lost = (arrays.get(name, np.empty(0, "<i4")) for name in ("row_tokens", "row_losses"))
    for seq_id, n_rows, source, first_row in runs:
        own_lost, lost = lost[:n_rows].view("<u4"), lost[n_rows:]
        if source != STORED:
            cache.seq_share(source, seq_id, n_rows, first_row, n_kept=cache.seq_length(seq_id))
            continue
        positions = reader.read("<i4", n_rows)
        for start, count in _pieces(cache, n_rows):
            rows, piece = reader.read("u1", count * cache.bytes_per_token), slice(start, start + count)
            cache.restore_rows(seq_id, positions[piece], rows, own_lost[piece].tolist())
    states = arrays.get("states", np.empty(0, "<i4")).reshape(-1, len(_State._fields))
    for seq_id, n_rows, is_checkpoint, source, source_rows in states.tolist():
        if source == STORED:
            cache.restore_state(seq_id, n_rows, bool(is_checkpoint), reader.read("u1", cache.state_bytes))
        else:
            cache.copy_state(source, source_rows, seq_id, n_rows, bool(is_checkpoint))
    for seq_id in cache.seq_ids():
        own_tokens, tokens = np.split(tokens, [cache.seq_length(seq_id)])
        cache.set_tokens(seq_id, own_tokens.tolist())
