"""Reads tokenizer.json: byte-level BPE, WordPiece, Unigram, or SentencePiece's BPE rewritten as merges."""

import base64
import json
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import tokenizers
from gguf import TokenType

from ..errors import LlamaError, ModelFileError, UnsupportedError
from ..tokenizer import bpe, patterns, wordpiece
from .files import read_text
from .pieces import Piece, Pieces

logger = logging.getLogger(__name__)

_Step = dict[str, Any]
_SPACE = "▁"
_BYTE_PIECES = frozenset(bpe.BYTE_PIECES)
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
# Gemma's. It comes after the spaces are marked, and so finds none.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
# The ways in which Unigram tokenizers state that extra spaces go.
_SPLIT_AT_SPACES = {"type": "WhitespaceSplit"}
_JOIN_SPACES = [{"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": each} for each in (" ", _SPACE)]
_FALCON = patterns.PRE_TOKENIZERS["falcon"].splits


def read_tokenizer_json(
    path: Path, make: Callable[[], tokenizers.Tokenizer] | None = None, *, is_gemma4: bool = False
) -> Pieces:
    """`make` builds the tokenizer where `path` is a file of an older kind."""
    tokenizer = _load(path, make or (lambda: tokenizers.Tokenizer.from_str(read_text(path))))
    model = tokenizer["model"]
    normalizers = _steps(tokenizer["normalizer"], "normalizers")
    splitters = _steps(tokenizer["pre_tokenizer"], "pretokenizers")
    if model["type"] == "WordPiece":
        read = _wordpiece
    elif model["type"] == "Unigram":
        read = _unigram
    elif model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        known = "byte-level BPE, SentencePiece's BPE, Unigram or WordPiece"
        _refuse(path, f"its model, a {model['type']}, is not {known}")
    elif not model["merges"]:
        _refuse(path, "it has no merges")
    else:
        read = _byte_level if any(step["type"] == "ByteLevel" for step in splitters) else _sentencepiece
        read = _gemma4 if is_gemma4 and read is _sentencepiece else read
    pieces = read(path, model, normalizers, splitters)
    for token in tokenizer["added_tokens"]:
        kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        pieces.added[token["id"]] = Piece(token["content"], kind)
    if read is not _unigram and model["unk_token"] in model["vocab"]:
        pieces.roles["unk"] = model["vocab"][model["unk_token"]]
    for step in _steps(tokenizer["post_processor"], "processors"):
        if step["type"] == "TemplateProcessing":
            _read_template(path, step, pieces)
        if read is _unigram:
            _read_pair(step, pieces)
    return pieces


def _load(path: Path, make: Callable[[], tokenizers.Tokenizer]) -> dict[str, Any]:
    """A trip through the library checks the file, and brings each older spelling up to date."""
    try:
        current: dict[str, Any] = json.loads(make().to_str())
    except LlamaError:
        raise
    except BaseException as error:
        # The library raises plain `Exception`s, and panics that are not even that.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ModelFileError(f"'{path}' is not a valid tokenizer: {error}.") from error
    return current


def _refuse(path: Path, reason: str) -> NoReturn:
    raise UnsupportedError(f"'{path}' cannot be converted: {reason}.")


def _steps(step: _Step | None, list_key: str) -> list[_Step]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [inner for item in step[list_key] for inner in _steps(item, list_key)]
    return [step]


def _byte_level(path: Path, model: _Step, normalizers: list[_Step], splitters: list[_Step]) -> Pieces:
    for step in normalizers:
        if step["type"] != "NFC":
            _refuse(path, f"GGUF has no way to state its normalizer, {step['type']}")
        logger.warning(
            "GGUF cannot state that '%s' normalises to NFC: give the model text in that form.", path
        )
    splits = _spelled_alike([pattern for step in splitters for pattern in _patterns(path, step)])
    if splits == [*_FALCON[:2], patterns.DIGIT_RUN, _FALCON[2]]:  # its merges never join digits to the rest
        splits = list(_FALCON)
    alike = {
        name: row for name, row in patterns.PRE_TOKENIZERS.items() if _spelled_alike(row.splits) == splits
    }
    names = [name for name, row in alike.items() if row.ignore_merges == model["ignore_merges"]]
    if alike and not names:
        if word := _unmerged_word(model, splits):
            _refuse(
                path,
                f"GGUF cannot state ignore_merges={model['ignore_merges']} for its pre-tokenizer, and that "
                f"matters, as the merges do not make the token {word!r:.80}",
            )
        names = list(alike)
    if names:
        return Pieces(
            {token: Piece(text, TokenType.NORMAL) for text, token in model["vocab"].items()},
            {"model": "gpt2", "pre": names[0], "merges": [" ".join(pair) for pair in model["merges"]]},
        )
    _refuse(
        path,
        f"its pre-tokenizer, with the patterns {splits} and ignore_merges={model['ignore_merges']}, is none "
        f"of the known ones: {', '.join(sorted(patterns.PRE_TOKENIZERS))}",
    )


def _unmerged_word(model: _Step, splits: list[str]) -> str | None:
    """A token that is a whole word, but that the merges cut. With none, `ignore_merges` changes nothing."""
    merger = tokenizers.models.BPE(model["vocab"], list(map(tuple, model["merges"])))
    splitter = bpe.byte_level_splitter(splits)
    for text in model["vocab"]:
        if len(merger.tokenize(text)) != 1:
            word = bpe.piece_bytes(text).decode(errors="replace")
            if [each for each, _ in splitter.pre_tokenize_str(word)] == [text]:
                return word
    return None


def _spelled_alike(splits: Iterable[str]) -> list[str]:
    return [pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in splits]


def _patterns(path: Path, step: _Step) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [patterns.GPT2] if step["use_regex"] else []
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return [_FALCON[0]]
        case {"type": "Digits"}:
            return [patterns.DIGIT if step["individual_digits"] else patterns.DIGIT_RUN]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True} if (
            pattern.endswith(r"|\s+")  # the known patterns that end so leave no gaps to remove
        ):
            return [pattern]
    _refuse(path, f"GGUF has no way to state its pre-tokenizer, {step}")


def _wordpiece(path: Path, model: _Step, normalizers: list[_Step], splitters: list[_Step]) -> Pieces:
    match normalizers, splitters, model["continuing_subword_prefix"]:
        case (
            [{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True} as step],
            [{"type": "BertPreTokenizer"}],
            "##",
        ):
            strips = step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]
        case _:
            _refuse(path, f"its WordPiece does not handle text as BERT's does: {normalizers + splitters}")
    keys = {"model": "bert", "normalizer.lowercase": step["lowercase"], "normalizer.strip_accents": strips}
    vocab: dict[str, int] = model["vocab"]
    return Pieces(
        {token: Piece(wordpiece.gguf_spelling(text), TokenType.NORMAL) for text, token in vocab.items()}, keys
    )


def _unigram(path: Path, model: _Step, normalizers: list[_Step], splitters: list[_Step]) -> Pieces:
    if model["byte_fallback"] or model["unk_id"] is None:
        _refuse(path, "GGUF's Unigram needs an unknown token, and has no byte fallback")
    keys: dict[str, Any] = {"model": "t5", "pre": "default"}
    if normalizers and normalizers[0]["type"] == "Precompiled":
        if content := base64.b64decode(normalizers[0]["precompiled_charsmap"]):
            keys["precompiled_charsmap"] = list(np.frombuffer(content, np.uint8))
        normalizers = normalizers[1:]
    steps = normalizers + splitters
    joins = [step for step in steps if step in (_SPLIT_AT_SPACES, *_JOIN_SPACES)]
    match [step for step in steps if step not in joins and not (joins and step["type"] == "Strip")]:
        case [{"type": "Metaspace", "replacement": "▁", "split": True} as step]:
            keys["add_space_prefix"] = step["prepend_scheme"] != "never"
            keys["remove_extra_whitespaces"] = bool(joins)
        case _:
            _refuse(path, f"GGUF has no way to state its handling of text, {steps!s:.400}")
    by_id = {i: Piece(text, TokenType.NORMAL, float(score)) for i, (text, score) in enumerate(model["vocab"])}
    return Pieces(by_id, keys, roles={"unk": model["unk_id"]})


def _read_pair(step: _Step, pieces: Pieces) -> None:
    """Note whether two separators go between the texts of a pair."""
    if step["type"] == "RobertaProcessing":
        pieces.roles |= {"bos": step["cls"][1], "eos": step["sep"][1]}
        pieces.adds |= {"bos": True, "eos": True}
        pieces.keys["add_sep_token"] = True
    elif step["type"] == "TemplateProcessing":
        texts = [place for place, item in enumerate(step["pair"]) if "Sequence" in item]
        pieces.keys["add_sep_token"] = len(texts) == 2 and texts[1] - texts[0] > 2


def _sentencepiece(path: Path, model: _Step, normalizers: list[_Step], splitters: list[_Step]) -> Pieces:
    vocab: dict[str, int] = model["vocab"]
    if not model["byte_fallback"]:
        _refuse(path, "it is not byte-level and has no byte fallback")
    match [step for step in splitters if step != _IDLE_SPLIT or _MARK_SPACES not in normalizers]:
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step] if not normalizers:
            adds_space = step["prepend_scheme"] != "never"
        case [] if normalizers in ([_MARK_SPACES], [_PREPEND_SPACE, _MARK_SPACES]):
            adds_space = _PREPEND_SPACE in normalizers
        case _:
            _refuse(path, f"GGUF has no way to state its handling of text, {normalizers + splitters}")
    # SentencePiece joins the neighbours that make the piece with the best score, so a rank is a score.
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(model["merges"]):
        ranks.setdefault(left + right, rank)
    n_possible = sum(text[:i] in vocab and text[i:] in vocab for text in ranks for i in range(1, len(text)))
    if n_possible > len(model["merges"]):
        logger.warning("'%s' did not come from SentencePiece, so GGUF may cut some words differently.", path)
    by_id = {
        token: Piece(text, TokenType.BYTE)
        if text in _BYTE_PIECES
        else Piece(text, TokenType.NORMAL, -float(ranks.get(text, len(model["merges"]))))
        for text, token in vocab.items()
    }
    return Pieces(by_id, {"model": "llama", "pre": "default", "add_space_prefix": adds_space})


def _gemma4(path: Path, model: _Step, normalizers: list[_Step], splitters: list[_Step]) -> Pieces:
    """SentencePiece's spelling, in a kind of GGUF vocabulary that keeps the merges."""
    if normalizers != [_MARK_SPACES] or splitters not in ([], [_IDLE_SPLIT]) or not model["byte_fallback"]:
        return _sentencepiece(path, model, normalizers, splitters)
    by_id = {
        token: Piece(text, TokenType.BYTE if text in _BYTE_PIECES else TokenType.NORMAL)
        for text, token in model["vocab"].items()
    }
    merges = [" ".join(pair) for pair in model["merges"]]
    return Pieces(by_id, {"model": "gemma4", "merges": merges, "add_space_prefix": False})


def _read_template(path: Path, step: _Step, pieces: Pieces) -> None:
    """Note the tokens that go before and after a single text."""
    around: dict[str, list[int]] = {"bos": [], "eos": []}
    role = "bos"
    for item in step["single"]:
        if "Sequence" in item:
            role = "eos"
        elif (token := step["special_tokens"].get(item["SpecialToken"]["id"])) is None:
            raise ModelFileError(
                f"'{path}' adds {item['SpecialToken']['id']!r} to a text, but gives it no id."
            )
        else:
            around[role] += token["ids"]
    for role, ids in around.items():
        if len(ids) > 1:
            _refuse(path, f"it adds the tokens {ids} to a text, where GGUF can state one")
        pieces.adds[role] = bool(ids)
        if ids:
            pieces.roles[role] = ids[0]
