"""The `kv_cache_*` calls, and the cache's types."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import llama_cpp
from api_support import random_tokens
from llama_cpp import (
    GGML_TYPE_F16,
    GGML_TYPE_F32,
    GGML_TYPE_Q4_0,
    GGML_TYPE_Q8_0,
    ArgumentError,
    Batch,
    Context,
    ContextFullError,
    ContextParams,
    Model,
    UnsupportedError,
)
from native_graphs import ISAS
from tiny_models import exact_logits, write_llama

CACHE_TYPES = [GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0]
EXACT = {"type_k": GGML_TYPE_F32, "type_v": GGML_TYPE_F32}


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """A row of one layer depends on its token and position alone, so NumPy can say what edits give."""
    path = tmp_path_factory.mktemp("one") / "m.gguf"
    return write_llama(path, n_layer=1, head_size=32, rope_dims=24, rope_factors=True, n_ctx_train=4096)


def read(context, seq_id, tokens, positions):
    batch = Batch(len(tokens))
    for token, position in zip(tokens, positions, strict=True):
        batch.add(token, position, [seq_id], True)
    context.decode(batch)
    return context.logits


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_agree_with_numpy(one_layer, seed):
    rng = np.random.default_rng(seed)
    context = Context(Model(one_layer), ContextParams(**EXACT))
    held = [[], [], []]  # (position, token, a mark that shared rows have in common)

    def extend(seq_id, n):
        start = context.kv_cache_seq_pos_max(seq_id) + 1
        tokens = rng.integers(270, size=n).tolist()
        logits = read(context, seq_id, tokens, range(start, start + n))
        held[seq_id] += [(start + i, token, object()) for i, token in enumerate(tokens)]
        positions, tokens, _ = zip(*held[seq_id], strict=True)
        # Logits are about 1, and a key has been turned in F32 a few dozen times at most.
        assert_allclose(logits[-1], exact_logits(one_layer, tokens, positions)[-1], atol=1e-4)

    def move(seq_id, inside, new):
        rows = [
            (new(row[0]), row[1], object()) if inside(row) and new(row[0]) != row[0] else row
            for row in held[seq_id]
        ]
        held[seq_id] = sorted((row for row in rows if row[0] >= 0), key=lambda row: row[0])

    for _ in range(30):
        first, second = rng.permutation(3)[:2].tolist()
        p0, p1 = rng.integers(-20, context.kv_cache_seq_pos_max(first) + 20, 2).tolist()

        def inside(row, p0=p0, p1=p1):
            return p0 <= row[0] and (p1 < 0 or row[0] < p1)

        match rng.choice(["extend", "cp", "add", "div", "keep"], p=[0.25, 0.25, 0.3, 0.15, 0.05]):
            case "extend":
                extend(first, rng.choice([5, 64, 70]))
            case "cp":
                context.kv_cache_seq_cp(first, second, p0, p1)
                added = [row for row in held[first] if inside(row) and row not in held[second]]
                held[second] = sorted(held[second] + added, key=lambda row: row[0])
                extend(second, 1)
            case "add":
                delta = int(rng.integers(-50, 50))
                context.kv_cache_seq_add(first, p0, p1, delta)
                move(first, inside, lambda position, delta=delta: position + delta)
            case "div":
                context.kv_cache_seq_div(first, p0, p1, 3)
                move(first, inside, lambda position: position // 3)
            case "keep":
                context.kv_cache_seq_keep(first)
                held[:] = [rows if seq_id == first else [] for seq_id, rows in enumerate(held)]
        assert context.kv_cache_token_count == len({row[2] for rows in held for row in rows})
        for seq_id, rows in enumerate(held):
            assert context.kv_cache_seq_pos_max(seq_id) == (rows[-1][0] if rows else -1)
        extend(first, 1)

    context.kv_cache_clear()
    assert context._open_plan().native.page_count == 0


@pytest.mark.parametrize(
    "scaling", [{}, {"rope_scaling_type": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN, "rope_freq_scale": 0.25}]
)
@pytest.mark.parametrize(("kind", "tolerance"), list(zip(CACHE_TYPES, [1e-5, 2e-3, 0.03, 0.3], strict=True)))
def test_moving_a_whole_sequence_changes_no_logits(tmp_path, kind, tolerance, scaling):
    """RoPE is relative. The tolerance is one more rounding of the keys."""
    model = Model(write_llama(tmp_path / "m.gguf", head_size=32))
    tokens = random_tokens(100)
    context = Context(model, ContextParams(type_k=kind, type_v=kind, **scaling))
    expected = read(context, 0, tokens, range(100))[-1]
    context.kv_cache_seq_rm(0, 99, -1)
    context.kv_cache_seq_cp(0, 1, -1, -1)

    context.kv_cache_seq_shift(seq_id=1, p0=-1, p1=-1, delta=300)
    context.kv_cache_defrag()
    context.kv_cache_update()

    assert distance(read(context, 1, tokens[-1:], [399])[0], expected) < tolerance
    assert_array_equal(read(context, 0, tokens[-1:], [99])[0], expected)


def test_an_edit_that_cannot_fit_changes_nothing(tiny_gguf):
    context = Context(Model(tiny_gguf), ContextParams(n_ctx=100))
    context.eval(random_tokens(70), 0)
    context.kv_cache_seq_cp(0, 1, -1, -1)
    expected = read(context, 1, [5], [70])
    context.kv_cache_seq_rm(1, 70, -1)

    with pytest.raises(ContextFullError, match="140 tokens"):
        context.kv_cache_seq_add(1, -1, -1, 5)  # the rows would no longer be shared
    with pytest.raises(ArgumentError, match="would move past"):
        context.kv_cache_seq_add(1, 60, -1, 2**31 - 65)

    assert context.kv_cache_token_count == 70
    assert_array_equal(read(context, 1, [5], [70]), expected)


@pytest.mark.parametrize(
    ("call", "arguments", "name"),
    [
        ("cp", (0, 4, 0, -1), "seq_id_dst"),
        ("cp", (-1, 1, 0, -1), "seq_id_src"),
        ("keep", (-1,), "seq_id"),
        ("add", (0, 0, -1, 2**31), "delta"),
        ("div", (0, 0, -1, 0), "d must"),
        ("pos_max", (4,), "seq_id"),
    ],
)
def test_a_bad_argument_is_named(tiny_gguf, call, arguments, name):
    context = Context(Model(tiny_gguf), ContextParams(n_seq_max=4))
    with pytest.raises(ArgumentError, match=name):
        getattr(context, f"kv_cache_seq_{call}")(*arguments)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("type_k", "type_v", "least", "most"),
    [
        (GGML_TYPE_Q8_0, GGML_TYPE_Q8_0, 1e-3, 0.02),
        (GGML_TYPE_Q4_0, GGML_TYPE_F16, 0.02, 0.2),
        (GGML_TYPE_F32, GGML_TYPE_Q4_0, 0.02, 0.2),
    ],
)
def test_a_quantized_cache_is_close_and_keeps_the_same_bits(
    tmp_path, monkeypatch, isa, type_k, type_v, least, most
):
    """Rounding to 8 bits errs by about 0.5% of a value, and to 4 bits by 9%."""
    monkeypatch.setenv("LLAMA_CPP_CPU", isa)
    path = write_llama(tmp_path / "m.gguf", head_size=64)
    tokens = random_tokens(300)
    model = Model(path, type_k=type_k, type_v=type_v)
    whole = model.eval(tokens, logits_all=True)
    assert least < distance(whole, exact_logits(path, tokens)) < most

    context = Context(model, ContextParams(type_k=type_k, type_v=type_v, n_threads=1))
    for start, end in [(0, 3), (3, 4), (4, 70), (70, 299), (299, 300)]:
        context.eval(tokens[start:end], start)
        assert_array_equal(context.logits, whole[end - 1])


def test_a_quantized_cache_takes_its_formats_bytes(one_layer):
    model = Model(one_layer)
    contexts = [Context(model, ContextParams(type_k=kind, type_v=kind)) for kind in CACHE_TYPES]
    # A key and a value for each of two heads, each one block.
    assert [each._open_plan().native.bytes_per_token for each in contexts] == [
        4 * 128,
        4 * 64,
        4 * 34,
        4 * 18,
    ]


def test_a_head_that_is_not_whole_blocks_is_refused(tiny_gguf):
    with pytest.raises(UnsupportedError, match=r"Q8_0.*multiple of 32.*is 16"):
        Context(Model(tiny_gguf), ContextParams(type_v=GGML_TYPE_Q8_0))
