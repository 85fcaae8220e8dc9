"""Which tokens each sequence of the shared context holds, so that a prompt need not be read twice."""

import operator
from collections import OrderedDict
from collections.abc import Collection, Sequence
from itertools import compress, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native

MIN_TRIM = 32  # positions; trimming fewer would have to be repeated on every step


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next(compress(count(), map(operator.ne, a, b)), min(len(a), len(b)))


class Prefix(NamedTuple):
    """Tokens with their cache rows and recurrent states, as `_native.Context` gives and takes them."""

    tokens: list[int]
    rows: NDArray[np.uint8]
    lost: NDArray[np.int32]
    states: Sequence[tuple[int, NDArray[np.uint8]]] = ()  # each after so many tokens


class PrefixCache:
    """A sequence is idle unless the caller names it as busy.

    A record shrinks before its sequence and grows after it. So wherever a change is interrupted, the
    sequence holds at least what its record says, and `repair` can cut off the rest.
    """

    def __init__(self, context: _native.Context, n_sequences: int, n_expendable: int) -> None:
        """A prompt takes over an idle sequence if that loses no more than `n_expendable` tokens by it."""
        self._n_expendable = n_expendable
        self._context = context
        self._n_sequences = n_sequences
        self._held: OrderedDict[int, list[int]] = OrderedDict()  # the least recently used comes first

    def length(self, seq_id: int) -> int:
        return len(self._held[seq_id])

    def extend(self, seq_id: int, tokens: list[int]) -> None:
        """Record tokens that were decoded."""
        self._held[seq_id].extend(tokens)

    def drop_unrecorded(self, seq_id: int) -> None:
        self._context.seq_rm(seq_id, self.length(seq_id), -1)

    def touch(self, seq_id: int) -> None:
        self._held.move_to_end(seq_id)

    def repair(self) -> None:
        for seq_id in self._held:
            self.drop_unrecorded(seq_id)

    def claim(self, prefix: list[int], busy: Collection[int]) -> int:
        """An idle sequence, made to hold as much of `prefix` as any sequence can go on from."""
        source, n_shared = self.longest_match(prefix, busy)
        if source is not None and source not in busy and self.length(source) <= n_shared + self._n_expendable:
            target = source  # goes on from where it is, or repeats its last token for the logits
        else:
            target = self._least_useful(busy)
        if target == source:
            self._truncate(target, n_shared)
        else:
            self._truncate(target, 0)
            if source is not None:
                self._context.seq_share(source, target, n_shared)
                self.extend(target, prefix[:n_shared])
        self.touch(target)
        return target

    def longest_match(self, prefix: list[int], busy: Collection[int]) -> tuple[int | None, int]:
        best, n_best = None, 0
        for seq_id, held in self._held.items():
            # Most sequences fail this quick test, which any that is as good as the best passes.
            if len(held) < n_best or (n_best and held[n_best - 1] != prefix[n_best - 1]):
                continue
            n_common = self._context.resumable(seq_id, common_length(held, prefix))
            can_go_on = seq_id not in busy and len(held) <= n_common + self._n_expendable
            if n_common > n_best or (n_common == n_best > 0 and can_go_on):
                best, n_best = seq_id, n_common
        return best, n_best

    def branch_point(self, tokens: list[int]) -> int:
        """The most that any sequence has in common with them, whether or not it can go on from there."""
        return max((common_length(held, tokens) for held in self._held.values()), default=0)

    def read(self, tokens: list[int]) -> Prefix:
        """As much of them as a sequence can go on from."""
        context = self._context
        seq_id, n_held = self.longest_match(tokens, ())
        seq_id = seq_id or 0
        states = [(n, context.read_state(seq_id, n)) for n, _ in context.seq_states(seq_id) if n <= n_held]
        rows, lost = context.read_rows(seq_id, 0, n_held), context.seq_marks(seq_id)[1][:n_held]
        return Prefix(tokens[:n_held], rows, lost, states)

    def write(self, prefix: Prefix, busy: Collection[int]) -> None:
        """Into an idle sequence."""
        context, seq_id = self._context, self.claim([], busy)
        positions = np.arange(len(prefix.tokens), dtype=np.int32)
        context.restore_rows(seq_id, positions, prefix.rows, prefix.lost.view(np.uint32).tolist())
        for n_rows, state in prefix.states:
            context.restore_state(seq_id, n_rows, True, state)
        context.set_tokens(seq_id, prefix.tokens)
        self.extend(seq_id, prefix.tokens)

    def _least_useful(self, busy: Collection[int]) -> int:
        idle = [seq_id for seq_id in self._held if seq_id not in busy]
        for seq_id in idle:
            if not self._held[seq_id]:
                return seq_id
        if (seq_id := len(self._held)) < self._n_sequences:
            self._held[seq_id] = []
            return seq_id
        return idle[0]

    def _truncate(self, seq_id: int, length: int) -> None:
        del self._held[seq_id][length:]
        self._context.seq_rm(seq_id, length, -1)

    def trim(self, n_positions: int, busy: Collection[int]) -> bool:
        """Cut the end off the idle sequence that was used longest ago. Returns whether there was one.

        Positions that another sequence shares stay in the cache, so one call may free nothing.
        """
        for seq_id, held in self._held.items():
            if held and seq_id not in busy:
                self._truncate(seq_id, max(0, len(held) - max(n_positions, MIN_TRIM)))
                return True
        return False
