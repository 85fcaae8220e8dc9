"""Conversion of tokenizers, judged by transformers and SentencePiece."""

import json
import random
import shutil

import gguf
import pytest
import sentencepiece
from transformers import AutoTokenizer

from hf_models import CHATML, CORPUS, edit_json, make_llama
from llama_cpp import Model
from llama_cpp.convert import convert
from llama_cpp.errors import ModelFileError, ModelNotFoundError, UnsupportedError

_WORDS = [*" ".join(CORPUS).split(" "), " ", "  ", "\n", "\t", "🦙", "ß", "'S", "007"]
_RANDOM = random.Random(0)
TEXTS = CORPUS + ["A" + "".join(_RANDOM.choices(_WORDS + [" "] * 30, k=12)) for _ in range(100)]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    kinds = ("bpe", "smollm", "llama3", "spm")
    return {kind: make_llama(tmp_path_factory.mktemp(kind), tokenizer=kind, vocab_size=448) for kind in kinds}


@pytest.fixture
def copy(originals, tmp_path):
    return lambda kind="bpe": shutil.copytree(originals[kind], tmp_path / kind)


def load(folder):
    convert(folder, folder.parent / "out.gguf", "F32", progress=False)
    return Model(folder.parent / "out.gguf", vocab_only=True)


def ids(model, text):
    return model.tokenize(text, add_bos=model.add_bos_token, special=True)


def assert_same_ids(folder, texts=TEXTS):
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    assert [ids(model, text) for text in texts] == tokenizer(texts)["input_ids"]
    assert (model.token_bos, model.token_eos) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
    return model


@pytest.mark.parametrize(
    ("kind", "pre"), [("bpe", "gpt-2"), ("smollm", "smollm"), ("llama3", "llama-bpe"), ("spm", "default")]
)
def test_tokenizer_json_gives_the_ids_of_transformers(copy, kind, pre, caplog):
    model = assert_same_ids(copy(kind))
    assert model.metadata["tokenizer.ggml.pre"] == pre
    assert [model.detokenize(ids(model, text)) for text in TEXTS] == TEXTS
    assert (model.n_vocab, model.type(447)) == (448, gguf.TokenType.UNUSED)
    assert not [record for record in caplog.records if record.name.startswith("llama_cpp.convert")]


@pytest.mark.parametrize("form", ["tokenizer.model", "older tokenizer.json"])
def test_sentencepiece_gives_the_same_ids(copy, form):
    folder = copy("spm")
    reference = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    if form == "tokenizer.model":
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer_config.json").unlink()
    else:
        mark = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, mark]}
        model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        model["merges"] = [" ".join(pair) for pair in model["merges"]]
        edit_json(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None, model=model)
    model, texts = load(folder), [*TEXTS, " leading space", ""]
    assert [ids(model, text) for text in texts] == reference.encode(texts, add_bos=True)
    assert [model.type(token) for token in range(4)] == [2, 3, 3, 6]  # unknown, control twice, byte


def test_llama_2s_real_vocabulary_survives_tokenizer_json(tmp_path, shared_data):
    from transformers import LlamaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    path = shared_data / "vocab" / "ggml-vocab-llama-spm.gguf"
    original = Model(path, vocab_only=True)
    vocab = {original.text(token): token for token in range(original.n_vocab)}
    merges = generate_merges(vocab, {text: original.score(token) for text, token in vocab.items()})
    folder = make_llama(tmp_path / "model", vocab_size=len(vocab), hidden_size=8, num_hidden_layers=1)
    LlamaTokenizer(vocab=vocab, merges=merges).save_pretrained(folder)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()

    model = load(folder)
    assert [model.tokenize(text) for text in texts] == [list(map(int, line.split())) for line in lines]


def test_added_tokens(copy):
    folder = copy()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "two words"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|tool|>"]})
    tokenizer.save_pretrained(folder)
    model = assert_same_ids(folder, ["a<think> two words<|tool|><|im_end|>\n"])
    assert [model.type(token) for token in (400, 401, 402)] == [4, 4, 3]  # user-defined twice, control


def test_the_older_files_add_tokens_to_a_sentencepiece_model(copy):
    folder = copy("spm")
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text('{"<|im_end|>": 420, "<sep>": 421, "<pad>": 448}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    edit_json(folder / "tokenizer_config.json", add_bos_token=False, add_prefix_space=False)
    model = load(folder)
    assert ids(model, "<sep><|im_end|>") == [421, 420]
    assert model.text(ids(model, "the")[0]).startswith("t")
    assert (model.token_eos, model.type(420), model.n_vocab) == (420, gguf.TokenType.CONTROL, 448)
    assert model.token_is_eog(2)


@pytest.mark.parametrize("kind", ["bpe", "llama3", "spm"])
@pytest.mark.parametrize("add_bos", [False, True])
def test_bos_follows_transformers_when_the_files_disagree(copy, kind, add_bos):
    folder = copy(kind)
    edit_json(folder / "tokenizer_config.json", add_bos_token=add_bos)
    assert_same_ids(folder, ["Hello"])


def test_the_eos_ids_of_the_generation_config_end_a_text(copy):
    folder = copy("spm")
    edit_json(folder / "generation_config.json", eos_token_id=[301, 2, 303])
    model = load(folder)
    assert model.token_eos == 2
    assert [token for token in range(model.n_vocab) if model.token_is_eog(token)] == [2, 301, 303]


def test_more_eos_ids_than_gguf_has_keys_for_are_all_listed(copy):
    folder = copy()
    edit_json(folder / "generation_config.json", eos_token_id=[301, 302, 303])
    model = load(folder)
    assert list(model.metadata["tokenizer.ggml.eos_token_ids"]) == [2, 301, 302, 303]
    assert model.token_eot == 2  # <|im_end|> keeps the role that its name gives it
    assert [model.token_is_eog(token) for token in (300, 301, 302, 303)] == [False, True, True, True]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (None, {}),
        ("A", {"": "A"}),
        (
            [{"name": "tool_use", "template": "B"}, {"name": "default", "template": "A"}],
            {"": "A", ".tool_use": "B", "s": ["tool_use"]},
        ),
    ],
)
def test_chat_templates(copy, stored, expected):
    def templates():
        metadata, prefix = load(folder).metadata, "tokenizer.chat_template"
        return {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}

    folder = copy()
    edit_json(folder / "tokenizer_config.json", chat_template=stored)
    assert templates() == expected | {"": CHATML}  # the file of its own wins
    (folder / "chat_template.jinja").unlink()
    assert templates() == expected
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "rag.jinja").write_text("C")
    assert templates()[".rag"] == "C"


def byte_level(**changes):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True} | changes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": byte_level(use_regex=False)}, "none of the known ones: .*llama-bpe"),
        ({"pre_tokenizer": byte_level(add_prefix_space=True)}, "no way to state its pre-tokenizer"),
        ({"normalizer": {"type": "Lowercase"}}, "normalizer, Lowercase"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "no byte fallback"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}, "WordLevel"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_state_is_refused(copy, changes, message):
    folder = copy()
    edit_json(folder / "tokenizer.json", **changes)
    with pytest.raises(UnsupportedError, match=message):
        load(folder)


def test_ignore_merges_is_dropped_only_where_the_merges_make_every_word(copy):
    folder = copy()
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"] | {"ignore_merges": True}
    model["vocab"]["aĠb"] = 400  # no word has a space inside
    edit_json(folder / "tokenizer.json", model=model)
    assert_same_ids(folder).close()
    model["vocab"]["Ġzzz"] = 401
    edit_json(folder / "tokenizer.json", model=model)
    with pytest.raises(UnsupportedError, match=r"ignore_merges=True.*' zzz'"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"added_tokens_decoder": {"x": {}}}, "a token id for each key"),
        ({"added_tokens_decoder": {"440": {"content": "the"}}}, "gives 'the' two ids"),
        ({"added_tokens_decoder": {"440": {"content": "\ud800"}}}, "invalid text"),
        ({"eos_token": 2}, "eos_token = 2"),
        ({"chat_template": [1]}, "a list of objects"),
    ],
)
def test_a_bad_tokenizer_config(copy, changes, message):
    folder = copy()
    edit_json(folder / "tokenizer_config.json", **changes)
    with pytest.raises(ModelFileError, match=message):
        load(folder)


def test_a_tokenizer_that_is_missing_or_too_large(tmp_path):
    folder = make_llama(tmp_path / "model", vocab_size=300)
    with pytest.raises(ModelFileError, match="400 tokens, but the model has only 300"):
        load(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelNotFoundError, match="has no tokenizer"):
        load(folder)


def test_a_cut_sentencepiece_model_is_an_error(copy):
    folder = copy("spm")
    (folder / "tokenizer.json").unlink()
    content = (folder / "tokenizer.model").read_bytes()
    for length in range(0, len(content), 97):
        (folder / "tokenizer.model").write_bytes(content[:length])
        with pytest.raises(ModelFileError, match="not a whole SentencePiece model"):
            load(folder)
