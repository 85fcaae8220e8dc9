"""Encoders and WordPiece, against transformers, sentence-transformers and llama.cpp."""

import functools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from tokenizers import BertWordPieceTokenizer
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertTokenizer

import llama_cpp
from hf_models import CORPUS, F32_CACHE, converted, edit_json, randomize
from llama_cpp import Batch, Context, ContextParams, Model
from llama_cpp.cli import main
from llama_cpp.errors import ArgumentTypeError, ContextFullError, UnsupportedError

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
KINDS = ["bert", "nomic_bert"]
TEXTS = [*CORPUS, "", "  Two  spaces\u00a0and\ta [SEP] or [x] ##ing ▁a", "x" * 120, CORPUS[0]]


def add_modules(folder, pooling, *others):
    kinds = ["Transformer", "Pooling", *others]
    (folder / "modules.json").write_text(
        json.dumps([{"type": f"sentence_transformers.models.{k}"} for k in kinds])
    )
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def make_bert(folder, kind="bert", lowercase=True):
    folder.mkdir()
    trained = BertWordPieceTokenizer(lowercase=lowercase)
    trained.train_from_iterator(CORPUS, vocab_size=250, show_progress=False)
    trained.save_model(str(folder))
    BertTokenizer(vocab=trained.get_vocab(), do_lower_case=lowercase).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(kind, vocab_size=256, max_position_embeddings=128, **sizes)
    randomize(AutoModel.from_config(config)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(kind, lowercase=True):
        folder = make_bert(tmp_path_factory.mktemp("saved") / "model", kind, lowercase)
        return folder, converted(folder)

    return make


def hidden_states(folder, texts):
    tokenizer, network = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    with torch.no_grad():
        return [
            network(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy() for text in texts
        ]


@pytest.mark.parametrize("kind", KINDS)
def test_embed_is_the_mean_of_transformers_however_the_steps_are_cut(saved, kind):
    folder, path = saved(kind)
    expected = [rows.mean(axis=0) for rows in hidden_states(folder, TEXTS)]
    with Model(path, **F32_CACHE) as model, Model(path, n_batch=4, n_ubatch=4, **F32_CACHE) as narrow:
        vectors = model.embed(TEXTS * 30, normalize=False)
        assert_allclose(vectors, expected * 30, atol=1e-3, rtol=0)
        assert_array_equal(narrow.embed(TEXTS, normalize=False), vectors[: len(TEXTS)])
        with ThreadPoolExecutor(4) as pool:
            alone = list(pool.map(functools.partial(model.embed, normalize=False), TEXTS))
        assert_array_equal(alone, vectors[: len(TEXTS)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_context_gives_each_tokens_row(saved, kind):
    folder, path = saved(kind)
    params = ContextParams(embeddings=True, logits_all=True, n_ubatch=4, **F32_CACHE)
    with Model(path) as model, Context(model, params) as context:
        context.decode(Batch.get_one([model.token_cls, *model.tokenize(CORPUS[0]), model.token_sep]))
        assert_allclose(context.embeddings, hidden_states(folder, CORPUS[:1])[0], atol=1e-3, rtol=0)
        with pytest.raises(UnsupportedError, match="is an encoder"):
            context.logits_ith(0)


@pytest.mark.peer
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_agrees_on_our_file(saved, peer, tmp_path, kind):
    # Not llama-embedding: it prints from a thread, and on a busy machine exits before all is written.
    path = saved(kind)[1]
    command = [peer("llama-debug"), "-m", path, "-p", CORPUS[2], "--embedding", "--pooling", "mean"]
    command += ["-t", "1", "-fa", "off", "--save-logits", "--logits-output-dir", tmp_path]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    expected = np.fromfile(next(tmp_path.glob("*-embeddings.bin")), np.float32)
    with Model(path) as model:
        # Its GELU is of the tanh form, and rounded to F16.
        assert_allclose(model.embed(CORPUS[2]), expected / np.linalg.norm(expected), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("pooling", "row"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, 0),
        ({"pooling_mode": "lasttoken"}, -1),
    ],
)
def test_pooling_comes_from_the_module_files(saved, tmp_path, pooling, row):
    folder = shutil.copytree(saved("bert")[0], tmp_path / "model")
    add_modules(folder, pooling, "Normalize")
    with Model(converted(folder), **F32_CACHE) as model:
        expected = [rows[row] for rows in hidden_states(folder, CORPUS)]
        assert_allclose(model.embed(CORPUS, normalize=False), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("mode", "others", "name"), [("max", [], "max"), ("mean", ["Dense"], "Dense")])
def test_modules_that_cannot_be_converted_are_named(saved, tmp_path, mode, others, name):
    folder = shutil.copytree(saved("bert")[0], tmp_path / "model")
    add_modules(folder, {"pooling_mode": mode}, *others)
    with pytest.raises(UnsupportedError, match=name):
        converted(folder)


def test_an_old_checkpoint_of_bert_gives_the_same_file(saved, tmp_path):
    folder = shutil.copytree(saved("bert")[0], tmp_path / "model")
    older = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values.clone()
        for name, values in load_file(folder / "model.safetensors").items()
    }
    stray = {"bert.embeddings.position_ids": torch.arange(128), "cls.predictions.bias": torch.ones(256)}
    save_file(older | stray, folder / "model.safetensors")
    (folder / "tokenizer.json").unlink()
    assert converted(folder).read_bytes() == saved("bert")[1].read_bytes()


def test_nomics_own_config_gives_the_same_file(saved, tmp_path):
    folder = shutil.copytree(saved("nomic_bert")[0], tmp_path / "model")
    own = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "max_trained_positions": 128}
    usual = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"]
    usual += ["max_position_embeddings", "rope_parameters"]
    edit_json(folder / "config.json", drop=usual, rotary_emb_base=1000, n_positions=8192, **own)
    assert converted(folder).read_bytes() == saved("nomic_bert")[1].read_bytes()


def test_an_encoder_refuses_to_generate(saved):
    with Model(saved("bert")[1]) as model:
        for call in (model.eval, model.generate, model.stream, model.chat, lambda _: Context(model)):
            with pytest.raises(UnsupportedError, match=r"is an encoder \(bert\).*embed"):
                call("the")


def test_the_commands_advise_embed_for_an_encoder(saved, capsys):
    folder, path = saved("bert")
    for command, *rest in (["bench"], ["perplexity", str(folder / "config.json")], ["generate", "the"]):
        assert main([command, str(path), *rest])
        assert capsys.readouterr().err.endswith("Run 'llama-cpp embed'.\n")


@pytest.mark.parametrize("n_ctx", [1, 2])
def test_a_text_is_never_cut_to_nothing(saved, n_ctx):
    with Model(saved("bert")[1], n_ctx=n_ctx) as model:
        for truncate in (False, True):
            with pytest.raises(ContextFullError, match=r"no room for text.*Raise n_ctx"):
                model.embed("the", truncate=truncate)


def test_embed_names_what_is_not_a_text(saved):
    with Model(saved("bert")[1]) as model:
        for given in ({"text": "a"}, [{"text": "a"}], ["a", {"text": "a"}], None):
            with pytest.raises(ArgumentTypeError, match=r"(The text|Text 1) must be a string or"):
                model.embed(given)


def test_without_n_ctx_the_trained_length_bounds_a_longer_table_of_positions(saved):
    overrides = {"bert.context_length": 64}
    for n_ctx, most in ((0, 64), (1024, 128)):
        model = Model(saved("bert")[1], kv_overrides=overrides, n_ctx=n_ctx)
        with model, pytest.raises(ContextFullError, match=f"holds {most}"):
            model.embed("a " * 200)


def test_a_long_text_is_cut_only_when_asked_and_keeps_sep(saved):
    with Model(saved("bert")[1], n_ctx=1024) as model:
        with pytest.raises(ContextFullError, match=r"Text 1 has 202 tokens.* 128"):
            model.embed(["a", "a " * 200])
        assert_array_equal(model.embed("a " * 200, truncate=True), model.embed("a " * 126))


@pytest.mark.parametrize("lowercase", [True, False])
def test_wordpiece_gives_the_ids_of_transformers(saved, lowercase):
    folder, path = saved("bert", lowercase)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with Model(path, vocab_only=True) as model:
        assert model.vocab_type == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        for text in TEXTS:
            assert [*model.tokenize(text, add_bos=True, special=True), model.token_sep] == tokenizer.encode(
                text
            )
        assert model.detokenize(model.tokenize("The rivers")) == ("the rivers" if lowercase else "The rivers")


def test_the_published_wordpiece_case(shared_data):
    path = shared_data / "vocab/ggml-vocab-bert-bge.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    with Model(path, vocab_only=True) as model:
        assert [model.tokenize(text) for text in texts] == [list(map(int, line.split())) for line in lines]
        assert (model.token_bos, model.token_eos) == (model.token_cls, model.token_sep) == (101, 102)


@pytest.mark.hub
def test_the_real_minilm_in_q8_0_agrees_with_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(MINILM, device="cpu")
    expected = reference.encode(TEXTS)
    with Model(MINILM) as model:
        assert model.metadata["bert.pooling_type"] == llama_cpp.LLAMA_POOLING_TYPE_MEAN
        cosines = np.sum(model.embed(TEXTS) * expected, axis=1)
    assert cosines[: len(CORPUS)].min() >= 0.999
    assert cosines.min() >= 0.998  # the mean of two or three tokens keeps more of their rounding

    long = " ".join(CORPUS * 20)
    with Model(MINILM, n_ctx=reference.max_seq_length) as model:
        assert len(model.tokenize(long)) > reference.max_seq_length == 256
        assert model.embed(long, truncate=True) @ reference.encode(long) >= 0.999
