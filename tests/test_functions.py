"""The module functions of llama_cpp.rb."""

import numpy as np
import pytest

import llama_cpp
from api_support import edited_gguf
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    Context,
    ContextFullError,
    ContextParams,
    Model,
    generate,
)

GREEDY = {"temperature": 0, "repeat_penalty": 1}


@pytest.fixture(scope="module")
def model(tiny_gguf, tmp_path_factory):
    """Draws printable ASCII alone, so that it never ends and its text shows every token."""

    def printable(name, values):
        if name == "output.weight":
            values[: 3 + 33] = values[3 + 127 :] = 0
            values *= 3
        return values

    return Model(edited_gguf(tiny_gguf, tmp_path_factory.mktemp("endless") / "m.gguf", (), printable))


@pytest.mark.parametrize("fields", [{}, {"logits_all": True}])
def test_generate_agrees_with_the_models_own(model, fields):
    context = Context(model, ContextParams(seed=4, **fields))
    context.eval([9] * 40, 0)  # what was there does not matter
    shared = {
        "repeat_last_n": 8,
        "top_k": 20,
        "top_p": 0.9,
        "tfs_z": 0.99,
        "typical_p": 0.95,
        "temperature": 2,
    }
    text = generate(context, "in the world", n_predict=40, n_batch=3, frequency=0.5, presence=-0.2, **shared)
    penalties = {"repeat_penalty": 1.1, "frequency_penalty": 0.5, "presence_penalty": -0.2}
    assert len(text) == 40
    assert text == model.generate(" in the world", max_tokens=40, seed=4, **penalties, **shared)


@pytest.mark.parametrize(("n_keep", "n_kept"), [(0, 0), (3, 3), (99, 12)])
def test_generate_goes_on_past_a_full_context(model, n_keep, n_kept):
    seen, drawn = model.tokenize(" hello"), []
    for _ in range(50):
        if len(seen) > 16:
            seen = seen[:n_kept] + seen[-((16 - n_kept) // 2 + 1) :]
        drawn.append(int(model.eval(seen).argmax()))
        seen.append(drawn[-1])
    context = Context(model, ContextParams(n_ctx=16))
    assert generate(context, "hello", 50, n_keep, 4, **GREEDY) == model.detokenize(drawn)


def test_generate_knows_that_a_sequence_has_less_room_than_the_context(model):
    context = Context(model, ContextParams(n_seq_max=2))
    assert len(generate(context, "x" * 500, 20, **GREEDY)) == 20


def test_generate_stops_at_an_end_token_and_joins_characters(model, monkeypatch):
    tokens = iter([*model.tokenize(" né 日\n"), model.token_eos, 50])
    monkeypatch.setattr(Context, "sample_token", lambda self, candidates: next(tokens))
    assert generate(Context(model), "a", n_predict=0) == ""
    assert generate(Context(model), "", n_predict=-1) == "né 日"


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"context": None}, ArgumentTypeError, "a Context"),
        ({"prompt": [1, 2]}, ArgumentTypeError, "prompt"),
        ({"prompt": "x" * 12}, ContextFullError, "13 tokens.* 16 .* 12"),
        ({"n_batch": 0}, ArgumentError, "n_batch"),
        ({"frequency": np.nan}, ArgumentError, "frequency"),
        ({"temperature": -1}, ArgumentError, "temperature"),
    ],
)
def test_generate_refuses_bad_arguments_before_any_work(model, keywords, error, message):
    context = Context(model, ContextParams(n_ctx=16))
    with pytest.raises(error, match=message):
        generate(**{"context": context, "prompt": "a"} | keywords)
    assert context.kv_cache_token_count == 0


def test_the_back_end_calls_leave_models_working(model, capfd, monkeypatch):
    before = model.eval("a")
    llama_cpp.init_backend()
    llama_cpp.numa_init(0)
    llama_cpp.backend_free()
    np.testing.assert_array_equal(model.eval("a"), before)
    with pytest.warns(RuntimeWarning, match="numactl"):
        llama_cpp.numa_init(1)

    monkeypatch.setenv("LLAMA_CPP_CPU", "scalar")
    assert "BACKEND = cpu (scalar)" in llama_cpp.print_system_info()
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("LLAMA_CPP_CPU", "abacus")
    with pytest.raises(ArgumentError, match="LLAMA_CPP_CPU"):
        llama_cpp.backend_init()


def test_facts(model):
    before, timings, after = llama_cpp.time_us(), Context(model).timings, llama_cpp.time_us()
    assert before - 1 <= timings.t_start_ms * 1000 <= after + 1
    assert llama_cpp.max_devices() == 1
    assert llama_cpp.supports_mmap() and llama_cpp.supports_mlock() and not llama_cpp.supports_gpu_offload()
