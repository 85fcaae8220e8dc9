import numpy as np
import pytest

from llama_cpp import ArgumentError, ArgumentTypeError, Batch


def rows(batch):
    return [
        (
            batch.get_token(i),
            batch.get_pos(i),
            [batch.get_seq_id(i, j) for j in range(batch.get_n_seq_id(i))],
            batch.get_logits(i),
        )
        for i in range(batch.n_tokens)
    ]


def test_add_and_the_setters_fill_the_same_batch():
    expected = [(7, 0, [2, 0, 65535], False), (8, 5, [1], True)]
    added, set_up = Batch(4, 0, 3), Batch(max_n_token=4, n_embd=0, max_n_seq=3)
    for i, (token, pos, seq_ids, logits) in enumerate(expected):
        added.add(np.int64(token), pos, seq_ids, logits)
        set_up.set_token(i, token)
        set_up.set_pos(i, pos)
        set_up.set_n_seq_id(i, len(seq_ids))
        for j, seq_id in enumerate(seq_ids):
            set_up.set_seq_id(i, j, seq_id)
        set_up.set_logits(i, logits)
    set_up.n_tokens = 2
    assert rows(added) == rows(set_up) == expected

    added.clear()
    added.add(9, 1, [4], True)
    added.add(9, 2, np.array([5]), False)
    assert rows(added) == [(9, 1, [4], True), (9, 2, [5], False)]


def test_get_one_follows_its_all_fields():
    batch = Batch.get_one(tokens=(5, 6, 7), n_tokens=2, pos_zero=10, seq_id=3)
    assert (batch.all_pos_zero, batch.all_pos_one, batch.all_seq_id) == (10, 1, 3)
    assert rows(batch) == [(5, 10, [3], False), (6, 11, [3], True)]
    batch.n_tokens, batch.all_pos_zero, batch.all_pos_one, batch.all_seq_id = 3, 1, 2, 0
    assert rows(batch) == [(5, 1, [0], False), (6, 3, [0], False), (7, 5, [0], True)]


@pytest.mark.parametrize(
    ("row", "error", "named"),
    [
        ((-1, 0, [0]), ArgumentError, "token"),
        ((2**31, 0, [0]), ArgumentError, "token"),
        ((1.0, 0, [0]), ArgumentTypeError, "token"),
        ((1, -1, [0]), ArgumentError, "pos"),
        ((1, 0, [65536]), ArgumentError, "seq_id"),
        ((1, 0, [-1]), ArgumentError, "seq_id"),
        ((1, 0, []), ArgumentError, "seq_ids"),
        ((1, 0, [0, 1]), ArgumentError, "max_n_seq"),
        ((1, 0, 0), ArgumentTypeError, "seq_ids"),
    ],
)
def test_a_bad_row_is_not_added(row, error, named):
    batch = Batch(2, 0, 1)
    batch.add(3, 0, [0], True)
    with pytest.raises(error, match=named):
        batch.add(*row, True)
    assert rows(batch) == [(3, 0, [0], True)]


def test_limits():
    batch = Batch(1, 0, 1)
    batch.add(3, 0, [0], True)
    with pytest.raises(ArgumentError, match="full"):
        batch.add(4, 1, [0], True)
    for refused in (
        lambda: batch.get_token(1),
        lambda: batch.set_pos(-1, 0),
        lambda: batch.set_seq_id(0, 1, 0),
        lambda: setattr(batch, "n_tokens", 2),
        lambda: Batch(0, 0, 1),
        lambda: Batch(2**20, 0, 2**16),
        lambda: Batch(2**20, 2**12),
        lambda: Batch.get_one([1, 2], 3, 0, 0),
        lambda: Batch.get_one([1, 2], 2, 2**31 - 1, 0),
    ):
        with pytest.raises(ArgumentError):
            refused()
