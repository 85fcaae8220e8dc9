"""Vocabularies trained on the spot by their own libraries, and GGUF files that hold them."""

import functools
import io
import json
import random

import gguf
import sentencepiece
import tokenizers
from gguf import TokenType

from llama_cpp.gguf_file import GGUFFile
from llama_cpp.tokenizer import Vocabulary
from tiny_models import finish

WORDS = "the The cat HTTP camelCase naïve Über привет Ελλάδα 中文 かな カナ 한글 ไทย x A e\u0301"
SUFFIXES_AND_NUMBERS = "'s 't 're 'LL 'M ' 1 23 456 7890 ٣ ½"
SIGNS = '. , ! ? ... ( ) [ ] { } < > | / \\ - _ = + $ ` ~ ^ # " … 。 ， “ € 🦙'
SPACES = [" "] * 12 + ["  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000"]
ATOMS = WORDS.split() + SUFFIXES_AND_NUMBERS.split() + SIGNS.split() + SPACES


def random_texts(count, seed=0, atoms=ATOMS, length=30):
    rng = random.Random(seed)
    return ["".join(rng.choices(atoms, k=rng.randint(1, length))) for _ in range(count)]


def write_vocabulary(path, keys, metadata=None):
    """`keys` are the `tokenizer.ggml.*` keys without that prefix. `None` leaves a key out."""
    writer = gguf.GGUFWriter(path, "llama")
    named = {f"tokenizer.ggml.{name}": value for name, value in keys.items()} | (metadata or {})
    for key, value in named.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    finish(writer)
    return path


def open_vocabulary(path):
    return Vocabulary(GGUFFile(path))


@functools.cache
def _trained_bpe():
    # Trained on whole lines, so that merges reach across every boundary and a wrong cut changes the ids.
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(random_texts(4000, seed=99), trainer)
    return tokenizer.to_str()


def reference_bpe(control=(), user=()):
    """A `tokenizers.Tokenizer` that cuts words as GPT-2 does."""
    tokenizer = tokenizers.Tokenizer.from_str(_trained_bpe())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(control))
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in user])
    return tokenizer


def bpe_keys(tokenizer, **changes):
    ids = tokenizer.get_vocab()
    types = [int(TokenType.NORMAL)] * len(ids)
    for token, added in tokenizer.get_added_tokens_decoder().items():
        types[token] = int(TokenType.CONTROL if added.special else TokenType.USER_DEFINED)
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": sorted(ids, key=ids.get),
        "token_type": types,
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
    } | changes


def train_sentencepiece(texts, **options):
    """The bytes of a tokenizer.model, trained with Llama 2's options."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@functools.cache
def reference_spm(byte_fallback=True, add_dummy_prefix=True):
    texts = random_texts(1000, seed=99)
    model = train_sentencepiece(
        texts, vocab_size=700, byte_fallback=byte_fallback, add_dummy_prefix=add_dummy_prefix
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def spm_keys(processor, control=(), user=(), **changes):
    ids = range(processor.vocab_size())
    tests = {
        TokenType.UNKNOWN: processor.is_unknown,
        TokenType.CONTROL: processor.is_control,
        TokenType.BYTE: processor.is_byte,
    }
    types = [next((kind for kind, test in tests.items() if test(token)), TokenType.NORMAL) for token in ids]
    types += [TokenType.CONTROL] * len(control) + [TokenType.USER_DEFINED] * len(user)
    return {
        "model": "llama",
        "tokens": [*map(processor.id_to_piece, ids), *control, *user],
        "scores": [*map(processor.get_score, ids), *[0.0] * (len(control) + len(user))],
        "token_type": [int(kind) for kind in types],
    } | changes
