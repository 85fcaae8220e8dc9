"""Guesses save steps, and change no text."""

import itertools
import sys

import numpy as np
import pytest

from api_support import Spy, edited_gguf, plain_loop, random_tokens, script
from command_support import command_runner
from llama_cpp import ArgumentError, ArgumentTypeError, ClosedError, Model
from llama_cpp.scheduling import batcher, drafters, scheduler
from tiny_models import write_llama


@pytest.fixture(scope="module")
def reference(tiny_gguf):
    return Model(tiny_gguf)


@pytest.fixture(autouse=True)
def bold(monkeypatch):
    """A random model is never sure."""
    monkeypatch.setattr(drafters, "MIN_LOGPROB", -99)


def oracle(texts, wrong_every=0):
    """Guesses what is known to come, but for every so many positions."""

    def guess(tokens):
        (text,) = [text for text in texts if text[: len(tokens)] == tokens.tolist()]
        places = range(len(tokens), len(text))
        return [text[i] ^ (wrong_every and i % wrong_every == 0) for i in places]

    return guess


def tally(model):
    return model._loaded().scheduler.tally


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5, 1, 2, 3]),
        ([7, 1, 2, 3, 8, 1, 2, 4, 7, 1, 2], [3, 8, 1, 2, 4, 7]),  # the longer match wins
        ([1, 2, 3, 1, 2, 4, 1, 2], [4, 1, 2, 4, 1, 2]),  # else the later
        ([5, 5, 5], [5] * 6),
    ],
)
def test_ngrams(text, expected):
    assert drafters.from_ngrams(np.array(text, np.int32))[:6].tolist() == expected


def test_right_guesses_save_steps(tiny_gguf, reference, monkeypatch):
    script(monkeypatch, cycle := reference.tokenize("abcde"))
    model = Model(tiny_gguf, draft="ngram", n_draft=7)
    spy = Spy(model)
    assert model.generate(cycle * 2, max_tokens=100) == "abcde" * 20
    assert [len(seq_ids) for seq_ids, _, _ in spy.batches] == [10, 4, 7, *[8] * 11]


def test_wrong_guesses_soon_cost_one_token_a_step(tiny_gguf, monkeypatch):
    script(monkeypatch, [70])
    model = Model(tiny_gguf, draft=lambda tokens: [71] * 99)
    spy = Spy(model)
    model.generate([5], max_tokens=8)
    assert [len(seq_ids) for seq_ids, _, _ in spy.batches] == [4, 2, 2, 2, 2, 2, 2, 1]
    assert spy.token_count == 8


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"repeat_penalty": 1.3, "stop": ["ab", "e"]},
        {"mirostat_mode": 2, "logprobs": 2},
        {"grammar": "root ::= [a-f]{5,30}"},
    ],
)
@pytest.mark.parametrize("fields", [{}, {"n_ctx": 100}, {"n_ubatch": 5}])
def test_no_guess_changes_a_result(tiny_gguf, reference, options, fields):
    prompts = [[i + 3, *random_tokens(10 * i)] for i in range(4)]
    expected = reference.generate(prompts, max_tokens=50, seed=2, **options)
    texts = [prompt + each.tokens for prompt, each in zip(prompts, expected, strict=True)]
    model = Model(tiny_gguf, draft=oracle(texts, wrong_every=7), **fields)
    for found, each in zip(model.generate(prompts, max_tokens=50, seed=2, **options), expected, strict=True):
        assert (found, vars(found)) == (each, vars(each))
    assert 0 < tally(model).n_guessed < tally(model).n_drafted


def test_a_draft_model_reads_each_token_once_unless_it_was_wrong(tiny_gguf, reference):
    prompts = [random_tokens(50, seed) for seed in range(2)]
    model = Model(tiny_gguf, draft=reference)
    expected = [plain_loop(reference, prompt, 60, temperature=0) for prompt in prompts]
    assert [each.tokens for each in model.generate(prompts, max_tokens=60, temperature=0)] == expected
    counts, own = tally(model), model._loaded().scheduler._speculation._drafter._scheduler.tally
    assert counts.n_guessed > 0.7 * counts.n_generated
    assert own.n_computed <= counts.n_computed


def test_a_draft_model_reads_long_prompts_in_pieces_and_keeps_them(tiny_gguf, reference, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_IDLE_POSITIONS", 100)
    monkeypatch.setattr(drafters, "MAX_CATCH_UP", 100)
    model = Model(tiny_gguf, draft=reference)
    spy = Spy(model, model._loaded().scheduler._speculation._drafter._scheduler)
    model.generate([random_tokens(400, seed) for seed in range(3)], max_tokens=40, temperature=0)
    assert max(len(seq_ids) for seq_ids, _, _ in spy.batches) <= 3 * 100
    assert 3 * 400 < spy.take_count() <= 3 * 440


def test_a_poor_draft_model_with_a_short_context(tiny_gguf, reference, tmp_path):
    with Model(write_llama(tmp_path / "small.gguf", n_layer=1, n_ctx_train=30)) as draft:
        model = Model(tiny_gguf, draft=draft)
    assert model.generate([5, 6], max_tokens=60, seed=1).tokens == plain_loop(reference, [5, 6], 60, seed=1)
    assert tally(model).n_drafted > 0


def test_guesses_keep_a_windows_checkpoint(tiny_gguf, tmp_path):
    path = edited_gguf(tiny_gguf, tmp_path / "m.gguf", {"llama.attention.sliding_window": 16})
    prompt, plain = random_tokens(200), Model(path)
    bans = {"logit_bias": dict.fromkeys(range(3), -np.inf), "max_tokens": 280, "seed": 1}
    expected = plain.generate(prompt, **bans)
    model = Model(path, draft=oracle([prompt + expected.tokens], wrong_every=11))
    assert model.generate(prompt, **bans).tokens == expected.tokens
    native = model._loaded().scheduler._open().plan.native
    lost = native.seq_marks(0)[1]
    assert lost[:64].all()
    assert not lost[184:200].any()


def test_a_draft_function_that_fails_ends_only_its_own_request(tiny_gguf, reference):
    def guess(tokens):
        return {5: [], 6: [10**6]}[tokens[0]]

    model = Model(tiny_gguf, draft=guess)
    sound, wild, missing = (model.stream([i], max_tokens=9, seed=1) for i in (5, 6, 7))
    assert "".join(sound) == reference.generate([5], max_tokens=9, seed=1)
    with pytest.raises(ArgumentError, match=r"draft\[0\]"):
        list(wild)
    with pytest.raises(KeyError):
        list(missing)


def test_what_cannot_draft_is_refused(tiny_gguf, tmp_path):
    from agent_support import Voice

    with pytest.raises(ArgumentTypeError, match="'ngram', a smaller Model"):
        Model(tiny_gguf, draft=str(tiny_gguf))
    with pytest.raises(ArgumentError, match="n_draft must be from 1 to 63"):
        Model(tiny_gguf, draft="ngram", n_draft=64)
    with pytest.raises(ArgumentError, match="same family"):
        Model(tiny_gguf, draft=Model(Voice(tmp_path, "plain").path))
    with pytest.raises(ArgumentError, match=r"The draft model 'tiny\.gguf' was opened with vocab_only"):
        Model(tiny_gguf, draft=Model(tiny_gguf, vocab_only=True))
    with pytest.raises(ClosedError, match="The draft model is closed"):
        Model(tiny_gguf, draft=Model())


def test_the_command_blames_a_draft_that_it_cannot_open(tiny_gguf, tmp_path, capsys, monkeypatch):
    run = command_runner(capsys, monkeypatch)
    status, _, errors = run("generate", tiny_gguf, "a", "--draft", tmp_path / "none.gguf")
    assert (status, "The draft model cannot be opened. The file" in errors) == (1, True)


def test_an_interrupt_at_any_line_of_a_step_with_guesses_does_no_harm(tiny_gguf, reference):
    expected = reference.generate([5], max_tokens=9, seed=1)
    model = Model(tiny_gguf, draft=oracle([[5, *expected.tokens]], wrong_every=3), n_threads=1)

    def is_interrupted_at(line):
        lines = itertools.count()

        def trace(frame, event, arg):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace if frame.f_code.co_filename == batcher.__file__ else None

        stream, previous = model.stream([5], max_tokens=9, seed=1), sys.gettrace()
        sys.settrace(trace)
        try:
            model._loaded().scheduler.wait(stream._generation.has_ended)
        except KeyboardInterrupt:
            return True
        else:
            return False
        finally:
            sys.settrace(previous)
            assert ("".join(stream), stream.result.tokens) == (expected, expected.tokens), line

    assert sum(itertools.takewhile(bool, map(is_interrupted_at, itertools.count()))) > 200


@pytest.mark.parametrize("source", ["ngram", "model"])
def test_the_command_takes_a_draft(tiny_gguf, reference, capsys, monkeypatch, source):
    flags = ["--draft", tiny_gguf if source == "model" else source, "--draft-max", 4, "-n", 40, "--temp", 0]
    status, out, _ = command_runner(capsys, monkeypatch)("generate", tiny_gguf, "abab", *flags)
    assert (status, out.rstrip("\n")) == (
        0,
        reference.generate("abab", max_tokens=40, temperature=0).rstrip("\n"),
    )
