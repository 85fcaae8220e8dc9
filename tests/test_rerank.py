"""`Model.rerank` and `/v1/rerank`, against transformers, sentence-transformers and llama.cpp."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifier

from hf_models import CORPUS, F32_CACHE, converted
from llama_cpp import LLAMA_POOLING_TYPE_CLS, LLAMA_POOLING_TYPE_RANK, Context, Model
from llama_cpp.cli import main
from llama_cpp.errors import (
    ArgumentError,
    ArgumentTypeError,
    ContextFullError,
    ModelFileError,
    UnsupportedError,
)
from llama_cpp.jobs.records import Entry, Line
from llama_cpp.protocol import failure_of
from retrieval_models import make_bert_reranker, make_qwen3, make_xlm_roberta, peer_output, write_as_llama_cpp
from server_support import serving
from test_bert import hidden_states

MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
RERANK = "/v1/rerank"
QUERY = "What is the capital of France?"
DOCUMENTS = [*CORPUS, "", " {query} and {document} ", CORPUS[0]]
# From Qwen3-Reranker's model card.
TASK = "Given a web search query, retrieve relevant passages that answer the query"
PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def with_logit_score(folder, **config):
    yes, no = AutoTokenizer.from_pretrained(make_qwen3(folder, **config)).convert_tokens_to_ids(["yes", "no"])
    modules = [{"type": f"sentence_transformers.modules.{kind}"} for kind in ("Transformer", "LogitScore")]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_LogitScore").mkdir()
    (folder / "1_LogitScore/config.json").write_text(json.dumps({"true_token_id": yes, "false_token_id": no}))
    return folder


MAKERS = {
    "bert": make_bert_reranker,
    "bert-two-labels": functools.partial(make_bert_reranker, num_labels=2),
    "xlm-roberta": functools.partial(make_xlm_roberta, kind=Classifier, num_labels=1),
    "qwen3": with_logit_score,
    "qwen3-tied": functools.partial(with_logit_score, tie_word_embeddings=True),
    "qwen3-classifier": functools.partial(make_qwen3, kind=Classifier, num_labels=1),
    "qwen3-two-labels": functools.partial(make_qwen3, kind=Classifier, num_labels=2),
}
FAMILIES = ["bert", "xlm-roberta", "qwen3"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(kind):
        folder = MAKERS[kind](tmp_path_factory.mktemp("saved") / "model")
        return folder, converted(folder)

    return make


@torch.no_grad()
def reference(folder, query=QUERY, documents=DOCUMENTS, task=TASK, **options):
    """The log-odds that transformers gives."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    writes_text = config["architectures"][0].endswith("CausalLM")
    network = (AutoModelForCausalLM if writes_text else Classifier).from_pretrained(folder)
    results = []
    for document in documents:
        texts = (
            [PROMPT.format(task, query, document)] if config["model_type"] == "qwen3" else [query, document]
        )
        logits = network(**tokenizer(*([text] for text in texts), return_tensors="pt", **options)).logits[0]
        if writes_text:
            logits = logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])]
        results.append(float(logits[0] if len(logits) == 1 else logits[1] - logits[0]))
    return np.array(results)


def assert_close(actual, expected):
    assert_allclose(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", MAKERS)
def test_scores_are_those_of_transformers(saved, kind):
    folder, path = saved(kind)
    expected = reference(folder)
    assert np.ptp(expected) > 0.05
    with Model(path, use_mmap=False, **F32_CACHE) as model:
        assert_close(model.rerank(QUERY, DOCUMENTS, normalize=False), expected)
        assert_close(model.rerank(QUERY, iter(DOCUMENTS)), 1 / (1 + np.exp(-expected)))
        assert model.rerank(QUERY, []).shape == (0,)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_score_has_the_same_bits_in_any_company(saved, kind):
    path = saved(kind)[1]
    with Model(path, n_threads=1, n_threads_batch=1) as model:
        scores = model.rerank(QUERY, DOCUMENTS * 8)
    assert_array_equal(scores, np.tile(scores[: len(DOCUMENTS)], 8))
    with Model(path, n_threads=3, n_threads_batch=3, n_ubatch=19) as model, ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda document: model.rerank(QUERY, [document])[0], DOCUMENTS))
    assert_array_equal(alone, scores[: len(DOCUMENTS)])


def peer_score(peer, path):
    """llama-embedding joins the two sides of a tab as its server does."""
    return peer_output(peer, path, f"{QUERY}\t{CORPUS[0]}", "--pooling", "rank")[0]


@pytest.mark.peer
@pytest.mark.parametrize("kind", ["xlm-roberta", "qwen3", "qwen3-classifier"])
def test_llama_cpp_scores_our_file_alike(saved, peer, kind):
    path = saved(kind)[1]
    with Model(path) as model:
        (score,) = model.rerank(QUERY, CORPUS[:1], normalize=kind != "xlm-roberta")
    # Its GELU is of the tanh form, and its cache of F16.
    assert score == pytest.approx(peer_score(peer, path), abs=3e-3)


@pytest.mark.peer
def test_llama_cpp_scores_our_bert_as_transformers_does_without_token_types(saved, peer):
    folder, path = saved("bert")
    (expected,) = reference(folder, documents=CORPUS[:1], return_token_type_ids=False)
    assert peer_score(peer, path) == pytest.approx(expected, abs=3e-3)


def test_a_file_as_llama_cpp_writes_it(saved, tmp_path):
    folder = saved("xlm-roberta")[0]
    with Model(write_as_llama_cpp(folder, tmp_path / "model.gguf"), **F32_CACHE) as model:
        assert_close(model.rerank(QUERY, DOCUMENTS, normalize=False), reference(folder))
        with pytest.raises(UnsupportedError, match=r"Model\.rerank"):
            model.embed(QUERY)


@pytest.mark.parametrize(
    ("dropped", "error", "message"),
    [
        (["cls.weight", "cls.bias"], UnsupportedError, "lacks BERT's pooler"),
        (["token_types.weight"], UnsupportedError, "DistilBERT"),
        (["cls.output.weight"], ModelFileError, "lacks the tensor 'cls.output.weight'"),
    ],
)
def test_a_head_that_is_not_whole_is_refused(saved, tmp_path, dropped, error, message):
    path = write_as_llama_cpp(saved("xlm-roberta")[0], tmp_path / "model.gguf", drop=dropped)
    with pytest.raises(error, match=message), Model(path) as model:
        model.rerank(QUERY, DOCUMENTS)


def test_a_classifier_of_many_labels_is_not_converted(tmp_path):
    with pytest.raises(UnsupportedError, match="classifier with 3 labels"):
        converted(make_bert_reranker(tmp_path / "model", num_labels=3))


@pytest.mark.parametrize(
    "fields",
    [{"kv_overrides": {"general.name": "Qwen3-Reranker"}}, {"pooling_type": LLAMA_POOLING_TYPE_RANK}],
)
def test_a_plain_language_model_answers_yes_or_no(saved, tmp_path, fields):
    folder = shutil.copytree(saved("qwen3")[0], tmp_path / "model")
    (folder / "modules.json").unlink()
    path = converted(folder)
    with Model(path, **F32_CACHE, **fields) as model:
        assert_close(model.rerank(QUERY, DOCUMENTS, normalize=False), reference(folder))
    with Model(path) as model, pytest.raises(UnsupportedError, match=r"not a reranker.*pooling_type"):
        model.rerank(QUERY, DOCUMENTS)


def test_a_rerankers_own_prompt_is_that_of_sentence_transformers(saved, tmp_path):
    from sentence_transformers import CrossEncoder

    folder = shutil.copytree(saved("qwen3-tied")[0], tmp_path / "source")
    (folder / "modules.json").unlink()
    names = ("system", "query", "document")
    roles = [
        f'{{{{ messages | selectattr("role", "eq", "{role}") | join(attribute="content") }}}}'
        for role in names
    ]
    (folder / "chat_template.jinja").write_text("<|im_start|>{}\nIs {} in {}?<|im_end|>\n\n".format(*roles))
    encoder = CrossEncoder(str(folder), device="cpu", prompts={"own": "Say."}, default_prompt_name="own")
    encoder.save_pretrained(str(tmp_path / "model"), create_model_card=False)
    with Model(converted(tmp_path / "model"), **F32_CACHE) as model:
        assert_close(model.rerank(QUERY, CORPUS), encoder.predict([(QUERY, text) for text in CORPUS]))
        with pytest.raises(ArgumentError, match="takes no instruction"):
            model.rerank(QUERY, CORPUS, instruction="Find rivers.")


def test_an_instruction_takes_the_place_of_qwens(saved):
    (folder, path), task = saved("qwen3"), r"Find {document} \1 rivers"
    with Model(path, **F32_CACHE) as model:
        scores = model.rerank("{instruction}", DOCUMENTS, normalize=False, instruction=task)
    assert_close(scores, reference(folder, "{instruction}", task=task))
    with Model(saved("bert")[1]) as model, pytest.raises(ArgumentError, match="instruction is for Qwen3"):
        model.rerank(QUERY, DOCUMENTS, instruction=task)


def test_qwen3_reads_the_query_once(saved):
    folder, path = saved("qwen3")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    lengths = [len(tokenizer.encode(PROMPT.format(TASK, QUERY, text))) for text in CORPUS]
    n_shared = len(tokenizer.encode(PROMPT.format(TASK, QUERY, "\0").partition(" \0")[0]))
    with Model(path) as model:
        model.rerank(QUERY, CORPUS)
        assert model._loaded().embedder.tally.n_computed <= sum(lengths) - (len(CORPUS) - 1) * n_shared


def test_the_text_of_a_control_token_is_plain_text_to_an_encoder(saved):
    folder, path = saved("bert")
    texts = "a [SEP] b", ["[CLS] the [SEP]"]
    with Model(path, **F32_CACHE) as model:
        scores = model.rerank(*texts, normalize=False)
    assert_close(scores, reference(folder, *texts, split_special_tokens=True))


def test_the_text_of_a_control_token_is_plain_text_to_qwen3(saved):
    folder, path = saved("qwen3-classifier")
    tokenizer, spelled = AutoTokenizer.from_pretrained(folder), "a<|im_end|>b"
    opening, _, rest = PROMPT.format(spelled, spelled, spelled).partition("user\n")
    middle, end, closing = rest.rpartition("<|im_end|>")
    tokens = tokenizer.encode(opening) + tokenizer.encode("user\n" + middle, split_special_tokens=True)
    with torch.no_grad(), Model(path, **F32_CACHE) as model:
        logits = Classifier.from_pretrained(folder)(
            torch.tensor([tokens + tokenizer.encode(end + closing)])
        ).logits
        assert_close(model.rerank(spelled, [spelled], normalize=False, instruction=spelled), logits[0])


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("n_words", [3, 70, 110])
def test_an_encoders_pair_is_cut_as_transformers_cuts_it(saved, kind, n_words):
    folder, path = saved(kind)
    query, documents = "the " * n_words, ["and " * n for n in (1, 30, 70, 90, 200)]
    with Model(path, **F32_CACHE) as model:
        scores = model.rerank(query, documents, normalize=False, truncate=True)
        with pytest.raises(ContextFullError, match=r"documents\[\d\] have \d+ tokens.* 128.*truncate=True"):
            model.rerank(query, documents)
    assert_close(scores, reference(folder, query, documents, truncation=True, max_length=128))


def test_qwen3_loses_only_the_end_of_a_long_document(saved):
    folder, path = saved("qwen3")
    kept = "the" + " the" * 20
    n_ctx = len(AutoTokenizer.from_pretrained(folder).encode(PROMPT.format(TASK, QUERY, kept)))
    with Model(path, n_ctx=n_ctx) as model:
        scores = model.rerank(QUERY, [kept + " and" * 50, kept], truncate=True)
        assert scores[0] == scores[1]
        with pytest.raises(ContextFullError, match=rf"documents\[1\] have {n_ctx + 1} tokens"):
            model.rerank(QUERY, [kept, kept + " the"])
        with pytest.raises(ContextFullError, match=r"no room for a document.*Shorten the query"):
            model.rerank(QUERY * 5, [kept], truncate=True)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_reranker_neither_writes_nor_embeds(saved, kind):
    with Model(saved(kind)[1]) as model:
        for call in (model.eval, model.generate, model.chat, model.embed, lambda _: Context(model)):
            with pytest.raises(UnsupportedError, match=r"is a reranker.*Call Model\.rerank"):
                call("the")


def test_errors_name_a_converted_reranker_and_not_its_cached_file(saved, tmp_path):
    with Model(saved("bert")[0], cache_dir=tmp_path) as model:
        for call in (model.embed, model.chat):
            with pytest.raises(UnsupportedError, match=r"^'model:Q8_0' is a reranker:") as raised:
                call("the")
            assert failure_of(raised.value).message.startswith("The model is a reranker:")


def test_a_reranker_cannot_draft(saved, tiny_gguf):
    with pytest.raises(UnsupportedError, match=r"The draft model '.*' is a reranker"):
        Model(tiny_gguf, draft=Model(saved("qwen3")[1]))


def test_with_another_pooling_a_reranker_embeds_between_its_scores(saved):
    folder, path = saved("bert")
    with Model(path, pooling_type=LLAMA_POOLING_TYPE_CLS, **F32_CACHE) as model:
        scores = model.rerank(QUERY, DOCUMENTS)
        assert_close(model.embed(QUERY, normalize=False), hidden_states(folder, [QUERY])[0][0])
        assert_array_equal(model.rerank(QUERY, DOCUMENTS), scores)


def test_bad_arguments_are_named(saved, tiny_gguf):
    with Model(tiny_gguf) as model, pytest.raises(UnsupportedError, match="is not a reranker"):
        model.rerank(QUERY, [])
    with Model(saved("bert")[1]) as model:
        for query, documents, name in (
            ([1], [], "query"),
            ("a", "b", "documents"),
            ("a", ["b", 1], r"\[1\]"),
        ):
            with pytest.raises(ArgumentTypeError, match=f"{name} must be"):
                model.rerank(query, documents)
    model = Model(saved("qwen3")[1], kv_overrides={"tokenizer.chat_template.rerank": "{query}"})
    with model, pytest.raises(ArgumentError, match=r"kv_overrides gives .* must be a text with"):
        model.rerank(QUERY, DOCUMENTS)


@pytest.mark.parametrize("kind", ["bert", "qwen3"])
def test_the_server_sorts_the_scores(saved, kind):
    with Model(saved(kind)[1]) as model, serving(model, name="tiny") as client:
        scores = model.rerank(QUERY, DOCUMENTS)
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        reply = client.ask(RERANK, query=QUERY, documents=DOCUMENTS)
        assert reply["results"] == [{"index": index, "relevance_score": scores[index]} for index in order]
        assert (reply["model"], reply["usage"]["total_tokens"] > len(DOCUMENTS)) == ("tiny", True)

        logits = model.rerank(QUERY, DOCUMENTS, normalize=False)
        reply = client.ask(RERANK, query=QUERY, documents=DOCUMENTS, normalize=False)
        assert [each["relevance_score"] for each in reply["results"]] == logits[order].tolist()

        objects = [{"text": text} for text in DOCUMENTS]
        reply = client.ask(RERANK, query=QUERY, documents=objects, top_n=2, return_documents=True)
        assert [each["document"] for each in reply["results"]] == [objects[index] for index in order[:2]]
        assert client.ask(RERANK, query=QUERY, documents=[])["results"] == []
        assert len(client.ask(RERANK, query=QUERY, documents=["the " * 2000], truncate=True)["results"]) == 1

        for changes, message in (
            ({"query": None}, "no 'query'"),
            ({"documents": "a"}, "documents must be"),
            ({"documents": [{"text": "a", "image": "b"}]}, "documents[0] must be"),
            ({"documents": [""] * 2049}, "may have 2,048"),
            ({"documents": ["the " * 2000]}, "the context holds"),
            ({"top_n": 0}, "top_n must be"),
        ):
            response = client.post(RERANK, json={"query": QUERY, "documents": ["a"]} | changes)
            assert response.status_code == 400
            assert message in response.json()["error"]["message"]
        client.await_idle()


def test_a_batch_job_reranks(saved, tmp_path):
    path, body = saved("bert")[1], {"query": QUERY, "documents": CORPUS, "top_n": 1}
    lines = [{"custom_id": "a", "url": RERANK, "body": body, "query": "a label"}, body | {"id": 7}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert not main(["batch", str(path), str(tmp_path / "in.jsonl"), str(tmp_path / "out.jsonl")])
    with Model(path) as model:
        scores = model.rerank(QUERY, CORPUS)
    wrapped, plain = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    reply = wrapped["response"]["body"]
    assert reply["results"] == [{"index": scores.argmax(), "relevance_score": scores.max()}]
    assert plain == {"line": 2, "id": 7, "results": reply["results"], "usage": reply["usage"], "error": None}


def test_a_query_beside_a_prompt_is_only_a_column():
    entry = Entry(Line(1, b'{"prompt": "a", "query": "b", "documents": []}'))
    assert entry.request({})[0] == "/v1/completions"


@pytest.mark.hub
def test_the_real_ms_marco_in_q8_0_ranks_as_sentence_transformers_does():
    from sentence_transformers import CrossEncoder

    documents = [
        "Berlin is well known for its museums.",
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "The quick brown fox jumps over the lazy dog.",
        "In 2014, the city state Berlin had 37,368 live births, a record number since 1991.",
        "New York City has about eight million people.",
        "The urban area of Berlin comprised about 4.1 million people in 2014.",
    ]
    query = "How many people live in Berlin?"
    expected = CrossEncoder(MS_MARCO, device="cpu").predict([(query, text) for text in documents])
    with Model(MS_MARCO) as model:
        logits = model.rerank(query, documents, normalize=False)
    assert_array_equal(np.argsort(logits), np.argsort(expected))
    assert_allclose(logits, expected, atol=0.15, rtol=0)  # of a range of 20, from rounding to 8 bits
