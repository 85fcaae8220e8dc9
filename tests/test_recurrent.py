"""Recurrent layers keep a state per sequence through copies, rewinds, sessions, prefixes and guesses."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from agent_support import Voice
from api_support import Spy, edited_gguf, plain_loop, random_tokens, script
from hf_models import converted, make_llama
from llama_cpp import ArgumentError, Batch, Context, ContextParams, Llama, Model, OutOfMemoryError, _native
from llama_cpp.building import ModelGraph
from llama_cpp.graph import Rope
from llama_cpp.scheduling import batcher, drafters
from native_graphs import ISAS, decode, plan
from test_architectures import IN_BOTH
from test_speculation import oracle
from vocab_files import bpe_keys

TOKENS = random_tokens(500)
# Qwen 3.5's: a reply starts inside a thought, which the history then leaves out.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
)


def hybrid(isa=None, windows=(None, 40), **options):
    """A recurrent layer before each layer of attention, and one at the end."""
    rng, backend = np.random.default_rng(0), _native.Backend(isa)
    g = ModelGraph(backend)
    x = g.embed(g._operand(rng.standard_normal((272, 32))))

    def recurrent(x):
        mixed = g.mul_mat(rng.standard_normal((56, 32)) / 4, g.rms_norm(x))
        constants = {"taps": rng.standard_normal((52, 4)), "rates": [-0.002, -0.5]}
        h = g._gated_delta(
            mixed[:, :52], mixed[:, 52:54], mixed[:, 54:], n_key_heads=1, key_size=10, **constants
        )
        return x + g.rms_norm(h).reshape(*x.shape)

    for window in windows:
        x = recurrent(x)
        mixed = g.heads(g.mul_mat(rng.standard_normal((96, 32)) / 4, g.rms_norm(x)), 16)
        q, k = (g.rope(mixed[:, i : i + 2], Rope(16)) for i in (0, 2))
        x = x + g.attention(q, k, mixed[:, 4:], window=window)
    return plan(recurrent(x), backend, n_ubatch=150, **options)


def read(context, end, first=0, seq_id=0):
    return decode(context, TOKENS[first:end], range(first, end), [[seq_id]] * (end - first), rewind=True)


@pytest.fixture(scope="module")
def whole():
    return read(hybrid(), len(TOKENS))


@pytest.mark.parametrize(("isa", "windows"), [*((isa, (None, 40)) for isa in ISAS), (None, ())])
def test_any_rewind_or_copy_gives_the_bits_of_reading_straight_through(isa, windows):
    expected, context = read(hybrid(isa, windows), len(TOKENS)), hybrid(isa, windows, n_threads=3)
    rng, lengths = np.random.default_rng(1), [0, 0, 0]
    for _ in range(120):
        seq_id, other = rng.permutation(3)[:2].tolist()
        first = int(rng.integers(lengths[seq_id] + 1)) if rng.random() < 0.3 else lengths[seq_id]
        if rng.random() < 0.2:
            context.seq_rm(other, -1, -1)
            context.seq_cp(seq_id, other, 0, first)
            lengths[other] = first
        elif first < len(TOKENS):
            end = lengths[seq_id] = min(len(TOKENS), first + int(rng.choice([1, 1, 7, 200])))
            assert_array_equal(read(context, end, first, seq_id), expected[first:end])
        assert context.state_count <= 3 * 5
    context.clear()
    assert context.state_count == 0


def test_sequences_in_one_batch_and_tokens_that_they_share(whole):
    context = hybrid()
    assert_array_equal(decode(context, TOKENS[:9], sequences=[[0, 1, 2]] * 9), whole[:9])
    assert context.state_count == 1
    mixed = decode(context, [TOKENS[9], 7, TOKENS[9], TOKENS[10]], [9, 9, 9, 10], [[2], [1], [0], [2]])
    assert_array_equal(mixed[[0, 2, 3]], whole[[9, 9, 10]])


def test_a_rewind_replays_from_the_last_prompt(whole):
    context = hybrid(windows=(None,))
    expected = read(hybrid(windows=(None,)), 320)
    read(context, 300)
    for position in range(300, 340):
        read(context, position + 1, position)
    assert context.seq_states(0) == [(300, True), (340, False)]
    context.set_tokens(0, [-1] * 300 + TOKENS[300:])  # so a replay from further back would raise
    assert_array_equal(read(context, 320, 310), expected[310:])
    with pytest.raises(ArgumentError, match="recurrent layers have no state"):
        read(context, 300, 299)


def test_a_draft_keeps_the_state_before_it():
    context, expected = hybrid(windows=(None,)), read(hybrid(windows=(None,)), 43)
    read(context, 10)
    for position in range(10, 40):
        read(context, position + 1, position)
    context.set_tokens(0, [])
    decode(context, [*TOKENS[40:42], 7, 7], range(40, 44))
    assert context.seq_states(0) == [(10, True), (40, False), (44, False)]
    assert_array_equal(read(context, 43, 42), expected[42:])


def test_a_failed_decode_leaves_the_state_as_it_was(whole):
    context = hybrid()
    read(context, 200)
    for first in (200, 100):  # the bad token is in a second piece
        with pytest.raises(ArgumentError, match="token id"):
            decode(context, [5] * 160 + [999], range(first, first + 161), rewind=True)
    context.set_tokens(0, [])
    assert_array_equal(read(context, 210, 200), whole[200:210])


def test_states_count_against_the_caches_memory():
    context = hybrid(windows=())
    context.set_limits(999, 999, 3 * context.state_bytes)
    decode(context, [1, 2], [0, 0], [[0], [1]])
    with pytest.raises(OutOfMemoryError, match="states"):
        decode(context, [1, 2], [1, 1], [[0], [1]])
    assert (context.state_count, context.token_count) == (2, 2)


@pytest.mark.parametrize("drops_by_moving", [False, True])
def test_a_shift_keeps_the_state_but_cannot_be_replayed(drops_by_moving):
    context, expected = hybrid(windows=()), read(hybrid(windows=()), 101)
    read(context, 100)
    if not drops_by_moving:
        context.seq_rm(0, 5, 35)
    context.seq_move(0, 0 if drops_by_moving else 35, -1, 1, -30)
    assert_array_equal(decode(context, TOKENS[100:101], [70]), expected[100:])
    with pytest.raises(ArgumentError, match="recurrent layers have no state"):
        decode(context, [7], [50], rewind=True)


@pytest.fixture(scope="module")
def qwen35(tmp_path_factory):
    """With a vocabulary that has the markers of thoughts."""
    folder = tmp_path_factory.mktemp("qwen35")
    voice = Voice(folder, "user-defined")
    keys = bpe_keys(voice.tokenizer, bos_token_id=voice.id("<s>"), eos_token_id=voice.id("<|im_end|>"))
    plain = converted(make_llama(folder / "model", vocab_size=len(keys["tokens"]), **IN_BOTH["qwen35"]))
    keys = {f"tokenizer.ggml.{name}": value for name, value in keys.items()}
    return edited_gguf(plain, folder / "m.gguf", keys | {"tokenizer.chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def reference(qwen35):
    return Model(qwen35)


def spied(path, **fields):
    """A replay would be hidden from the spy, so none may be needed."""
    model = Model(path, **fields)
    spy = Spy(model)
    decode_and_record = spy.decode

    def checked(tokens, positions, seq_counts, seq_ids, *rest, **options):
        for seq_id in set(seq_ids.tolist()):
            assert spy.resumable(seq_id, spy.seq_length(seq_id)) == spy.seq_length(seq_id)
        return decode_and_record(tokens, positions, seq_counts, seq_ids, *rest, **options)

    spy.decode = checked
    return model, spy


def straight(model, tokens):
    context = Context(model)
    context.eval(tokens, 0)
    return context.logits


def test_a_session_holds_the_states(reference, tmp_path):
    first, second = (Context(reference, ContextParams(n_seq_max=2)) for _ in range(2))
    first.eval(TOKENS[:100], 0)
    first.eval(TOKENS[100:101], 100)
    first.kv_cache_seq_cp(0, 1, 0, 60)
    first.save_session_file(tmp_path / "s", TOKENS[:101])
    second.load_session_file(tmp_path / "s")
    assert second._open_plan().native.seq_states(0) == [(100, True), (101, False)]
    for seq_id, n_past in ((0, 101), (1, 60), (0, 100)):
        second.decode(Batch.get_one([5], pos_zero=n_past, seq_id=seq_id))
        assert_array_equal(second.logits, straight(reference, [*TOKENS[:n_past], 5]))


def test_a_session_stores_a_shared_state_once(reference, tmp_path):
    first, second = (Context(reference, ContextParams(n_seq_max=9)) for _ in range(2))
    first.eval(TOKENS[:5], 0)
    for seq_id in range(1, 9):
        first.kv_cache_seq_cp(0, seq_id, 0, -1)
    first.save_session_file(tmp_path / "s", [])
    second.load_session_file(tmp_path / "s")
    native = second._open_plan().native
    assert (native.state_count, native.seq_states(8)) == (1, [(5, True)])
    assert (tmp_path / "s").stat().st_size < 2 * native.state_bytes


def test_a_rewind_may_be_followed_by_a_shift(reference):
    logits = []
    for n_read in (150, 200):
        context = Context(reference)
        context.eval(TOKENS[:n_read], 0)
        context.kv_cache_seq_rm(0, 150, -1)
        context.kv_cache_seq_rm(0, 4, 54)
        context.kv_cache_seq_add(0, 54, -1, -50)
        context.eval([5], 100)
        logits.append(context.logits)
    assert_array_equal(*logits)


@pytest.mark.parametrize("thinks", [False, True])
@pytest.mark.parametrize("is_published", [False, True])
def test_a_second_chat_turn_reads_only_the_new_tokens(qwen35, reference, request, thinks, is_published):
    template = TEMPLATE
    if is_published:
        template = (request.getfixturevalue("shared_data") / "templates/Qwen3.5-4B.jinja").read_text("utf-8")
    model, spy = spied(qwen35, chat_template=template)
    options = {"chat_template_kwargs": {"enable_thinking": thinks}}
    messages, before = [{"role": "user", "content": "Tell me a story about the sea."}], []
    for turn in range(3):
        prompt = model.tokenize_chat(messages, **options)
        reply = model.chat(messages, max_tokens=9, seed=turn, **options)
        assert reply.tokens == plain_loop(reference, prompt, 9, seed=turn)
        n_old = before.index(model.tokenize("<think>")[0]) if before else 0
        assert prompt[:n_old] == before[:n_old]
        assert spy.take_count() == len(prompt) - n_old + len(reply.tokens) - 1
        before = prompt
        messages += [{"role": "assistant", "content": "Once."}, {"role": "user", "content": "More."}]


def test_a_prompt_is_reused_whole_repeated_or_at_a_branch(qwen35, reference):
    model, spy = spied(qwen35)
    stem = TOKENS[:100]
    for prompt, n_read in [
        ([*stem, 1, 2, 3], 103),
        ([*stem, 1, 2, 3], 1),
        ([*stem, 1, 2, 3, 4], 1),
        ([*stem, 5, 6], 102),  # no state was kept at the branch
        ([*stem, 7, 8], 2),
    ]:
        assert_array_equal(model.eval(prompt), straight(reference, prompt))
        assert spy.take_count() == n_read


def test_prompts_that_come_together_read_their_common_start_once(qwen35, monkeypatch):
    script(monkeypatch, [70])
    model, spy = spied(qwen35)
    model.generate([[*TOKENS[:200], i, i, i] for i in range(10)], max_tokens=1)
    assert spy.take_count() == 200 + 10 * 3


def test_idle_states_are_bounded(qwen35):
    model, spy = spied(qwen35)
    for seed in range(30):
        model.eval(random_tokens(5, seed))
    assert spy.state_count <= batcher.MAX_IDLE_STATES + 2


@pytest.mark.parametrize("fields", [{"n_ctx": 120}, {"n_ubatch": 7, "n_seq_max": 3}])
def test_no_schedule_changes_an_answer(qwen35, reference, fields):
    model, _ = spied(qwen35, **fields)
    prompts = [TOKENS[: 13 * i] + random_tokens(3, i) for i in range(6)]
    found = model.generate(prompts, max_tokens=30, seed=1)
    assert [each.tokens for each in found] == [plain_loop(reference, each, 30, seed=1) for each in prompts]


def test_wrong_guesses_need_no_replay(qwen35, reference):
    prompts = [random_tokens(20, seed) for seed in range(2)]
    expected = [plain_loop(reference, prompt, 60, seed=1) for prompt in prompts]
    guess = oracle([prompt + tokens for prompt, tokens in zip(prompts, expected, strict=True)], wrong_every=5)
    model, _ = spied(qwen35, draft=guess)
    assert [each.tokens for each in model.generate(prompts, max_tokens=60, seed=1)] == expected
    tally = model._loaded().scheduler.tally
    assert 0 < tally.n_guessed < tally.n_drafted


def test_guesses_give_way_where_their_states_do_not_fit(qwen35, reference):
    expected = plain_loop(reference, [5, 6], 40, seed=1)
    model, spy = spied(qwen35, draft=oracle([[5, 6, *expected]]))
    spy.set_limits(64, 64, 64 * spy.bytes_per_token + 4 * spy.state_bytes)
    assert model.generate([5, 6], max_tokens=40, seed=1).tokens == expected


def test_a_recurrent_model_may_be_the_draft(qwen35, reference, monkeypatch):
    monkeypatch.setattr(drafters, "MIN_LOGPROB", -99)
    model = Model(qwen35, draft=reference)
    assert model.generate(TOKENS[:200], max_tokens=40, seed=1).tokens == plain_loop(
        reference, TOKENS[:200], 40, seed=1
    )
    assert model._loaded().scheduler._speculation._drafter._scheduler.tally.n_computed < 2 * 200


def test_a_llamas_state_holds_the_states(qwen35, reference):
    first, second = Llama(qwen35), Llama(qwen35)
    first.eval(TOKENS[:80])
    second.load_state(pickle.loads(pickle.dumps(first.save_state())))
    spy = Spy(second.model)
    second.eval([5])
    assert spy.take_count() == 1
    assert_array_equal(second.scores[-1], straight(reference, [*TOKENS[:80], 5]))
