"""Pages, sharing, removal and failure in the native cache."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from llama_cpp import ArgumentError, ContextFullError
from native_graphs import decode, open_llama
from tiny_models import write_llama

PAGE = 64
TOKENS = np.random.default_rng(0).integers(0, 270, 200).tolist()


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """With one layer, a cached row depends on its own token and position only. So after any edit, the
    right logits are those of a fresh context that reads what is left."""
    return write_llama(tmp_path_factory.mktemp("one") / "m.gguf", n_layer=1)


@pytest.mark.parametrize("seed", range(8))
def test_random_edits_agree_with_lists(one_layer, seed):
    rng = np.random.default_rng(seed)
    context, fresh = open_llama(one_layer, n_ubatch=50), open_llama(one_layer)
    held = [[] for _ in range(4)]  # (position, token, a mark that shared rows have in common)

    def extend(ids, start, n, rewind=False):
        rows = [(start + i, int(rng.integers(270)), object()) for i in range(n)]
        logits = decode(context, [row[1] for row in rows], [row[0] for row in rows], [ids] * n, rewind=rewind)
        for each in ids:
            held[each] = [row for row in held[each] if row[0] < start] + rows
        fresh.clear()
        positions, tokens, _ = zip(*held[ids[0]], strict=True)
        assert_array_equal(logits, decode(fresh, tokens, positions)[-n:])

    for _ in range(80):
        first, second = rng.permutation(4)[:2].tolist()
        end = max((row[0] + 1 for each in (first, second) for row in held[each]), default=0)
        p0, p1 = sorted(rng.integers(0, end + 1, 2).tolist())
        match rng.integers(6):
            case 0 | 1:
                extend([first], end, rng.choice([1, 5, PAGE, 90]))
            case 2:
                extend([first, second], end, rng.choice([1, 70]))
            case 3:
                extend([first], p0, 3, rewind=True)
            case 4:
                context.seq_rm(first, p0, p1)
                held[first] = [row for row in held[first] if not p0 <= row[0] < p1]
            case 5:
                n_rows = int(rng.integers(len(held[first]) + 1))
                context.seq_share(first, second, n_rows)
                held[second] = held[first][:n_rows]
        assert [context.seq_length(each) for each in range(4)] == [len(rows) for rows in held]
        assert context.token_count == len({row[2] for rows in held for row in rows})

    context.seq_rm(-1, -1, -1)
    assert (context.token_count, context.page_count) == (0, 0)


def test_pages_follow_use_and_are_shared_until_written(tiny_gguf):
    context = open_llama(tiny_gguf)
    assert context.page_count == 0
    decode(context, TOKENS[:130])
    context.seq_share(0, 1, 130)
    assert context.page_count == 3
    decode(context, [5], [130], [[1]])
    assert context.page_count == 4
    context.seq_rm(0, -1, -1)
    assert context.page_count == 3


@pytest.mark.parametrize("rewind_to", [None, 0, 64, 100])
def test_a_decode_that_fails_late_leaves_the_cache_as_it_was(tiny_gguf, rewind_to):
    expected = decode(open_llama(tiny_gguf), TOKENS[:151])[-1:]
    context = open_llama(tiny_gguf, n_ubatch=16)
    decode(context, TOKENS[:150])
    start = 150 if rewind_to is None else rewind_to

    with pytest.raises(ArgumentError, match="token id 9999"):
        decode(context, [7] * 99 + [9999], range(start, start + 100), rewind=rewind_to is not None)

    assert (context.token_count, context.page_count) == (150, 3)
    assert_array_equal(decode(context, TOKENS[150:151], [150]), expected)


def test_an_interrupted_decode_leaves_the_cache_as_it_was(tiny_gguf):
    context = open_llama(tiny_gguf)
    expected = decode(context, TOKENS)[-1:]
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            decode(context, [7] * 200_000, range(100, 200_100), wanted=False, rewind=True)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_array_equal(decode(context, TOKENS[-1:], [199], rewind=True), expected)


def test_limits_count_shared_rows_once_and_rewound_rows_not_at_all(tiny_gguf):
    context = open_llama(tiny_gguf)
    context.set_limits(100, 90, 1 << 30)
    decode(context, TOKENS[:80], sequences=[[0, 1]] * 80)
    with pytest.raises(ContextFullError, match=r"91 tokens.*at most 90"):
        decode(context, TOKENS[:11], range(80, 91))
    decode(context, TOKENS[:20], [80 + i // 2 for i in range(20)], [[0], [1]] * 10)
    with pytest.raises(ContextFullError, match=r"101 tokens.*n_ctx is 100"):
        decode(context, [1], [0], [[2]])
    decode(context, TOKENS[:5], range(85, 90), rewind=True)
    assert context.token_count == 100


def test_many_short_sequences_cannot_take_all_memory(tiny_gguf):
    context = open_llama(tiny_gguf)
    context.set_limits(100, 100, 5 * PAGE * context.bytes_per_token)
    with pytest.raises(MemoryError, match="fewer sequences"):
        decode(context, [1] * 6, [0] * 6, [[each] for each in range(6)])
    assert context.page_count == 0
    decode(context, [1] * 5, [0] * 5, [[each] for each in range(5)])


@pytest.mark.parametrize(
    ("positions", "sequences", "message"),
    [
        ([3, 3], [[0], [0]], "already reaches 3"),
        ([0, 1], [[1, 1], [1]], "already reaches 0"),
        ([-1, 0], [[0], [0]], "negative"),
        ([0, 1], [[0], []], "no sequence"),
        ([0, 1], [[0], [65536]], "sequence id 65536"),
    ],
)
def test_a_bad_batch_is_refused_whole(tiny_gguf, positions, sequences, message):
    context = open_llama(tiny_gguf)
    with pytest.raises(ArgumentError, match=message):
        decode(context, [1, 2], positions, sequences)
    assert context.token_count == 0
