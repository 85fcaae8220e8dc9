"""Layers with a sliding window free their old pages, and a rewind computes them again."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import llama_cpp
from api_support import edited_gguf, random_tokens
from llama_cpp import ArgumentError, Context, ContextParams, Model, _native
from llama_cpp.building import ModelGraph
from llama_cpp.graph import Rope
from native_graphs import F32, ISAS, decode, plan
from tiny_models import write_llama

TOKENS = random_tokens(900)
WINDOWS = (40, None, 100)


def three_layers(isa=None, **options):
    """One layer of attention for each of the windows."""
    rng, backend = np.random.default_rng(0), _native.Backend(isa)
    g = ModelGraph(backend)
    x = g.embed(g._operand(rng.standard_normal((272, 32))))
    for window in WINDOWS:
        mixed = g.heads(g.mul_mat(rng.standard_normal((96, 32)) / 4, g.rms_norm(x)), 16)
        q, k = (g.rope(mixed[:, i : i + 2], Rope(16, pairs_halves=True)) for i in (0, 2))
        x = x + g.attention(q, k, mixed[:, 4:], window=window)
    return plan(x, backend, n_ubatch=150, **options)


def read(context, end, first=0, seq_id=0, tokens=TOKENS):
    return decode(context, tokens[first:end], range(first, end), [[seq_id]] * (end - first), rewind=True)


@pytest.fixture(scope="module")
def whole():
    return read(three_layers(), len(TOKENS))


def test_pages_follow_the_window():
    context = three_layers()
    read(context, 300)
    for position in range(300, 900):
        read(context, position + 1, position)
    # All 15 of the full layer. Then what ends at 900 and at the prompt's end, with a page of slack.
    assert context.page_count == 15 + (3 + 2) + (4 + 3)
    context.clear()
    assert context.page_count == 0


@pytest.mark.parametrize("isa", ISAS)
def test_any_rewind_or_copy_gives_the_bits_of_reading_straight_through(isa):
    expected, context = read(three_layers(isa), len(TOKENS)), three_layers(isa)
    rng, lengths = np.random.default_rng(1), [0, 0, 0]
    for _ in range(60):
        seq_id, other = rng.permutation(3)[:2].tolist()
        first = int(rng.integers(lengths[seq_id] + 1)) if rng.random() < 0.4 else lengths[seq_id]
        if rng.random() < 0.2:
            context.seq_rm(other, -1, -1)
            context.seq_cp(seq_id, other, 0, first)
            lengths[other] = first
        elif first < len(TOKENS):
            end = lengths[seq_id] = min(len(TOKENS), first + int(rng.choice([1, 1, 7, 400])))
            assert_array_equal(read(context, end, first, seq_id), expected[first:end])


def test_a_rewind_replays_from_the_last_prompt(whole):
    context = three_layers()
    read(context, 500)
    for position in range(500, 900):
        read(context, position + 1, position)
    context.set_tokens(0, [-1] * 400 + TOKENS[400:])  # so a replay from further back would raise
    assert_array_equal(read(context, 650, 640), whole[640:650])


def test_a_failed_rewind_leaves_the_cache_as_it_was(whole):
    context = three_layers()
    read(context, 800)
    with pytest.raises(ArgumentError, match="token id"):
        decode(context, [5, 999], [300, 301], rewind=True)
    assert context.token_count == 800
    assert_array_equal(read(context, 900, 800), whole[800:])


def test_a_shift_keeps_what_the_window_sees_but_cannot_be_replayed():
    freeing, keeping = three_layers(cache=F32), three_layers(cache=F32)
    for context in (freeing, keeping):
        read(context, 700)
    lost = freeing.seq_marks(0)[1]
    assert lost[:500].all() and not lost[600:].any()

    freeing.seq_rm(0, 5, 333)
    freeing.seq_move(0, 333, -1, 1, -328)
    keeping.seq_rm(0, 5, 333)
    # RoPE sees only distances, and the window layers see none of the first five.
    keeping.seq_move(0, 0, 5, 1, 328)
    assert_allclose(decode(freeing, [7], [372]), decode(keeping, [7], [700]), atol=1e-4)

    with pytest.raises(ArgumentError, match="window layers have freed"):
        decode(freeing, [7], [100], rewind=True)
    assert freeing.seq_length(0) == 373
    assert_array_equal(read(freeing, 6, 5), read(three_layers(cache=F32), 6)[5:])


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    plain = write_llama(folder / "plain.gguf", n_ctx_train=1024)
    return Model(edited_gguf(plain, folder / "m.gguf", {"llama.attention.sliding_window": 30}))


def test_a_session_holds_what_was_freed_and_how_to_get_it_again(windowed, tmp_path):
    first, second = (Context(windowed, ContextParams(n_seq_max=2)) for _ in range(2))
    first.eval(TOKENS[:600], 0)
    first.kv_cache_seq_cp(0, 1, 0, 300)
    first.save_session_file(tmp_path / "s", TOKENS[:600])
    second.load_session_file(tmp_path / "s")
    assert second._open_plan().native.page_count == first._open_plan().native.page_count == 3
    for seq_id, n_past in ((0, 600), (1, 300)):
        second.decode(llama_cpp.Batch.get_one([5], pos_zero=n_past, seq_id=seq_id))
        assert_array_equal(second.logits, windowed.eval([*TOKENS[:n_past], 5]))


def test_rows_of_another_control_vector_are_not_replayed(windowed):
    context = Context(windowed)
    context.eval(TOKENS[:600], 0)
    context.apply_control_vector(np.ones(windowed.n_embd), windowed.n_embd, 1, 1)
    context.eval([5], 590)
    with pytest.raises(ArgumentError, match="window layers have freed"):
        context.eval([5], 200)
