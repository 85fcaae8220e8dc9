"""Unigram, XLM-RoBERTa and Qwen3's embeddings, against transformers, sentence-transformers and llama.cpp."""

import json
import shutil

import numpy as np
import pytest
import sentencepiece
from numpy.testing import assert_allclose, assert_array_equal
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

import llama_cpp
from hf_models import CORPUS, F32_CACHE, converted, edit_json
from llama_cpp import Model
from llama_cpp.errors import ContextFullError, ModelFileError, UnsupportedError
from retrieval_models import ODD_TEXTS, make_qwen3, make_xlm_roberta, peer_output, unigram_model
from test_bert import add_modules, hidden_states

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [*CORPUS, *ODD_TEXTS[:-1]]
ROWS = {"xlm-roberta": 0, "qwen3": -1}  # that each pools to


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    roberta = make_xlm_roberta(tmp_path_factory.mktemp("roberta") / "model")
    add_modules(roberta, {"pooling_mode_cls_token": True}, "Normalize")
    qwen = make_qwen3(tmp_path_factory.mktemp("qwen") / "model", AutoModel, adds_eos=True)
    add_modules(qwen, {"pooling_mode_lasttoken": True}, "Normalize")
    return {"xlm-roberta": (roberta, converted(roberta)), "qwen3": (qwen, converted(qwen))}


@pytest.fixture
def roberta(saved, tmp_path):
    return shutil.copytree(saved["xlm-roberta"][0], tmp_path / "model")


@pytest.mark.parametrize("kind", ROWS)
def test_embed_gives_the_pooled_row_of_transformers_with_the_same_bits_every_time(saved, kind):
    folder, path = saved[kind]
    expected = [rows[ROWS[kind]] for rows in hidden_states(folder, TEXTS)]
    with Model(path, n_threads=1, n_threads_batch=1, **F32_CACHE) as model:
        vectors = model.embed(TEXTS, normalize=False)
    assert_allclose(vectors, expected, atol=1e-3, rtol=0)
    with Model(path, n_threads=3, n_threads_batch=3, n_ubatch=7, **F32_CACHE) as model:
        assert_array_equal([model.embed(text, normalize=False) for text in TEXTS], vectors)


@pytest.mark.peer
@pytest.mark.parametrize("kind", ROWS)
def test_llama_cpp_embeds_our_file_alike(saved, peer, kind):
    path, text = saved[kind][1], CORPUS[5]
    expected = np.array(peer_output(peer, path, text))
    with Model(path) as model:
        # Its GELU is of the tanh form, and rounded to F16.
        assert_allclose(model.embed(text), expected / np.linalg.norm(expected), atol=2e-3, rtol=0)


def test_xlm_roberta_has_two_positions_fewer_than_its_table(saved):
    folder, path = saved["xlm-roberta"]
    with Model(path, **F32_CACHE) as model:
        (token,) = model.tokenize("the")
        assert model.n_ctx_train == 128
        longest = model.embed("the " * 200, normalize=False, truncate=True)
        assert_allclose(longest, hidden_states(folder, ["the " * 126])[0][0], atol=1e-3, rtol=0)
        with pytest.raises(ContextFullError, match="holds 128"):
            model.embed([token] * 129)


def test_the_head_of_pretraining_is_left_out(tmp_path):
    folder = make_xlm_roberta(tmp_path / "model", AutoModelForMaskedLM)
    with Model(converted(folder), **F32_CACHE) as model:
        expected = hidden_states(folder, CORPUS[:1])[0].mean(axis=0)
        assert_allclose(model.embed(CORPUS[0], normalize=False), expected, atol=1e-3, rtol=0)


def test_unigram_gives_the_ids_of_transformers(saved):
    folder, path = saved["xlm-roberta"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with Model(path, vocab_only=True) as model:
        assert model.vocab_type == llama_cpp.LLAMA_VOCAB_TYPE_UGM
        for text in [*CORPUS, *ODD_TEXTS, "a</s> the <mask>"]:
            assert [*model.tokenize(text, add_bos=True, special=True), model.token_eos] == tokenizer.encode(
                text
            )
        assert model.detokenize(model.tokenize("  The \uff52ivers ")) == "The rivers"


@pytest.mark.parametrize("space_prefix", [True, False])
@pytest.mark.parametrize("removes_spaces", [True, False])
def test_unigram_follows_the_keys_as_sentencepiece_does(saved, space_prefix, removes_spaces):
    proto = type(unigram_model()).FromString(unigram_model().SerializeToString())
    proto.normalizer_spec.add_dummy_prefix = space_prefix
    proto.normalizer_spec.remove_extra_whitespaces = removes_spaces
    reference = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
    keys = {"add_space_prefix": space_prefix, "remove_extra_whitespaces": removes_spaces}
    overrides = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    with Model(saved["xlm-roberta"][1], vocab_only=True, kv_overrides=overrides) as model:
        for text in [*CORPUS, "the <s> and </s>  <unk> are text  "]:
            assert model.tokenize(text) == [token + 1 if token else 3 for token in reference.encode(text)]


def test_the_other_spellings_of_the_tokenizer_give_the_same_file(saved, roberta):
    """These are bge-reranker-v2-m3's."""
    content = json.loads((roberta / "tokenizer.json").read_text(encoding="utf-8"))
    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    join = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"}
    edit_json(
        roberta / "tokenizer.json",
        normalizer={"type": "Sequence", "normalizers": [content["normalizer"], strip, join]},
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "add_prefix_space": True},
        post_processor={"type": "RobertaProcessing", "sep": ["</s>", 2], "cls": ["<s>", 0]}
        | {"trim_offsets": True, "add_prefix_space": True},
    )
    assert converted(roberta).read_bytes() == saved["xlm-roberta"][1].read_bytes()


def test_a_unigram_that_gguf_cannot_state_is_refused(roberta):
    edit_json(roberta / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(UnsupportedError, match=r"no way to state.*Lowercase"):
        converted(roberta)


@pytest.mark.parametrize("start", [b"\xff\xff\xff\x7f", b"\x08\0\0\0" + b"\x7f" * 8])
def test_a_damaged_map_of_characters_is_named(saved, tmp_path, start):
    whole = unigram_model().normalizer_spec.precompiled_charsmap
    damaged = start.ljust(len(whole), b"\0")
    (tmp_path / "model.gguf").write_bytes(saved["xlm-roberta"][1].read_bytes().replace(whole, damaged))
    model = Model(tmp_path / "model.gguf", vocab_only=True)
    with model, pytest.raises(ModelFileError, match=r"damaged vocabulary.*precompiled_charsmap"):
        model.tokenize("the")


@pytest.mark.hub
def test_the_real_multilingual_minilm_in_q8_0_agrees_with_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    sentences = [*CORPUS, "Wie spät ist es in Berlin?", "Москва — столица России.", "今日は良い天気ですね。"]
    reference = SentenceTransformer(MULTILINGUAL, device="cpu")
    tokenizer = reference.tokenizer.backend_tokenizer
    with Model(MULTILINGUAL) as model:
        for text in [*sentences, *ODD_TEXTS]:
            assert model.tokenize(text) == tokenizer.encode(text, add_special_tokens=False).ids
        expected = reference.encode(sentences, normalize_embeddings=True)
        assert np.sum(model.embed(sentences) * expected, axis=1).min() >= 0.999
