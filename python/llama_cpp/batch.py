"""The tokens of one `Context.decode`."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from . import arguments
from .arguments import INT32_MAX, MAX_SEQ_ID, integer
from .errors import ArgumentError
from .memory import allocating

MAX_ENTRIES = 1 << 24  # of max_n_token times max_n_seq

_Ints = NDArray[np.int32]


class Columns(NamedTuple):
    """The arrays that the native `decode` takes."""

    inputs: _Ints | NDArray[np.float32]
    positions: _Ints
    seq_counts: _Ints
    seq_ids: _Ints
    wanted: NDArray[np.bool_]


class Batch:
    """Room for `max_n_token` tokens, each with a position, up to `max_n_seq` sequences and a logits flag.

    With `n_embd`, a token is a vector of that many floats in place of an id.
    """

    def __init__(self, max_n_token: int, n_embd: int = 0, max_n_seq: int = 1) -> None:
        self._capacity = integer("max_n_token", max_n_token, 1, MAX_ENTRIES)
        self._width = integer("max_n_seq", max_n_seq, 1, min(MAX_SEQ_ID + 1, MAX_ENTRIES // self._capacity))
        n_embd = integer("n_embd", n_embd, 0, INT32_MAX // self._capacity)
        row_bytes = 4 * (n_embd + 3 + self._width) + 1
        with allocating(f"a Batch of {self._capacity:,} tokens", self._capacity * row_bytes):
            self._vectors = np.zeros((self._capacity, n_embd), np.float32) if n_embd else None
            # Setting an item of an `array` checks its type and size, and costs far less than with NumPy.
            self._tokens = array("i", [0]) * self._capacity
            self._positions = array("i", [0]) * self._capacity
            self._seq_counts = array("i", [1]) * self._capacity
            self._seq_ids = array("i", [0]) * (self._capacity * self._width)
            self._wanted = array("b", [0]) * self._capacity
        self._n_tokens = 0
        self._is_run = False  # made by get_one: the all_* fields place the tokens
        self._pos_zero, self._pos_step, self._seq_id = 0, 0, 0

    @classmethod
    def get_one(
        cls, tokens: Sequence[int], n_tokens: int | None = None, pos_zero: int = 0, seq_id: int = 0
    ) -> Self:
        """A run of one sequence, with logits for its last token.

        Decoding it first drops what the sequence holds from `pos_zero` on.
        """
        ids = arguments.token_array("tokens", tokens)
        n_tokens = len(ids) if n_tokens is None else integer("n_tokens", n_tokens, 0, len(ids))
        batch = cls(max(len(ids), 1))
        batch._tokens[: len(ids)] = array("i", ids.tobytes())
        batch._is_run = True
        batch._place(n_tokens, integer("pos_zero", pos_zero), 1, integer("seq_id", seq_id, 0, MAX_SEQ_ID))
        return batch

    @classmethod
    def _of_vectors(cls, vectors: NDArray[np.float32], pos_zero: int) -> Self:
        """`get_one` for embeddings."""
        batch = cls.get_one([0] * len(vectors), pos_zero=pos_zero)
        batch._vectors = vectors
        return batch

    def _place(self, n_tokens: int, pos_zero: int, pos_step: int, seq_id: int) -> None:
        if self._is_run and n_tokens:
            integer("The last position", pos_zero + pos_step * (n_tokens - 1))
            self._positions[:n_tokens] = array("i", [pos_zero + pos_step * i for i in range(n_tokens)])
            self._seq_ids[:n_tokens] = array("i", [seq_id]) * n_tokens
            self._wanted[:n_tokens] = array("b", bytes(n_tokens - 1) + b"\1")
        self._n_tokens, self._pos_zero, self._pos_step, self._seq_id = n_tokens, pos_zero, pos_step, seq_id

    def add(self, token: Any, pos: int, seq_ids: Sequence[int], logits: bool) -> None:
        """Append a token that belongs to each of `seq_ids`."""
        i = self._n_tokens
        # The usual case, with as few steps as can be. All else, errors too, takes the checked way.
        seq_id = seq_ids[0] if type(seq_ids) is list and len(seq_ids) == 1 else -1
        try:
            self._tokens[i] = token
            self._positions[i] = pos
            self._seq_ids[i * self._width] = seq_id
            is_plain = self._vectors is None and token >= 0 and pos >= 0 and 0 <= seq_id <= MAX_SEQ_ID
        except (TypeError, IndexError, OverflowError):
            is_plain = False
        if is_plain:
            self._seq_counts[i] = 1
        else:
            self._write_checked(i, token, pos, seq_ids)
        self._wanted[i] = 1 if logits else 0
        self._n_tokens = i + 1

    def _write_checked(self, i: int, token: Any, pos: int, seq_ids: Sequence[int]) -> None:
        if i == self._capacity:
            raise ArgumentError(f"The batch is full: its max_n_token is {i:,}. Decode it, then call clear().")
        if not arguments.is_sequence(seq_ids):
            raise arguments.wrong_type("seq_ids", seq_ids, "a sequence of integers")
        ids = list(seq_ids)
        if not 1 <= len(ids) <= self._width:
            raise ArgumentError(f"seq_ids has {len(ids)} ids, but needs from 1 to max_n_seq={self._width}.")
        self.set_token(i, token)
        self.set_pos(i, pos)
        self.set_n_seq_id(i, len(ids))
        for j, seq_id in enumerate(ids):
            self.set_seq_id(i, j, seq_id)

    def clear(self) -> None:
        """Empty the batch, for `add` to fill again."""
        self._n_tokens = 0
        self._is_run = False

    @property
    def n_tokens(self) -> int:
        return self._n_tokens

    @n_tokens.setter
    def n_tokens(self, value: int) -> None:
        n_tokens = integer("n_tokens", value, 0, self._capacity)
        self._place(n_tokens, self._pos_zero, self._pos_step, self._seq_id)

    @property
    def all_pos_zero(self) -> int:
        """The first position of a `get_one` batch."""
        return self._pos_zero

    @all_pos_zero.setter
    def all_pos_zero(self, value: int) -> None:
        self._place(self._n_tokens, integer("all_pos_zero", value), self._pos_step, self._seq_id)

    @property
    def all_pos_one(self) -> int:
        """The step between the positions of a `get_one` batch."""
        return self._pos_step

    @all_pos_one.setter
    def all_pos_one(self, value: int) -> None:
        self._place(self._n_tokens, self._pos_zero, integer("all_pos_one", value), self._seq_id)

    @property
    def all_seq_id(self) -> int:
        """The sequence of a `get_one` batch."""
        return self._seq_id

    @all_seq_id.setter
    def all_seq_id(self, value: int) -> None:
        seq_id = integer("all_seq_id", value, 0, MAX_SEQ_ID)
        self._place(self._n_tokens, self._pos_zero, self._pos_step, seq_id)

    def _index(self, i: int) -> int:
        return integer("The index in the batch", i, 0, self._capacity - 1)

    def _seq_index(self, i: int, j: int) -> int:
        return self._index(i) * self._width + integer("The index among the sequences", j, 0, self._width - 1)

    def get_token(self, i: int) -> Any:
        return self._tokens[self._index(i)] if self._vectors is None else self._vectors[self._index(i)].copy()

    def set_token(self, i: int, token: Any) -> None:
        if self._vectors is None:
            self._tokens[self._index(i)] = integer("token", token)
            return
        rows = arguments.float_rows("In a batch with n_embd, a token", token, self._vectors.shape[1])
        if len(rows) != 1:
            raise ArgumentError(f"A token is {self._vectors.shape[1]} numbers, not {rows.size}.")
        self._vectors[self._index(i)] = rows[0]

    def get_pos(self, i: int) -> int:
        return self._positions[self._index(i)]

    def set_pos(self, i: int, pos: int) -> None:
        self._positions[self._index(i)] = integer("pos", pos)

    def get_n_seq_id(self, i: int) -> int:
        return self._seq_counts[self._index(i)]

    def set_n_seq_id(self, i: int, n_seq_id: int) -> None:
        self._seq_counts[self._index(i)] = integer("n_seq_id", n_seq_id, 1, self._width)

    def get_seq_id(self, i: int, j: int) -> int:
        return self._seq_ids[self._seq_index(i, j)]

    def set_seq_id(self, i: int, j: int, seq_id: int) -> None:
        self._seq_ids[self._seq_index(i, j)] = integer("seq_id", seq_id, 0, MAX_SEQ_ID)

    def get_logits(self, i: int) -> bool:
        return bool(self._wanted[self._index(i)])

    def set_logits(self, i: int, logits: bool) -> None:
        self._wanted[self._index(i)] = 1 if logits else 0

    def _columns(self) -> Columns:
        n = self._n_tokens
        seq_counts = np.frombuffer(self._seq_counts[:n], np.int32)
        seq_ids = np.frombuffer(self._seq_ids[: n * self._width], np.int32)
        if self._width > 1:
            seq_ids = seq_ids.reshape(n, self._width)[np.arange(self._width) < seq_counts[:, None]]
        return Columns(
            np.frombuffer(self._tokens[:n], np.int32) if self._vectors is None else self._vectors[:n],
            np.frombuffer(self._positions[:n], np.int32),
            seq_counts,
            seq_ids,
            np.frombuffer(self._wanted[:n], np.bool_),
        )
