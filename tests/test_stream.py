import asyncio
import threading

import numpy as np
import pytest

from api_support import DEADLINE, Spy, plain_loop, random_tokens, script
from llama_cpp import ClosedError, Model
from llama_cpp.withholding import Withheld, next_piece

PROMPT = random_tokens(12)


@pytest.fixture
def model(tiny_gguf):
    return Model(tiny_gguf)


def test_any_cut_into_tokens_gives_the_text_before_the_first_stop():
    rng = np.random.default_rng(0)
    letters = ["a", "b", "é", "世", "🙂"]
    for _ in range(2000):
        data = (
            b"".join(rng.choice(letters).encode() if rng.random() < 0.9 else b"\xe4" for _ in range(12))
            + b"."
        )
        stops = ["".join(rng.choice(letters, rng.integers(2, 5))) for _ in range(rng.integers(4))]
        ends = [*sorted(rng.integers(len(data), size=rng.integers(20))), len(data)]

        shown, withheld = "", Withheld()
        for start, end in zip([0, *ends], ends, strict=False):
            piece, withheld, met = next_piece(withheld, data[start:end], stops, is_last=end == len(data))
            shown += piece
            so_far = data[:end].decode(errors="replace")
            assert met == any(stop in so_far for stop in stops)
            assert len(withheld.text) < max(map(len, stops), default=1)
            if met:
                break
        assert shown == so_far[: min((so_far.find(stop) for stop in stops if stop in so_far), default=None)]


def test_a_character_of_several_tokens_comes_whole(model, monkeypatch):
    text = "a🙂世é"
    tokens = model.tokenize(text)
    assert len(tokens) > len(text)
    script(monkeypatch, tokens)
    stream = model.stream(PROMPT, max_tokens=len(tokens))
    assert stream.result is None
    assert list(stream) == list(text)
    assert stream.result == model.generate(PROMPT, max_tokens=len(tokens)) == text
    assert stream.result.tokens == tokens
    assert list(model.stream(PROMPT, max_tokens=len(tokens) - 1)) == list(text[:-1])


@pytest.mark.parametrize(
    ("stop", "expected", "reason"),
    [
        ("two th", "one ", "stop"),
        (["🙂", "never"], "one two three ", "stop"),
        (("three", "e t"), "on", "stop"),
        ("one", "", "stop"),
        ("two four", "one two three 🙂 end", "length"),
        ("end of it", "one two three 🙂 end", "length"),
    ],
)
def test_no_part_of_a_stop_string_is_yielded(model, monkeypatch, stop, expected, reason):
    tokens = model.tokenize("one two three 🙂 end")
    script(monkeypatch, tokens)
    stream = model.stream(PROMPT, max_tokens=len(tokens), stop=stop)
    pieces = list(stream)
    assert all(pieces)
    assert "".join(pieces) == stream.result == expected
    assert stream.result.finish_reason == reason
    assert model.generate(PROMPT, max_tokens=len(tokens), stop=stop) == expected


def test_a_stop_string_may_begin_inside_a_token(model, monkeypatch):
    long = next(t for t in range(model.n_vocab) if len(p := model.token_to_piece(t)) > 1 and p.isascii())
    piece = model.token_to_piece(long)
    script(monkeypatch, [long, *model.tokenize("#")])
    assert list(model.stream(PROMPT, stop=piece[1:] + "#")) == [piece[0]]


def test_a_stream_works_only_when_it_is_read(model, monkeypatch):
    script(monkeypatch, model.tokenize("a"))
    spy, stream = Spy(model), model.stream(PROMPT)
    assert spy.take_count() == 0
    assert (next(stream), spy.take_count()) == ("a", len(PROMPT))
    assert (next(stream), spy.take_count()) == ("a", 1)


@pytest.mark.parametrize("way", ["drop", "close", "with"])
def test_a_stream_that_is_left_stops_its_work(model, way):
    spy, other = Spy(model), random_tokens(5, seed=1)
    stream = model.stream(PROMPT, seed=1)
    next(stream)
    if way == "drop":
        del stream
    else:
        if way == "close":
            stream.close()
        else:
            with stream as entered:
                next(entered)
        assert (list(stream), stream.result) == ([], None)
    spy.take_count()
    tokens = model.generate(other, max_tokens=10, seed=2).tokens
    assert tokens == plain_loop(model, other, 10, seed=2)
    assert spy.take_count() == len(other) + len(tokens) - 1


def test_close_from_another_thread_ends_a_long_prompt(tiny_gguf):
    model = Model(tiny_gguf, n_ubatch=8)
    spy, stream = Spy(model), model.stream(random_tokens(400))

    def close_in_a_thread(tokens):
        closer = threading.Thread(target=stream.close)
        closer.start()
        closer.join(DEADLINE)

    spy.before_decode = close_in_a_thread
    assert list(stream) == []
    assert spy.take_count() == 8


def test_a_stream_outlives_a_dropped_model_but_not_a_closed_one(tiny_gguf, model):
    assert "".join(Model(tiny_gguf).stream(PROMPT, seed=1, max_tokens=9)) == model.generate(
        PROMPT, seed=1, max_tokens=9
    )
    stream = model.stream(PROMPT)
    model.close()
    with pytest.raises(ClosedError):
        next(stream)


def test_async_with_closes_the_stream(model, monkeypatch):
    script(monkeypatch, model.tokenize("z"))

    async def read():
        async with model.stream(PROMPT) as stream:
            first = await anext(stream)
        return first, [piece async for piece in stream], stream.result

    assert asyncio.run(read()) == ("z", [], None)


def test_async_streams_run_together(model):
    prompts = [random_tokens(5, seed) for seed in range(10)]

    async def read(stream):
        return "".join([piece async for piece in stream])

    async def read_all():
        return await asyncio.gather(*[read(model.stream(p, max_tokens=15, seed=3)) for p in prompts])

    spy = Spy(model)
    texts = asyncio.run(read_all())
    assert len(spy.batches) <= 15
    assert texts == [model.generate(prompt, max_tokens=15, seed=3) for prompt in prompts]


def test_the_event_loop_runs_during_a_step_and_a_cancelled_await_loses_nothing(tiny_gguf):
    model, prompt = Model(tiny_gguf, n_ubatch=4), random_tokens(40)
    spy, stream = Spy(model), model.stream(prompt, max_tokens=10, seed=1)
    in_step, go_on = threading.Event(), threading.Event()
    spy.before_decode = lambda tokens: (in_step.set(), go_on.wait(DEADLINE))

    async def give_up():
        waiting = asyncio.ensure_future(anext(stream))
        await asyncio.to_thread(in_step.wait, DEADLINE)
        waiting.cancel()
        await asyncio.wait([waiting])
        go_on.set()

    asyncio.run(give_up())
    assert spy.take_count() == 4
    assert "".join(stream) == model.generate(prompt, max_tokens=10, seed=1)
