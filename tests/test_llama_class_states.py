"""`save_state`, `load_state` and the caches of states."""

import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from api_support import Spy, edited_gguf, random_tokens
from llama_cpp import (
    ContextFullError,
    Llama,
    LlamaDiskCache,
    LlamaRAMCache,
    LlamaState,
    Model,
    SessionFileError,
)
from lora_files import random_factors, write_lora
from tiny_models import write_llama

RELEASED = Path(__file__).parent / "released"
TOKENS = random_tokens(300)


@pytest.fixture(scope="module", params=["plain", "windowed"])
def path(request, tiny_gguf, tmp_path_factory):
    if request.param == "plain":
        return tiny_gguf
    return edited_gguf(
        tiny_gguf, tmp_path_factory.mktemp("m") / "m.gguf", {"llama.attention.sliding_window": 30}
    )


def state_after(path, tokens, **keywords):
    llm = Llama(path, **keywords)
    llm.eval(tokens)
    return llm.save_state()


def draw(llm, n):
    drawn = []
    for _ in range(n):
        drawn.append(llm.sample(temp=3))
        llm.eval(drawn[-1:])
    return drawn


@pytest.mark.parametrize("keywords", [{}, {"n_ctx": 320, "type_k": "F32"}])
def test_a_restored_state_goes_on_without_reading_again(path, keywords):
    first, second = Llama(path, **keywords), Llama(path, **keywords)
    first.eval(TOKENS)
    draw(first, 2)
    before = first.sample(temp=3)
    state = pickle.loads(pickle.dumps(first.save_state()))

    second.eval(random_tokens(300, seed=1))
    spy = Spy(second.model)
    second.load_state(state)
    assert second.sample(temp=3) == before
    assert spy.take_count() == 0
    second.load_state(state)
    drawn = draw(second, 5)
    assert spy.take_count() == 5
    assert_array_equal(second.scores[-1], Model(path, **keywords).eval([*state.input_ids, *drawn]))
    first.load_state(state)
    assert draw(first, 5) == drawn


def test_a_completion_after_a_restore_reads_only_what_is_new(path):
    first, second, model = Llama(path), Llama(path), Model(path)
    first(TOKENS[:200], max_tokens=3)
    spy = Spy(second.model)
    second.load_state(first.save_state())
    for prompt, n_new in ((TOKENS[:210], 10), (TOKENS[:200], 1)):
        found = second(prompt, max_tokens=4, temperature=0)["choices"][0]["text"]
        assert found == model.generate(prompt, max_tokens=4, temperature=0)
        assert spy.take_count() <= n_new + 3
    second.n_tokens = 50  # far behind the window
    assert_array_equal(second.scores[-1], model.eval(TOKENS[:50]))


def test_a_state_has_the_rows_that_the_context_had_dropped(tiny_gguf):
    llm, other = Llama(tiny_gguf, n_ctx=320), Llama(tiny_gguf)
    llm.eval(TOKENS)
    llm.model.eval(random_tokens(300, seed=1))
    other.load_state(llm.save_state())
    spy = Spy(other.model)
    other.eval([5])
    assert spy.take_count() == 1


def test_an_empty_state(tiny_gguf):
    llm = Llama(tiny_gguf)
    state = pickle.loads(pickle.dumps(llm.save_state()))
    llm.eval([5])
    llm.load_state(state)
    assert llm.n_tokens == 0


def test_a_state_that_does_not_fit_is_refused(tiny_gguf, tmp_path):
    state = state_after(tiny_gguf, TOKENS)
    lora = write_lora(tmp_path / "lora.gguf", random_factors(tiny_gguf))
    for llm, error, words in (
        (Llama(write_llama(tmp_path / "other.gguf", seed=1)), SessionFileError, "another model"),
        (Llama(tiny_gguf, lora_path=lora), SessionFileError, "LoRA"),
        (Llama(tiny_gguf, n_ctx=100), ContextFullError, "300 tokens"),
    ):
        with pytest.raises(error, match=words):
            llm.load_state(state)
        assert llm.n_tokens == 0
    whole = state.llama_state
    for data, words in (
        (whole[:-1], "damaged"),
        (whole[:10], "damaged"),
        (whole[:8] + b"\2" + whole[9:], "Upgrade"),
    ):
        state.llama_state = data
        with pytest.raises(SessionFileError, match=words):
            Llama(tiny_gguf).load_state(state)


def test_a_pickle_names_one_public_class_and_nothing_else(tiny_gguf):
    data = pickle.dumps(state_after(tiny_gguf, [5]), 3)
    assert [name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"] == [
        "llama_cpp LlamaState"
    ]


def test_a_released_state_still_opens():
    llm, tokens = Llama(RELEASED / "model.gguf"), [*range(100, 120), 5]
    spy = Spy(llm.model)
    llm.load_state(pickle.loads((RELEASED / "version-1.llama-state.pickle").read_bytes()))
    llm.eval([5])
    assert (llm.input_ids.tolist(), spy.take_count()) == (tokens, 1)
    # Another CPU may round the cache's 16 bits otherwise.
    assert_allclose(llm.scores[-1], Model(RELEASED / "model.gguf").eval(tokens), atol=0.02)


def test_of_a_state_of_llama_cpp_python_the_tokens_are_read_again(tiny_gguf):
    state, llm = LlamaState.__new__(LlamaState), Llama(tiny_gguf)
    theirs = {"input_ids": np.array([5, 6, 0, 0]), "scores": np.zeros((2, 272)), "n_tokens": 2, "seed": 1}
    state.__setstate__(theirs | {"llama_state": b"theirs", "llama_state_size": 6})
    llm.load_state(state)
    assert_array_equal(llm.scores[-1], Model(tiny_gguf).eval([5, 6]))


@pytest.fixture(params=["memory", "disk"])
def cache(request, tmp_path):
    return LlamaRAMCache() if request.param == "memory" else LlamaDiskCache(tmp_path / "states")


def test_a_cache_carries_a_prompt_to_another_llama_of_the_same_model(tiny_gguf, tmp_path, cache):
    first, second, other = Llama(tiny_gguf), Llama(tiny_gguf), Llama(write_llama(tmp_path / "o.gguf", seed=1))
    for llm in (first, second, other):
        llm.set_cache(cache)
    list(first(TOKENS[:200], max_tokens=2, stream=True))
    for llm, n_read in ((second, 10), (other, 210)):
        spy = Spy(llm.model)
        llm(TOKENS[:210], max_tokens=1)
        assert spy.take_count() == n_read
        assert_array_equal(llm.scores[-1], Model(llm.model_path).eval(TOKENS[:210]))


def test_a_cache_keeps_to_its_capacity(tiny_gguf, cache):
    state = state_after(tiny_gguf, TOKENS)
    cache[[1, 2]] = state
    cache.capacity_bytes = cache.cache_size * 3 // 2
    cache[[3, 4]] = state
    assert ([1, 2] in cache, [3, 9] in cache) == (False, True)
    assert cache[[3, 9]].llama_state == state.llama_state
    with pytest.raises(KeyError):
        cache[[1, 2]]


def test_a_damaged_file_is_a_miss(tiny_gguf, tmp_path):
    cache = LlamaDiskCache(tmp_path)
    cache[[1]] = state_after(tiny_gguf, [1])
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [1] not in cache
