"""Reads the vocabulary files that came before tokenizer.json, by building what that file would describe."""

from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from ..fields import Fields
from ..tokenizer.bpe import byte_level_splitter
from ..tokenizer.patterns import PRE_TOKENIZERS
from . import files
from .pieces import Pieces
from .tokenizer_json import read_tokenizer_json


def read_bpe_files(folder: Path, config: Fields) -> Pieces:
    """They do not say how text is cut into words: Qwen has a pattern of its own, and the rest use GPT-2's."""
    name = "qwen2" if config.text("model_type").startswith("qwen") else "gpt-2"

    def make() -> Tokenizer:
        lines = files.read_text(folder / files.BPE_MERGES).split("\n")
        merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        tokenizer = Tokenizer(models.BPE(files.read_object(folder / files.BPE_VOCABULARY), merges))
        tokenizer.pre_tokenizer = byte_level_splitter(PRE_TOKENIZERS[name].splits)
        if tokenizer.token_to_id("<|endoftext|>") is not None:
            tokenizer.add_special_tokens(["<|endoftext|>"])
        return tokenizer

    return read_tokenizer_json(folder / files.BPE_VOCABULARY, make)


def read_wordpiece_file(folder: Path, settings: Fields) -> Pieces:
    def make() -> Tokenizer:
        lines = files.read_text(folder / files.WORDPIECES).removesuffix("\n").split("\n")
        tokenizer = Tokenizer(models.WordPiece({text: i for i, text in enumerate(lines)}, unk_token="[UNK]"))
        lowercase = settings.flag("do_lower_case", True)
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
            strip_accents=settings.flag("strip_accents", lowercase),
            lowercase=lowercase,
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens(
            [each for each in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if each in lines]
        )
        return tokenizer

    return read_tokenizer_json(folder / files.WORDPIECES, make)
