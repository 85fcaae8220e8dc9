"""Encoding and decoding, against the libraries that trained the vocabularies."""

import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from gguf import TokenType

from llama_cpp import _native
from llama_cpp.errors import ArgumentError, ArgumentTypeError, ModelFileError, UnsupportedError
from llama_cpp.tokenizer.patterns import PRE_TOKENIZERS
from vocab_files import (
    ATOMS,
    bpe_keys,
    open_vocabulary,
    random_texts,
    reference_bpe,
    reference_spm,
    spm_keys,
    write_vocabulary,
)

CONTROL = ["<|bos|>", "<|im_start|>", "<|im_end|>"]
USER = ["<think>", "<think>\n", "é ü"]
TEXTS = ["", " ", "\0", "a" * 700, " " * 300 + "x", *random_texts(200)]


@pytest.fixture
def make(tmp_path):
    names = itertools.count()
    return lambda *keys: open_vocabulary(write_vocabulary(tmp_path / f"{next(names)}.gguf", *keys))


@pytest.fixture(scope="module")
def bpe():
    return reference_bpe(CONTROL, USER)


@pytest.fixture(params=["bpe", "spm"])
def keys(request, bpe):
    if request.param == "bpe":
        return bpe_keys(bpe, bos_token_id=bpe.token_to_id("<|bos|>"))
    return spm_keys(reference_spm(), CONTROL)


def tiny_bpe(tokens, merges, **changes):
    return {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": merges} | changes


def both_ways(vocabulary, text):
    """The ids, after checking that a first call and a call with all merges loaded agree."""
    first, *later = [vocabulary.encode(text) for _ in range(8)]
    assert all(tokens == first for tokens in later)
    return first


# Byte-level BPE


def test_bpe_matches_tokenizers(make, bpe):
    vocabulary = make(bpe_keys(bpe))
    for text in TEXTS + random_texts(100, atoms=ATOMS + (CONTROL + USER) * 3):
        expected = bpe.encode(text).ids
        assert vocabulary.encode(text, special=True) == expected
        assert vocabulary.decode(expected, special=True) == text


def test_the_first_text_of_a_vocabulary_matches_tokenizers(tmp_path, bpe):
    path = write_vocabulary(tmp_path / "v.gguf", bpe_keys(bpe))
    for text in [*TEXTS[:60], "".join(TEXTS) * 3]:
        assert open_vocabulary(path).encode(text) == bpe.encode(text).ids


def test_a_short_first_text_loads_few_merges_and_decoding_loads_none(make, bpe, monkeypatch):
    loaded, real = [], tokenizers.models.BPE

    def counting(vocab, merges, **options):
        loaded.append(len(merges))
        return real(vocab, merges, **options)

    monkeypatch.setattr(tokenizers.models, "BPE", counting)
    keys = bpe_keys(bpe)
    vocabulary = make(keys)
    assert vocabulary.decode(bpe.encode("the cat").ids) == "the cat"
    assert vocabulary.eog and vocabulary.nl >= 0 and loaded == []
    vocabulary.encode("the cat")
    assert 0 < loaded[0] < 20
    for text in TEXTS:
        vocabulary.encode(text)
    assert loaded.count(len(keys["merges"])) == 1 and len(loaded) < 8


def test_control_tokens_are_text_unless_asked_for(make):
    reference = reference_bpe(CONTROL, USER)
    reference.encode_special_tokens = True
    vocabulary = make(bpe_keys(reference))
    for text in random_texts(100, atoms=ATOMS + (CONTROL + USER) * 3):
        assert vocabulary.encode(text) == reference.encode(text).ids


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", [4]), ("tekken", [4]), ("qwen2", [3, 2])])
def test_ignore_merges_takes_a_whole_word(make, pre, expected):
    assert both_ways(make(tiny_bpe(["a", "b", "c", "ab", "abc"], ["a b"], pre=pre)), "abc") == expected


def test_merges_never_make_a_control_token(make):
    tokens, types = ["a", "b", "ab"], [1, 1, 3]
    assert both_ways(make(tiny_bpe(tokens, ["a b"], token_type=types, pre="llama-bpe")), "ab") == [0, 1]
    spm = {
        "model": "llama",
        "tokens": ["<unk>", *tokens],
        "token_type": [2, *types],
        "add_space_prefix": False,
    }
    assert make(spm).encode("ab") == [1, 2]


def test_a_byte_without_a_token_is_skipped_as_tokenizers_skips_it(make):
    reference = tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")])
    expected = [token.id for token in reference.tokenize("axb")]
    assert both_ways(make(tiny_bpe(["a", "b", "ab"], ["a b"])), "axb") == expected


@pytest.mark.parametrize("pre", sorted({rules: name for name, rules in PRE_TOKENIZERS.items()}.values()))
def test_no_pre_tokenizer_loses_text(make, bpe, pre):
    vocabulary = make(bpe_keys(bpe, pre=pre))
    for text in TEXTS[:40]:
        assert vocabulary.decode(vocabulary.encode(text)) == text


@pytest.mark.parametrize("pre", ["tekken", "gpt-4o", "kimi-k2", "youtu"])
def test_cased_patterns_cut_before_any_capital_and_keep_accents(make, bpe, pre):
    vocabulary = make(bpe_keys(bpe, pre=pre))
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for words in (["camel", "Case"], ["x", "Über"], ["cat", "Ελλάδα"], ["e\u0301"]):
        spelled = [byte_level.pre_tokenize_str(word)[0][0] for word in words]
        expected = [token.id for word in spelled for token in bpe.model.tokenize(word)]
        assert vocabulary.encode("".join(words)) == expected


def test_a_long_run_of_spaces_before_the_end(make):
    # Tried from each space in turn, this pattern would not finish.
    vocabulary = make(tiny_bpe(["Ġ", "1", "ĠĠ"], ["Ġ Ġ"], pre="deepseek-llm"))
    assert vocabulary.encode(" " * 400_000 + "1  ") == [2] * 200_000 + [1, 2]


def test_an_unknown_pre_tokenizer_fails_only_encoding(make, bpe):
    vocabulary = make(bpe_keys(bpe, pre="novel"))
    assert vocabulary.decode(bpe.encode("the cat").ids) == "the cat"
    assert not vocabulary.add_bos
    with pytest.raises(UnsupportedError, match=r"'novel'.*llama-bpe.*qwen2"):
        vocabulary.encode("the cat")


# SentencePiece


@pytest.mark.parametrize("byte_fallback", [True, False])
@pytest.mark.parametrize("prefix", [True, False])
def test_spm_matches_sentencepiece(make, byte_fallback, prefix):
    reference = reference_spm(byte_fallback, prefix)
    vocabulary = make(spm_keys(reference, add_space_prefix=prefix))
    assert vocabulary.adds_space_prefix is prefix
    for text in [*TEXTS, "unseen: ЖЖ 𝄞"]:
        expected = reference.encode(text)
        assert vocabulary.encode(text) == expected
        if byte_fallback:
            assert vocabulary.decode(expected) == vocabulary.decode([1, *expected, 2]) == text


def test_spm_starts_a_new_text_after_an_added_token(make):
    reference = reference_spm()
    vocabulary = make(spm_keys(reference, ["<|c|>"], ["<u>"]))
    control, user = reference.vocab_size(), reference.vocab_size() + 1
    the, cat = reference.encode("the"), reference.encode("cat")
    assert vocabulary.encode("the<|c|><u>cat", special=True) == [*the, control, user, *cat]
    assert vocabulary.encode("the<|c|><u>cat") == [*reference.encode("the<|c|>"), user, *cat]


def test_an_added_token_has_a_limit_of_length(make):
    reference = reference_spm()
    assert make(spm_keys(reference, [], ["u" * 1024])).encode("u" * 1024) == [reference.vocab_size()]
    with pytest.raises(ModelFileError, match="over 1,024 characters"):
        make(spm_keys(reference, [], ["u" * 1025])).encode("u")


def test_the_merge_loop_takes_the_best_score_and_then_the_leftmost():
    pieces = [b"?", b"a", b"b", b"aa", b"ab"]
    for scores, expected in [([0, 0, 0, 1, 1], [3, 2]), ([0, 0, 0, 1, 2], [1, 4])]:
        merger = _native.SentencePiece(pieces, np.array(scores, np.float32), [0] * 256)
        assert merger.encode(b"aab") == expected
        assert merger.encode(b"aaa") == [3, 1]
        assert merger.encode(b"\xffa\xe4\xb8") == [0, 1, 0, 0]
        assert merger.encode(b"a" * 400_000) == [3] * 200_000


@pytest.mark.parametrize(
    ("scores", "byte_ids"), [([0, 0], [0] * 256), ([np.nan], [0] * 256), ([0], [0] * 255), ([0], [1] * 256)]
)
def test_the_merge_loop_refuses_inconsistent_tables(scores, byte_ids):
    with pytest.raises(ArgumentError):
        _native.SentencePiece([b"a"], np.array(scores, np.float32), byte_ids)


# Tokens


def test_readers_give_the_files_values(make):
    reference = reference_spm()
    vocabulary = make(spm_keys(reference))
    assert (vocabulary.vocab_type, vocabulary.n_vocab) == (1, reference.vocab_size())
    assert (vocabulary.bos, vocabulary.eos) == (reference.bos_id(), reference.eos_id())
    assert (vocabulary.cls, vocabulary.sep, vocabulary.prefix, vocabulary.eot) == (-1, -1, -1, -1)
    assert vocabulary.text(500) == reference.id_to_piece(500)
    assert vocabulary.score(np.int32(500)) == reference.get_score(500)
    assert [vocabulary.type(token) for token in (0, 1, 3, 500)] == [2, 3, 6, 1]


def test_newline_and_control_pieces(make, keys):
    vocabulary = make(keys)
    end = keys["tokens"].index("<|im_end|>")
    assert vocabulary.token_bytes(vocabulary.nl) == b"\n"
    assert vocabulary.token_bytes(end) == b""
    assert vocabulary.token_bytes(end, special=True) == b"<|im_end|>"


def test_part_of_a_character_decodes_to_a_replacement(make, keys):
    vocabulary = make(keys | {"add_space_prefix": False})
    tokens = vocabulary.encode("𝄞")
    assert b"".join(map(vocabulary.token_bytes, tokens)) == "𝄞".encode()
    assert vocabulary.decode(tokens[:-1]) == "\ufffd"


@pytest.mark.parametrize("asks", [True, False])
def test_a_prompt_has_one_bos_if_the_model_asks(make, keys, asks):
    vocabulary = make(keys | {"add_bos_token": asks})
    bos, plain = vocabulary.bos, vocabulary.encode("the")
    assert vocabulary.encode_prompt("the") == [bos] * asks + plain
    assert vocabulary.encode_prompt("") == [bos] * asks
    assert vocabulary.encode_prompt(vocabulary.text(bos) + "the") == [bos, *plain]
    assert vocabulary.encode("the", add_bos=True) == [bos, *plain]


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", True), ("tekken", True), ("smollm", False)])
def test_the_pre_tokenizer_decides_bos_where_no_key_does(make, pre, expected):
    assert make(tiny_bpe(["<s>", "a"], ["a a"], pre=pre, bos_token_id=0)).add_bos is expected
    assert make(tiny_bpe(["<s>", "a"], ["a a"], pre=pre)).add_bos is False


@pytest.mark.parametrize(
    ("texts", "endings"),
    [
        (
            "<|eot_id|> <|eom_id|> <|end_of_text|> <|start_header_id|>",
            "<|eot_id|> <|eom_id|> <|end_of_text|>",
        ),
        ("<|im_start|> <|im_end|> <|fim_prefix|> <|fim_pad|>", "<|im_end|> <|fim_pad|>"),
        ("<|end|> <|user|>", "<|end|>"),
        ("<|end|> <|return|> <|call|>", "<|return|> <|call|>"),
        ("</s> <turn|> <|tool_response>", "<turn|> <|tool_response>"),
    ],
)
def test_endings_are_found_by_key_and_by_text(make, texts, endings):
    tokens = ["a", "<stop>", *texts.split()]
    vocabulary = make(tiny_bpe(tokens, ["a a"], token_type=[1] + [4] * (len(tokens) - 1), eos_token_id=1))
    assert {tokens[token] for token in vocabulary.eog} == {"<stop>", *endings.split()}
    assert {vocabulary.type(token) for token in vocabulary.eog} == {TokenType.CONTROL}


def test_a_key_wins_over_a_well_known_text(make):
    tokens = ["a", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|endoftext|>", "<|im_end|>"]
    vocabulary = make(tiny_bpe(tokens, ["a a"], fim_mid_token_id=0))
    assert (vocabulary.prefix, vocabulary.suffix, vocabulary.middle, vocabulary.eot) == (1, 2, 0, 5)


# Bad input


def test_bad_ids_are_refused(make, keys):
    vocabulary = make(keys)
    readers = [vocabulary.text, vocabulary.score, vocabulary.type, vocabulary.token_bytes]
    for read in [*readers, lambda token: vocabulary.decode([5, token])]:
        for token in (-1, len(keys["tokens"]), 2**70):
            with pytest.raises(ArgumentError, match=str(token)):
                read(token)
        for token in (1.0, "1", None):
            with pytest.raises(ArgumentTypeError):
                read(token)


@pytest.mark.parametrize("letter", " A")
def test_a_run_past_the_limit_is_refused(make, bpe, letter):
    with pytest.raises(ArgumentError, match="run of 12,000,000 characters"):
        make(bpe_keys(bpe, pre="tekken")).encode(letter * 12_000_000)


def test_what_is_not_text_is_refused(make, keys):
    vocabulary = make(keys)
    with pytest.raises(ArgumentError, match=r"lone surrogate U\+D83D at index 3"):
        vocabulary.encode("the\ud83d")
    with pytest.raises(ArgumentTypeError, match="bytes"):
        vocabulary.encode(b"the")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", None),
        ("model", 3),
        ("tokens", None),
        ("tokens", "a"),
        ("tokens", [1, 2]),
        ("token_type", [1]),
        ("token_type", 1),
        ("token_type", ["a"] * 5000),
        ("token_type", [1.5] * 5000),
        ("scores", [0.0]),
        ("scores", ["a"] * 5000),
        ("bos_token_id", "one"),
        ("bos_token_id", [1, 2]),
        ("eos_token_id", 1.0),
        ("add_bos_token", "yes"),
    ],
)
def test_a_damaged_key_is_named(make, keys, name, value):
    vocabulary = make(keys | {name: value})
    with pytest.raises(ModelFileError, match=f"tokenizer.ggml.{name}'"):
        vocabulary.score(vocabulary.encode_prompt("the cat")[0])


@pytest.mark.parametrize(("name", "value"), [("merges", None), ("merges", [1]), ("merges", "a"), ("pre", 1)])
def test_a_damaged_bpe_key_is_named(make, bpe, name, value):
    with pytest.raises(ModelFileError, match=f"tokenizer.ggml.{name}'"):
        make(bpe_keys(bpe) | {name: value}).encode("the cat")


def test_damaged_spm_tables_are_named(make):
    keys = spm_keys(reference_spm())
    with pytest.raises(ModelFileError, match="scores"):
        make(keys | {"scores": [float("nan"), *keys["scores"][1:]]}).encode("the")
    with pytest.raises(ModelFileError, match="token 500"):
        make(keys | {"token_type": [6] * len(keys["tokens"])}).token_bytes(500)


def test_ids_out_of_range_are_ignored(make, bpe):
    assert make(spm_keys(reference_spm(), bos_token_id=2**32 - 1)).bos == 1
    vocabulary = make(bpe_keys(bpe, bos_token_id=10**6, eos_token_id=-1, add_bos_token=True))
    assert (vocabulary.bos, vocabulary.eos, vocabulary.add_bos) == (-1, -1, False)
    assert vocabulary.encode("the", add_bos=True) == bpe.encode("the").ids


def test_merges_and_tokens_that_make_no_sense_are_passed_over(make, capfd):
    tokens = [b"a", b"b", b"ab", b"", b"\xff\xfe", b"c"]
    merges = [b"", b" ", b"a", b"a  b", b"x y", b"b a", b"ab ab", b"\xff \xfe", b"a b"]
    vocabulary = make(tiny_bpe(tokens, merges, token_type=[1, 1, 1, 4, 1, 99]))
    assert both_ways(vocabulary, "ababba") == [2, 2, 1, 0]
    assert [vocabulary.token_bytes(token) for token in (3, 4, 5)] == [b"", b"\xff\xfe", b""]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("model", [None, "none", "no_vocab"])
def test_a_file_without_a_vocabulary(make, model):
    vocabulary = make({"model": model})
    assert (vocabulary.vocab_type, vocabulary.bos, vocabulary.nl, vocabulary.eog) == (0, -1, -1, frozenset())
    with pytest.raises(UnsupportedError, match="no vocabulary"):
        vocabulary.encode("the")


def test_an_unknown_kind_of_tokenizer_is_named(make):
    vocabulary = make({"model": "rwkv", "tokens": ["a", "b"]})
    assert vocabulary.n_vocab == 2
    with pytest.raises(UnsupportedError, match=r"'rwkv'.*'gpt2'.*'llama'"):
        vocabulary.encode("a")


# Processes and threads


def test_threads_share_a_new_vocabulary(make, keys):
    alone, shared, barrier = make(keys), make(keys), threading.Barrier(8)

    def encode_all(_):
        barrier.wait()
        return [shared.encode(text) for text in TEXTS]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode_all, range(8))) == [[alone.encode(text) for text in TEXTS]] * 8


FORKING = """
import os, sys, pathlib
from llama_cpp.gguf_file import GGUFFile
from llama_cpp.tokenizer import Vocabulary
import llama_cpp.chat

vocabulary = Vocabulary(GGUFFile(pathlib.Path(sys.argv[1])))
vocabulary.decode([vocabulary.nl])
assert not {"tokenizers", "jinja2"} & set(sys.modules)
text = "the cat<|im_end|>" * 5000
before = vocabulary.encode_prompt(text)
if os.fork() == 0:
    os._exit(vocabulary.encode_prompt(text) != before)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_imports_wait_and_a_fork_is_silent(tmp_path, bpe):
    path = write_vocabulary(tmp_path / "v.gguf", bpe_keys(bpe))
    environment = {name: value for name, value in os.environ.items() if name != "TOKENIZERS_PARALLELISM"}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, path]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
