"""The cache calls of `Context`. A range of positions is [p0, p1), and a negative bound is open."""

from contextlib import suppress

from .. import _native
from ..arguments import INT32_MAX, integer
from ..errors import ArgumentError
from .base import ContextBase


def _bounds(p0: int, p1: int) -> tuple[int, int]:
    return integer("p0", p0, -INT32_MAX), integer("p1", p1, -INT32_MAX)


def _before_edit(native: _native.Context, seq_id: int) -> None:
    """After a rewind, window and recurrent layers need a replay, which edited rows could no longer give."""
    with suppress(ArgumentError):  # they were edited before, and the next decode says so
        native.catch_up(seq_id)


class Cache(ContextBase):
    def _seq_id(self, seq_id: int, name: str = "seq_id") -> int:
        return integer(name, seq_id, 0, self._max_seq_id)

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
        p0, p1 = _bounds(p0, p1)
        with self._lock:
            native = self._open_plan().native
            for each in native.seq_ids() if seq_id < 0 else [seq_id]:
                if max(p0, 0) < p1 <= native.seq_pos_max(each):
                    _before_edit(native, each)
            native.seq_rm(seq_id, p0, p1)

    def kv_cache_seq_cp(self, seq_id_src: int, seq_id_dst: int, p0: int, p1: int) -> None:
        """Add the source's positions in [p0, p1) to what the destination holds."""
        source, target = self._seq_id(seq_id_src, "seq_id_src"), self._seq_id(seq_id_dst, "seq_id_dst")
        with self._lock:
            self._open_plan().native.seq_cp(source, target, *_bounds(p0, p1))

    def kv_cache_seq_keep(self, seq_id: int) -> None:
        """Drop every other sequence."""
        seq_id = self._seq_id(seq_id)
        with self._lock:
            native = self._open_plan().native
            for other in set(native.seq_ids()) - {seq_id}:
                native.seq_rm(other, -1, -1)

    def kv_cache_seq_add(self, seq_id: int, p0: int, p1: int, delta: int) -> None:
        """Move the positions in [p0, p1) by `delta`, and drop those that fall below 0."""
        self._move(seq_id, p0, p1, 1, integer("delta", delta, -INT32_MAX))

    def kv_cache_seq_shift(self, seq_id: int, p0: int, p1: int, delta: int) -> None:
        """The older name of `kv_cache_seq_add`."""
        self.kv_cache_seq_add(seq_id, p0, p1, delta)

    def kv_cache_seq_div(self, seq_id: int, p0: int, p1: int, d: int) -> None:
        """Divide the positions in [p0, p1) by `d`, rounding down."""
        self._move(seq_id, p0, p1, integer("d", d, 1), 0)

    def _move(self, seq_id: int, p0: int, p1: int, divisor: int, delta: int) -> None:
        seq_id, (p0, p1) = self._seq_id(seq_id), _bounds(p0, p1)
        with self._lock:
            native = self._open_plan().native
            _before_edit(native, seq_id)
            native.seq_move(seq_id, p0, p1, divisor, delta)

    def kv_cache_seq_pos_max(self, seq_id: int) -> int:
        """The sequence's last position, or -1 if it is empty."""
        with self._lock:
            return self._open_plan().native.seq_pos_max(self._seq_id(seq_id))

    def synchronize(self) -> None:
        """Wait for the call that another thread is making, if there is one."""
        with self._lock:
            self._open_plan()

    def kv_cache_defrag(self) -> None:
        """There is nothing to put off: every edit closes its own gaps."""
        self.synchronize()

    def kv_cache_update(self) -> None:
        """There is nothing to put off: a move turns its keys at once."""
        self.synchronize()
