"""`loglikelihood` and `logprobs`, against NumPy over all the logits, and against transformers."""

import tracemalloc

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from api_support import Spy, edited_gguf, random_tokens
from hf_models import make_llama
from llama_cpp import ArgumentError, ArgumentTypeError, ContextFullError, EngineError, Model
from llama_cpp.scheduling import batcher


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def expected(logits, tokens, start):
    """The score of `tokens[start:]`, from every token's logits."""
    rows, targets = log_softmax(logits)[start - 1 : len(tokens) - 1], tokens[start:]
    return pytest.approx(rows[range(len(targets)), targets].sum(), abs=1e-3), rows.argmax(
        1
    ).tolist() == targets


def from_eval(model, tokens, start):
    return expected(model.eval(tokens, logits_all=True), tokens, start)


@pytest.fixture(scope="module", params=[False, True], ids=["no BOS", "BOS"])
def model(tiny_gguf, request):
    return Model(tiny_gguf, kv_overrides={"tokenizer.ggml.add_bos_token": request.param})


def encoded(model, text):
    return model.tokenize(text, add_bos=model.add_bos_token)


def test_ids_are_scored_as_numpy_scores_them(model):
    prompt = random_tokens(9)
    greedy = model.generate(prompt, max_tokens=6, temperature=0).tokens
    continuations = [
        greedy,
        greedy[:1],
        [*greedy[:-1], greedy[-1] ^ 1],
        [greedy[0] ^ 1],
        random_tokens(70, 1),
    ]
    scores = model.loglikelihood(prompt, [*continuations, np.array(greedy), []])
    assert scores[:5] == [from_eval(model, prompt + each, 9) for each in continuations]
    assert [is_greedy for _, is_greedy in scores[:5]] == [True, True, False, False, False]
    assert scores[5:] == [scores[0], (0.0, True)]
    assert {type(value) for value in scores[0]} == {float, bool}
    assert model.loglikelihood(prompt, []) == []


@pytest.mark.parametrize(
    ("prompt", "continuation", "kept"),
    [
        ("see", " the end", "see"),
        ("see ", "the end", "see"),
        ("see th", "e", "see"),
        ("see the", "", "see the"),
    ],
)
def test_a_token_that_spans_the_boundary_is_the_continuations(model, prompt, continuation, kept):
    whole = encoded(model, prompt + continuation)
    beside, score = model.loglikelihood(prompt, ["!?", continuation])
    assert score == from_eval(model, whole, len(encoded(model, kept)))
    assert beside == from_eval(model, encoded(model, prompt + "!?"), len(encoded(model, prompt)))


def test_the_first_token_is_scored_only_after_bos(model):
    h, e, he = (model.tokenize(text)[0] for text in ("h", "e", "he"))
    tokens = [model.token_bos, he] if model.add_bos_token else [h, e]
    assert model.loglikelihood("h", ["e"]) == [from_eval(model, tokens, 1)]
    if model.add_bos_token:
        assert model.loglikelihood("", ["he"]) == [from_eval(model, tokens, 1)]
    else:
        with pytest.raises(ArgumentError, match="no tokens"):
            model.loglikelihood("", ["he"])


@pytest.mark.parametrize("n_prompt", [3, 100])
def test_the_prompt_is_read_once(tiny_gguf, n_prompt):
    model = Model(tiny_gguf, n_seq_max=3)
    spy = Spy(model)
    model.loglikelihood(random_tokens(n_prompt), [[first, 5, 6, 7] for first in range(20, 30)])
    assert spy.take_count() == n_prompt + 10 * 3


def test_only_a_few_rows_of_logits_are_held(tiny_gguf, monkeypatch):
    model = Model(tiny_gguf)
    monkeypatch.setattr(batcher, "MAX_LOGITS_BYTES", 8 * 4 * model.n_vocab)
    model.loglikelihood([1], [[2, 3]])
    tokens = random_tokens(500)
    tracemalloc.start()
    try:
        (score,) = model.loglikelihood(tokens[:2], [tokens[2:]])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 500 * 4 * model.n_vocab / 4
    assert score == from_eval(model, tokens, 2)


def test_bad_input_is_refused_before_any_work(tiny_gguf):
    model = Model(tiny_gguf, n_ctx=10)
    spy = Spy(model)
    for prompt, continuations, error, cause in [
        ("a", "text", ArgumentTypeError, "continuations must be a list"),
        ("a", [1, 2], ArgumentTypeError, r"continuations\[0\]"),
        ("a", ["b", [10**6]], ArgumentError, r"continuations\[1\]"),
        (["a", "b"], ["c"], ArgumentTypeError, "one prompt"),
        ([1] * 6, [[2], [2] * 6], ContextFullError, r"continuations\[1\] have 12 .* 10"),
    ]:
        with pytest.raises(error, match=cause):
            model.loglikelihood(prompt, continuations)
    assert spy.take_count() == 0
    tokens = random_tokens(10)
    assert model.loglikelihood(tokens[:6], [tokens[6:]] * 3) == [from_eval(model, tokens, 6)] * 3


def test_damaged_weights_are_an_error_and_not_a_score(tiny_gguf, tmp_path):
    def damage(name, values):
        return values * np.nan if name == "output_norm.weight" else values

    with pytest.raises(EngineError, match="damaged"):
        Model(edited_gguf(tiny_gguf, tmp_path / "nan.gguf", edit_tensor=damage)).loglikelihood("a", ["b"])


def test_each_logprob_belongs_to_its_own_token(model):
    settings = {
        "temperature": 2,
        "repeat_penalty": 1.5,
        "logit_bias": {70: 4},
        "grammar": "root ::= [A-Z]{12}",
    }
    prompt = encoded(model, "the end")
    reply = model.generate("the end", logprobs=3, seed=1, **settings)
    rows = log_softmax(model.eval(prompt + reply.tokens, logits_all=True))[len(prompt) - 1 : -1]
    assert [token for token, _, _ in reply.logprobs] == reply.tokens
    for row, (token, logprob, top) in zip(rows, reply.logprobs, strict=True):
        assert logprob == pytest.approx(row[token], abs=1e-5)
        assert top == [(best, pytest.approx(row[best], abs=1e-5)) for best in np.argsort(-row)[:3]]

    stream = model.stream("the end", logprobs=0, seed=1, **settings)
    assert "".join(stream) == reply
    assert stream.result.logprobs == [(token, logprob, []) for token, logprob, _ in reply.logprobs]
    assert model.generate("the end", max_tokens=1).logprobs is None
    assert model.generate("the end", max_tokens=0, logprobs=1).logprobs == []


def test_a_sentencepiece_model_agrees_with_transformers(tmp_path):
    folder = make_llama(tmp_path / "model", tokenizer="spm")
    model = Model(f"{folder}:F32", cache_dir=tmp_path / "cache", type_k=0, type_v=0)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def theirs(tokens, start):
        with torch.no_grad():
            return expected(reference(torch.tensor([tokens])).logits[0].numpy(), tokens, start)

    def ids(text):
        return [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]

    prompt, texts = ids("the cat"), [" sat on the mat", ", the end"]
    scores = [theirs(ids("the cat" + text), len(prompt)) for text in texts]
    assert model.loglikelihood("the cat", texts) == scores
    assert model.loglikelihood(prompt, texts) == scores  # no space is put before a continuation
    reply = model.generate("the cat", max_tokens=5, logprobs=0, seed=1)
    assert sum(logprob for _, logprob, _ in reply.logprobs) == theirs(prompt + reply.tokens, len(prompt))[0]
