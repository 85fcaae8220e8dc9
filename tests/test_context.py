import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import llama_cpp
from api_support import DEADLINE, random_tokens
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    Batch,
    ClosedError,
    Context,
    ContextFullError,
    ContextParams,
    EngineError,
    Model,
    _native,
)

TOKENS = random_tokens(40)
F32_CACHE = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return Model(tiny_gguf)


@pytest.fixture(scope="module")
def expected(model):
    return model.eval(TOKENS, logits_all=True)


@pytest.mark.parametrize(
    ("fields", "rope"),
    [
        ({}, {}),
        ({"rope_freq_base": 300.0}, {"rope_theta": 300.0}),
        ({"rope_freq_scale": 0.25}, {"rope_type": "linear", "factor": 4.0}),
        ({"rope_freq_scale": 0.25, "rope_scaling_type": llama_cpp.LLAMA_ROPE_SCALING_TYPE_NONE}, {}),
    ],
)
def test_logits_match_transformers(tmp_path, fields, rope):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from hf_models import make_llama

    folder = make_llama(tmp_path / "model")

    def reference(changes):
        config = AutoConfig.from_pretrained(folder)
        config.rope_parameters = config.rope_parameters | changes
        network = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
        return network(torch.tensor([TOKENS])).logits[0].detach().numpy()

    model = Model(f"{folder}:F32", cache_dir=tmp_path / "cache", **F32_CACHE, **fields)
    context = Context(model, ContextParams(logits_all=True, **F32_CACHE, **fields))
    context.eval(TOKENS, 0)
    np.testing.assert_allclose(context.logits, reference(rope), atol=1e-3)
    assert_array_equal(model.eval(TOKENS, logits_all=True), context.logits)
    if rope:
        assert np.abs(context.logits - reference({})).max() > 1e-2


def test_eval_drops_what_follows_n_past(model, expected):
    context = Context(model, ContextParams(n_batch=8))
    context.eval(TOKENS[:10] + random_tokens(25, seed=1), 0)
    first, kept = context.logits, context.logits.copy()
    context.eval(np.array(TOKENS[10:30]), n_past=10)
    assert context.logits.shape == (model.n_vocab,)
    assert_array_equal(context.logits, expected[29])
    assert_array_equal(context.logits_ith(19), expected[29])
    assert context.kv_cache_token_count == 30
    assert_array_equal(first, kept)

    context.decode(Batch.get_one(TOKENS[5:7], 2, 5, 0))
    assert_array_equal(context.logits, expected[6])
    assert context.kv_cache_token_count == 7


def test_n_tokens_reads_only_the_first(model, expected):
    context, vectors = Context(model), np.random.default_rng(0).standard_normal((3, model.n_embd))
    context.eval(tokens=TOKENS, n_past=0, n_tokens=4)
    assert_array_equal(context.logits, expected[3])
    context.eval_embd(vectors[:2], 4)
    logits = context.logits
    context.eval_embd(embd=vectors.ravel(), n_past=4, n_tokens=2)
    assert_array_equal(context.logits, logits)
    for read, inputs in ((context.eval, TOKENS[:3]), (context.eval_embd, vectors)):
        with pytest.raises(ArgumentError, match="n_tokens must be from 0 to 3"):
            read(inputs, 0, 4)


def test_a_batch_of_several_sequences(model, expected):
    context, batch = Context(model), Batch(8, 0, 2)
    for position in range(3):
        batch.add(TOKENS[position], position, [0, 65535], position == 1)
    batch.add(TOKENS[3], 3, [65535], True)
    batch.add(TOKENS[9], 3, [0], True)
    context.decode(batch)
    batch.clear()

    assert_array_equal(context.logits, [expected[1], expected[3], model.eval([*TOKENS[:3], TOKENS[9]])])
    assert_array_equal([context.logits_ith(i) for i in (1, 3, 4)], context.logits)
    assert_array_equal([context.logits_ith(i) for i in (-4, -2, -1)], context.logits)
    for place in (0, 5, -6):
        with pytest.raises(ArgumentError, match="place"):
            context.logits_ith(place)


def test_removing_and_clearing(model, expected):
    context, batch = Context(model), Batch(1, 0, 1)
    context.eval(TOKENS, 0)
    context.decode(Batch.get_one(TOKENS[:6], seq_id=1))
    context.kv_cache_seq_rm(0, 20, -1)
    assert context.kv_cache_token_count == 26
    batch.add(TOKENS[20], 20, [0], True)
    context.decode(batch)
    assert_array_equal(context.logits, expected[20:21])
    context.kv_cache_seq_rm(-1, 4, -1)
    assert context.kv_cache_token_count == 8
    context.kv_cache_clear()
    assert context.kv_cache_token_count == 0


def test_a_refused_call_changes_nothing(model, expected):
    context = Context(model, ContextParams(n_ctx=16, n_seq_max=2))
    with pytest.raises(EngineError, match="no logits"):
        _ = context.logits
    context.eval(TOKENS[:10], 0)
    for error, pattern, call in [
        (ContextFullError, "16", lambda: context.eval(TOKENS, 5)),
        (ContextFullError, "16", lambda: context.decode(Batch.get_one(TOKENS[:7], seq_id=1))),
        (ArgumentError, "n_seq_max=2", lambda: context.decode(Batch.get_one([1], seq_id=2))),
        (ArgumentError, "seq_id", lambda: context.kv_cache_seq_rm(2, 0, -1)),
        (ArgumentError, str(model.n_vocab), lambda: context.eval([1, model.n_vocab], 0)),
        (ArgumentError, "-1", lambda: context.eval([-1], 0)),
        (ArgumentError, "no tokens", lambda: context.eval([], 0)),
        (ArgumentError, "n_past", lambda: context.eval([1], -1)),
        (ArgumentTypeError, "tokens", lambda: context.eval("text", 0)),
        (ArgumentTypeError, "Batch", lambda: context.decode([1])),
    ]:
        with pytest.raises(error, match=pattern):
            call()
        assert context.kv_cache_token_count == 10
        assert_array_equal(context.logits, expected[9])


def test_the_bounds_in_force(model, monkeypatch):
    context = Context(model)
    assert (context.n_ctx, context.n_batch, context.n_ubatch, context.n_seq_max) == (512, 2048, 512, 1)
    assert context.model is model

    context = Context(model, ContextParams(n_seq_max=3, n_batch=100))
    assert (context.n_ctx, context.n_ubatch) == (3 * 512, 100)
    with pytest.raises(ContextFullError, match="512"):
        context.eval([1] * 513, 0)
    Context(model, ContextParams(n_ctx=600)).eval([1] * 600, 0)  # past the trained length, as asked

    bytes_per_token = context._plan.native.bytes_per_token
    monkeypatch.setattr(_native, "memory_limit", lambda: 200 * bytes_per_token)
    assert Context(model).n_ctx == 100
    assert Context(model, ContextParams(**F32_CACHE)).n_ctx == 50


def test_a_context_inherits_no_settings_from_its_model(tiny_gguf):
    context = Context(Model(tiny_gguf, n_ctx=16, n_batch=4))
    assert (context.n_ctx, context.n_batch) == (512, 2048)


def test_later_changes_to_the_params_do_not_reach_the_context(model):
    params = ContextParams()
    context = Context(model, params)
    params.logits_all = True
    context.eval(TOKENS, 0)
    assert context.logits.ndim == 1


def test_a_context_outlives_its_model_and_an_array_its_context(tiny_gguf, expected):
    with Model(tiny_gguf) as model:
        context = Context(model)
    with pytest.raises(ClosedError):
        Context(model)
    with context:
        context.eval(TOKENS, 0)
        logits = context.logits
    context.close()
    assert_array_equal(logits, expected[-1])
    for use in (lambda: context.eval([1], 0), context.kv_cache_clear, lambda: context.logits):
        with pytest.raises(ClosedError):
            use()


def test_threads_take_turns_until_the_context_is_closed(model):
    context, outcomes = Context(model, ContextParams(n_seq_max=4)), []
    all_have_run = threading.Barrier(5)

    def work(seq_id):
        try:
            for i in range(10**9):
                context.decode(Batch.get_one(TOKENS, seq_id=seq_id))
                if i == 5:
                    all_have_run.wait(DEADLINE)
        except Exception as error:
            outcomes.append(type(error))

    threads = [threading.Thread(target=work, args=(i,), daemon=True) for i in range(4)]
    for thread in threads:
        thread.start()
    all_have_run.wait(DEADLINE)
    assert context.kv_cache_token_count == 4 * len(TOKENS)
    context.close()
    for thread in threads:
        thread.join(DEADLINE)
    assert outcomes == [ClosedError] * 4


def test_timings_count_prompts_and_single_tokens_apart(tiny_gguf, capsys):
    context = Context(Model(tiny_gguf))
    context.eval(random_tokens(9), 0)
    for position in (9, 10):
        context.eval([5], position)
    context.synchronize()

    timings = context.timings
    assert (timings.n_p_eval, timings.n_eval, timings.n_sample) == (9, 2, 0)
    assert min(timings.t_load_ms, timings.t_p_eval_ms, timings.t_eval_ms) > 0
    assert timings.t_end_ms - timings.t_start_ms > timings.t_p_eval_ms + timings.t_eval_ms
    context.print_timings()
    printed = capsys.readouterr()
    assert not printed.out and "9 tokens" in printed.err

    context.reset_timings()
    assert (context.timings.n_eval, context.timings.t_p_eval_ms) == (0, 0)
    assert context.timings.t_load_ms == timings.t_load_ms
    assert context.timings.t_start_ms >= timings.t_end_ms
