"""What the scheduler decodes and keeps, counted in tokens, and that no schedule changes an answer."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from api_support import DEADLINE, Spy, count_lines, edited_gguf, plain_loop, random_tokens, script
from llama_cpp import Context, ContextParams, EngineError, Model, OutOfMemoryError
from llama_cpp.scheduling import batcher, scheduler


@pytest.fixture(scope="module")
def reference(tiny_gguf):
    return Model(tiny_gguf)


@pytest.fixture
def endless(reference, monkeypatch):
    """Every token is "a", so that a generation runs to its limit and each token is a piece."""
    script(monkeypatch, reference.tokenize("a"))


def spied(path, **fields):
    model = Model(path, **fields)
    return model, Spy(model)


def test_only_needed_tokens_and_logits_are_computed(tiny_gguf, endless):
    model, spy = spied(tiny_gguf, n_ubatch=16)
    model.generate(random_tokens(40), max_tokens=0)
    assert spy.batches == []
    model.generate(random_tokens(40), max_tokens=3)
    assert [len(wanted) for _, _, wanted in spy.batches] == [16, 16, 8, 1, 1]
    assert [sum(wanted) for _, _, wanted in spy.batches] == [0, 0, 1, 1, 1]


def test_all_logits_are_fetched_a_few_rows_at_a_time(tiny_gguf, reference, monkeypatch):
    expected = reference.eval(random_tokens(25), logits_all=True)
    monkeypatch.setattr(batcher, "MAX_LOGITS_BYTES", expected[:10].nbytes)
    model, spy = spied(tiny_gguf)
    assert_array_equal(model.eval(random_tokens(25), logits_all=True), expected)
    assert [sum(wanted) for _, _, wanted in spy.batches] == [10, 10, 5]


def test_a_call_from_within_a_step_is_refused_and_does_no_harm(tiny_gguf, reference):
    model, spy = spied(tiny_gguf)

    def as_a_signal_handler_might(tokens):
        with pytest.raises(EngineError, match="signal handler"):
            model.eval([1])

    spy.before_decode = as_a_signal_handler_might
    assert model.generate([5], max_tokens=5, seed=1).tokens == plain_loop(reference, [5], 5, seed=1)


def test_the_longest_cached_prefix_is_reused(tiny_gguf, reference):
    model, spy = spied(tiny_gguf)
    a, b = random_tokens(100, 1), random_tokens(100, 2)
    for prompt, n_decoded in [
        (a, 100),
        (b, 100),
        (a, 1),
        ([*a, 5, 6], 2),
        ([*a[:70], 7, 8, 9], 3),
        ([*a, 5, 6, 7], 1),  # the branch did not cost the longer sequence
        ([*a[:70], 7, 8, 9, 10], 1),
        (b[:50], 1),
    ]:
        context = Context(reference)
        context.eval(prompt, 0)
        assert_array_equal(model.eval(prompt), context.logits)
        assert spy.take_count() == n_decoded


def test_a_chats_next_turn_reads_only_what_is_new(tiny_gguf, endless):
    model, spy = spied(tiny_gguf)
    messages = [{"role": "user", "content": "Tell me a story about the sea."}]
    first = model.chat(messages, max_tokens=1)
    spy.take_count()
    second = model.chat([*messages, first.message, {"role": "user", "content": "More."}], max_tokens=1)
    assert spy.take_count() == second.usage["prompt_tokens"] - first.usage["prompt_tokens"]


def test_prompts_that_come_together_read_their_common_start_once(tiny_gguf, endless):
    model, spy = spied(tiny_gguf)
    model.generate([[*random_tokens(200), i] for i in range(10)], max_tokens=1)
    assert spy.take_count() == 200 + 10


@pytest.mark.parametrize(("n_seq_max", "n_at_once"), [(1, 64), (3, 3), (70, 70)])
def test_a_list_runs_as_one_batch(tiny_gguf, endless, n_seq_max, n_at_once):
    model, spy = spied(tiny_gguf, n_seq_max=n_seq_max)
    assert model.generate([[i] for i in range(80)], max_tokens=3) == ["aaa"] * 80
    assert len(spy.batches[0][0]) == n_at_once
    assert {seq_id for seq_ids, _, _ in spy.batches for seq_id in seq_ids} == set(range(n_at_once))


def test_a_long_prompt_is_read_beside_other_requests(tiny_gguf, endless):
    model, spy = spied(tiny_gguf, n_ubatch=16)
    talking = model.stream([1])
    next(talking)
    long = model.stream(random_tokens(300), max_tokens=1)
    assert model.generate([2, 3, 4], max_tokens=1) == "a"
    assert long.result is None  # the short prompt did not wait for it
    assert list(long) == ["a"]
    assert all(len(seq_ids) <= 16 and seq_ids.count(0) == 1 for seq_ids, _, _ in spy.batches)


def test_a_stream_waits_for_a_small_piece_of_a_prompt_at_a_time(tiny_gguf, endless):
    model, spy = spied(tiny_gguf)
    with model.stream([1]) as talking:
        next(talking)
        model.eval(random_tokens(300))
    model.eval(random_tokens(300, 1))
    assert [len(seq_ids) for seq_ids, _, _ in spy.batches] == [1, 128, 128, 47, 300]


def test_a_request_that_waits_for_a_shared_prefix_holds_up_no_other(tiny_gguf, endless):
    model, spy = spied(tiny_gguf, n_ubatch=16)
    streams = [model.stream([*random_tokens(300), i], max_tokens=1) for i in range(2)]
    assert model.generate([2, 3], max_tokens=1) == "a"
    assert len(spy.batches) == 1
    assert [list(stream) for stream in streams] == [["a"], ["a"]]
    assert spy.take_count() < 302 + 2 + batcher.WORTH_SHARING


def test_a_flow_of_short_prompts_does_not_starve_a_long_one(tiny_gguf, endless):
    model = Model(tiny_gguf, n_ubatch=8)
    long = model.stream(random_tokens(100), max_tokens=1)
    for seed in range(1, 14):
        model.generate(random_tokens(8, seed), max_tokens=1)
    assert long.result == "a"


def test_idle_sequences_give_way_before_running_ones(tiny_gguf, endless):
    model, spy = spied(tiny_gguf, n_ctx=200)
    old, recent = random_tokens(80, 1), random_tokens(80, 2)
    model.eval(old)
    model.eval(recent)
    model.generate([[1], [2]], max_tokens=45)
    assert spy.take_count() == 160 + 90
    model.eval(recent)
    assert spy.take_count() == 1
    model.eval(old)
    assert spy.take_count() > 1


def test_prompts_that_do_not_fit_together_are_each_read_once(tiny_gguf, endless):
    model, spy = spied(tiny_gguf, n_ctx=100, n_ubatch=16)
    model.generate([[i, *random_tokens(89 - 5 * i)] for i in range(4)], max_tokens=1)
    assert spy.take_count() == 90 + 85 + 80 + 75


def test_the_youngest_request_is_set_back_when_the_cache_is_full(tiny_gguf, endless):
    model, spy = spied(tiny_gguf, n_ctx=100)
    oldest, youngest = model.stream([1], max_tokens=90), model.stream([2], max_tokens=90)
    assert "".join(oldest) == "a" * 90
    assert [positions[0] for _, positions, _ in spy.batches] == list(range(90))
    assert youngest.result is None
    assert "".join(youngest) == "a" * 90
    assert spy.take_count() <= 2 * 90 + 50  # what it had read is read once more at most


@pytest.mark.parametrize("seed", range(12))
def test_no_schedule_changes_an_answer(tiny_gguf, reference, seed):
    rng = np.random.default_rng(seed)
    n_ctx = int(rng.choice([90, 130, 400]))
    fields = {"n_ubatch": int(rng.choice([1, 7, 64])), "n_seq_max": int(rng.choice([1, 2, 5]))}
    model, spy = spied(tiny_gguf, n_ctx=n_ctx, **fields)
    stems, live = [random_tokens(60, i) for i in range(2)], []
    for i in range(25):
        prompt = stems[rng.integers(2)][: rng.integers(60)] + random_tokens(rng.integers(1, 4), i % 3)
        action = rng.choice(["stream", "stream", "eval", "read", "drop"])
        if action == "stream":
            live.append((model.stream(prompt, max_tokens=25, seed=i), prompt, i))
        elif action == "eval":
            context = Context(reference, ContextParams(logits_all=True))
            context.eval(prompt, 0)
            assert_array_equal(model.eval(prompt, logits_all=True), context.logits)
        elif live and action == "read":
            next(live[rng.integers(len(live))][0], None)
        elif len(live) > 1:
            live.pop(rng.integers(len(live)))
    assert live
    for stream, prompt, i in live:
        list(stream)
        assert stream.result.tokens == plain_loop(reference, prompt, 25, seed=i)
    assert spy.peak <= n_ctx


def test_idle_sequences_are_bounded(tiny_gguf, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_IDLE_POSITIONS", 150)
    model, spy = spied(tiny_gguf)
    for seed in range(30):
        model.eval(random_tokens(100, seed))
        assert spy.token_count <= 150 + 100
    long = random_tokens(400, 99)
    model.eval(long)
    spy.take_count()
    model.eval([*long, 1])
    assert spy.take_count() == 1


def test_a_tokens_cost_grows_neither_with_the_text_nor_with_the_queue(tiny_gguf, endless):
    model = Model(tiny_gguf, n_seq_max=2)
    stream = model.stream([1], max_tokens=400, stop=["ab", "c"], repeat_penalty=1.1)
    costs = [count_lines(lambda: next(stream)) for _ in range(390)]
    assert costs[5] == costs[-1]
    stream.close()

    few, many = (count_lines(lambda n=n: model.generate([[1, 2]] * n, max_tokens=3)) for n in (20, 400))
    assert many <= 20 * few


def test_eight_threads_each_get_what_they_would_alone(tiny_gguf, reference):
    model = Model(tiny_gguf, n_ctx=200, n_ubatch=16)
    start = threading.Barrier(8)

    def work(i):
        start.wait(DEADLINE)
        for turn in range(4):
            prompt = random_tokens(10 + 5 * i, seed=i % 3)
            if (i + turn) % 2:
                completion = model.generate(prompt, max_tokens=20, seed=turn)
            else:
                stream = model.stream(prompt, max_tokens=20, seed=turn)
                assert "".join(stream) == (completion := stream.result)
            assert completion.tokens == plain_loop(reference, prompt, 20, seed=turn)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8), timeout=DEADLINE))


def test_a_thread_is_served_by_anothers_steps_and_need_not_wait_for_them_to_end(
    tiny_gguf, endless, monkeypatch
):
    monkeypatch.setattr(scheduler, "_RECHECK_SECONDS", 2 * DEADLINE)  # so that a lost wake-up shows
    model, spy = spied(tiny_gguf)
    sleepers, results = model._loaded().scheduler._sleepers, {}

    def guest(name, max_tokens):
        thread = threading.Thread(
            target=lambda: results.update({name: model.generate([max_tokens], max_tokens=max_tokens)}),
            daemon=True,
        )
        thread.start()
        return thread

    def during_steps(tokens):
        if len(spy.batches) == 0:
            guests.extend([guest("short", 3), guest("long", 50)])
            while len(sleepers) < 3:
                guests[0].join(0.001)
        elif len(spy.batches) == 10:
            guests[0].join(DEADLINE)
            assert results == {"short": "aaa"}

    guests, spy.before_decode = [], during_steps
    assert model.generate([1], max_tokens=20) == "a" * 20
    guests[1].join(DEADLINE)  # it takes over the steps
    assert results["long"] == "a" * 50
    assert len(spy.batches) == 51


def test_an_interrupt_at_any_line_of_a_step_harms_no_other_request(tiny_gguf, reference):
    stem = random_tokens(34)
    # Between them they share, wait, are set back, trim an idle sequence and reuse one.
    prompts = [[*stem, 1], [*stem, 2], random_tokens(30, 1)]
    expected = [plain_loop(reference, prompt, 5, seed=1) for prompt in prompts]
    texts = [reference.generate(prompt, max_tokens=5, seed=1) for prompt in prompts]
    context = Context(reference, ContextParams(logits_all=True))
    context.eval(stem[:6], 0)
    model = Model(tiny_gguf, n_ctx=72, n_ubatch=40, n_seq_max=3, n_threads=1)

    def scenario(interrupt_at):
        """Returns every place that the steps came to, as (file, line, how often so far)."""
        places, visits, depth = [], {}, 0

        def trace(frame, event, arg):
            nonlocal depth
            if frame.f_code is batcher.Batcher.step.__code__:
                depth += {"call": 1, "return": -1}.get(event, 0)
            if event == "line" and depth and frame.f_globals["__name__"].startswith("llama_cpp."):
                line = (frame.f_code.co_filename, frame.f_lineno)
                places.append((*line, next(visits.setdefault(line, itertools.count()))))
                if places[-1] == interrupt_at:
                    raise KeyboardInterrupt
            return trace

        model._loaded().scheduler._reset()
        model.eval(random_tokens(20, 2))
        streams = [model.stream(prompt, max_tokens=5, seed=1) for prompt in prompts]
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            model.eval(stem[:6], logits_all=True)
            model.generate([*stem, 3], max_tokens=3, seed=1)
            assert interrupt_at is None
        except KeyboardInterrupt:
            assert interrupt_at is not None
        finally:
            sys.settrace(previous)
        cache = model._loaded().scheduler._open()._cache
        for seq_id, held in cache._held.items():
            assert cache._context.seq_length(seq_id) >= len(held), interrupt_at
        assert ["".join(stream) for stream in streams] == texts, interrupt_at
        assert [stream.result.tokens for stream in streams] == expected, interrupt_at
        assert_array_equal(model.eval(stem[:6], logits_all=True), context.logits)
        assert model.generate(prompts[1], max_tokens=5, seed=1).tokens == expected[1], interrupt_at
        return places

    scenario(None)  # fills the vocabulary's tables, whose lines run only once
    places = scenario(None)
    chosen = [place for place in places if place[2] in (0, 1, 4) or place[0].endswith("prefix_cache.py")]
    assert len(chosen) > 300
    for place in chosen:
        scenario(place)


@pytest.mark.parametrize("error", [EngineError("It broke."), OutOfMemoryError("No memory.")])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_decode_that_fails_fails_only_the_request_at_fault(tiny_gguf, reference, error, place):
    model, spy = spied(tiny_gguf)
    prompts = [random_tokens(5, 1), random_tokens(9, 2)]

    def fail(tokens):
        if tokens.count(7) > 2:
            raise error

    spy.before_decode = fail
    streams = [model.stream(p, max_tokens=6, seed=1) for p in [*prompts[:place], [7] * 4, *prompts[place:]]]
    faulty = streams.pop(place)
    for stream, prompt in zip(streams, prompts, strict=True):
        list(stream)
        assert stream.result.tokens == plain_loop(reference, prompt, 6, seed=1)
    with pytest.raises(type(error)):
        next(faulty)


def test_nan_logits_fail_only_their_own_request(tiny_gguf, reference, tmp_path):
    def poison(name, values):
        if name == "token_embd.weight":
            values[7] = np.nan
        return values

    assert "output.weight" in reference._loaded().file.tensors  # or every row of logits would have a NaN
    model = Model(edited_gguf(tiny_gguf, tmp_path / "m.gguf", edit_tensor=poison))
    prompt = random_tokens(5)
    sound = model.stream(prompt, max_tokens=6, seed=1)
    with pytest.raises(EngineError, match="NaN"):
        model.generate([[1], [7]])
    list(sound)
    assert sound.result.tokens == plain_loop(reference, prompt, 6, seed=1)
