"""Embeddings in and out, and attention that looks ahead, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers import AutoModelForCausalLM

from api_support import random_tokens
from llama_cpp import (
    GGML_TYPE_F32,
    LLAMA_POOLING_TYPE_CLS,
    LLAMA_POOLING_TYPE_LAST,
    LLAMA_POOLING_TYPE_MEAN,
    LLAMA_POOLING_TYPE_NONE,
    LLAMA_POOLING_TYPE_RANK,
    ArgumentError,
    ArgumentTypeError,
    Batch,
    Context,
    ContextFullError,
    ContextParams,
    Model,
    UnsupportedError,
)

EXACT = {"type_k": GGML_TYPE_F32, "type_v": GGML_TYPE_F32}
TOLERANCE = 2e-4  # values are about 1, and both sides sum in F32
POOLINGS = {
    LLAMA_POOLING_TYPE_MEAN: lambda rows: rows.mean(0),
    LLAMA_POOLING_TYPE_CLS: lambda rows: rows[0],
    LLAMA_POOLING_TYPE_LAST: lambda rows: rows[-1],
}


@pytest.fixture(scope="module")
def source(original, tmp_path_factory):
    from llama_cpp.convert import convert

    path = tmp_path_factory.mktemp("embed") / "m.gguf"
    convert(original, path, "F32", progress=False)
    return path


@pytest.fixture(scope="module")
def reference(original):
    network = AutoModelForCausalLM.from_pretrained(original, attn_implementation="eager")

    def run(tokens=None, **inputs):
        """The embeddings and the logits."""
        with torch.no_grad():
            ids = None if tokens is None else torch.tensor([tokens])
            hidden = network.model(ids, **inputs).last_hidden_state[0]
            return hidden.numpy(), network.lm_head(hidden).numpy()

    run.table = network.model.embed_tokens.weight.detach().numpy()
    return run


def test_a_context_gives_embeddings_beside_logits(source, reference):
    tokens = random_tokens(20)
    hidden, logits = reference(tokens)
    context = Context(Model(source), ContextParams(embeddings=True, **EXACT))
    assert context.pooling_type == LLAMA_POOLING_TYPE_NONE

    context.eval(tokens, 0)
    assert_allclose(context.embeddings, hidden[-1], atol=TOLERANCE)
    context.embeddings[:] = 0
    assert_allclose(context.logits, logits[-1], atol=TOLERANCE)
    with pytest.raises(ArgumentError, match="pooling_type"):
        context.embeddings_seq(0)

    batch = Batch(20)
    for i, token in enumerate(tokens):
        batch.add(token, i, [1], i in (3, 11))
    context.decode(batch)
    assert_allclose(context.embeddings, hidden[[3, 11]], atol=TOLERANCE)
    assert_allclose(context.embeddings_ith(11), hidden[11], atol=TOLERANCE)
    assert_allclose(context.logits_ith(3), logits[3], atol=TOLERANCE)
    with pytest.raises(ArgumentError, match="place 4"):
        context.embeddings_ith(4)


@pytest.mark.parametrize("kind", POOLINGS)
def test_a_context_pools_each_sequence(source, reference, kind):
    context = Context(Model(source), ContextParams(embeddings=True, pooling_type=kind, n_ubatch=8, **EXACT))
    texts = {2: [7, *random_tokens(12, 1)], 5: [7, *random_tokens(30, 2)]}
    batch = Batch(50, 0, 2)
    batch.add(7, 0, [2, 5], False)
    for position in range(1, 31):
        for seq_id, tokens in texts.items():
            if position < len(tokens):
                batch.add(tokens[position], position, [seq_id], False)
    context.decode(batch)

    for seq_id, tokens in texts.items():
        assert_allclose(context.embeddings_seq(seq_id), POOLINGS[kind](reference(tokens)[0]), atol=TOLERANCE)
    assert len(context.embeddings) == len(context.logits) == 0
    with pytest.raises(ArgumentError, match="sequence 0"):
        context.embeddings_seq(0)


def test_embeddings_must_be_asked_for(source):
    context = Context(Model(source))
    context.eval([5], 0)
    with pytest.raises(ArgumentError, match="embeddings=True"):
        _ = context.embeddings


@pytest.mark.parametrize("kind", POOLINGS)
def test_embed_pools_and_normalizes(source, reference, kind):
    tokens = random_tokens(40)
    expected = POOLINGS[kind](reference(tokens)[0])
    by_field = Model(source, pooling_type=kind, **EXACT)
    by_file = Model(source, kv_overrides={"llama.pooling_type": int(kind)}, **EXACT)
    assert_allclose(by_field.embed(tokens, normalize=False), expected, atol=TOLERANCE)
    assert_allclose(by_file.embed(tokens), expected / np.linalg.norm(expected), atol=TOLERANCE)


def test_each_text_of_a_list_is_embedded_as_it_is_alone(source):
    texts = ["the river " * n + str(n) for n in (1, 40, 3, 25, 3, 60)]
    alone = [Model(source).embed(text) for text in texts]
    model = Model(source, n_batch=16, n_seq_max=4)
    vectors = model.embed(texts)
    assert (vectors.dtype, vectors.shape) == (np.float32, (6, model.n_embd))
    assert_array_equal(vectors, alone)
    with ThreadPoolExecutor(6) as pool:
        assert_array_equal(list(pool.map(model.embed, texts)), alone)
    assert model.embed([]).shape == (0, model.n_embd)


def test_embed_adds_the_models_special_tokens_and_cuts_only_when_asked(source):
    flags = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.add_eos_token": True}
    model = Model(source, n_ctx=12, kv_overrides=flags)
    short, long = "the river", "the river runs " * 20
    assert_array_equal(
        model.embed(short), model.embed([model.token_bos, *model.tokenize(short), model.token_eos])
    )
    with pytest.raises(ContextFullError, match=r"Text 1 has \d+ tokens.*holds 12.*truncate"):
        model.embed([short, long])
    cut = [model.token_bos, *model.tokenize(long)[:10], model.token_eos]
    assert_array_equal(model.embed(long, truncate=True), model.embed(cut))


def test_embed_refuses_what_has_no_vector(source, tiny_gguf):
    with pytest.raises(ArgumentError, match="Text 1 has no tokens"):
        Model(tiny_gguf).embed(["a", ""])
    with pytest.raises(ArgumentError, match="NONE"):
        Model(source, pooling_type=LLAMA_POOLING_TYPE_NONE).embed("a")
    with pytest.raises(UnsupportedError, match=r"RANK.*Model.rerank"):
        Model(source, pooling_type=LLAMA_POOLING_TYPE_RANK).embed("a")


def test_vectors_stand_in_for_tokens(source, reference):
    tokens = random_tokens(10)
    vectors = np.random.default_rng(0).standard_normal((7, 64), np.float32)
    inputs = np.concatenate([reference.table[tokens[:5]], vectors, reference.table[tokens[5:]]])
    _, logits = reference(inputs_embeds=torch.tensor(inputs[None]))
    context = Context(Model(source), ContextParams(n_ubatch=3, **EXACT))

    context.eval(tokens[:5], 0)
    context.eval_embd(vectors[:4].ravel().tolist(), 5)
    assert_allclose(context.logits, logits[8], atol=TOLERANCE)
    batch = Batch(3, n_embd=64)
    for i in range(4, 7):
        batch.add(vectors[i], 5 + i, [0], True)
    context.decode(batch)
    assert_allclose(context.logits, logits[9:12], atol=TOLERANCE)
    assert_array_equal(batch.get_token(1), vectors[5])
    context.eval(tokens[5:], 12)
    assert_allclose(context.logits, logits[-1], atol=TOLERANCE)


@pytest.mark.parametrize(
    ("embd", "error", "message"),
    [
        (np.zeros(65), ArgumentError, "rows of 64"),
        (np.zeros((2, 32)), ArgumentError, "rows of 64"),
        (np.full(64, 1e300), ArgumentError, "infinite"),
        ([], ArgumentError, "no tokens"),
        ([[1.0], [1.0, 2.0]], ArgumentTypeError, "embd"),
        ("text", ArgumentTypeError, "embd"),
    ],
)
def test_bad_vectors_are_refused(source, embd, error, message):
    with pytest.raises(error, match=message):
        Context(Model(source)).eval_embd(embd, 0)


def test_an_unflagged_token_has_no_embedding(tiny_gguf):
    context = Context(Model(tiny_gguf), ContextParams(embeddings=True))
    context.eval([5, 6], 0)
    with pytest.raises(ArgumentError, match=r"place 0 has no embedding.*logits=True"):
        context.embeddings_ith(0)


def test_a_batch_of_another_width_is_refused(source):
    batch = Batch(1, n_embd=32)
    with pytest.raises(ArgumentTypeError, match="n_embd"):
        batch.add(5, 0, [0], True)
    batch.add(np.ones(32), 0, [0], True)
    with pytest.raises(ArgumentError, match=r"32 floats.*reads 64"):
        Context(Model(source)).decode(batch)


def test_attention_can_look_ahead_and_stop_again(source, reference):
    tokens = random_tokens(300)
    model = Model(source)
    context = Context(model, ContextParams(logits_all=True, n_ubatch=300, **EXACT))

    context.set_causal_attn(False)
    context.eval(tokens, 0)
    assert_allclose(
        context.logits, reference(tokens, attention_mask=torch.zeros(1, 1, 300, 300))[1], atol=TOLERANCE
    )
    with pytest.raises(ArgumentError, match=r"n_ubatch=300.*301"):
        context.eval([*tokens, 5], 0)

    context.set_causal_attn(True)
    context.eval(tokens, 0)
    assert_allclose(context.logits, reference(tokens)[1], atol=TOLERANCE)
