"""Reads tokenizer.model, SentencePiece's protocol buffer, of which only a few fields matter here."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import TokenType

from ..errors import ModelFileError, UnsupportedError
from .files import read_bytes
from .pieces import Piece, Pieces

# Field numbers of the messages in sentencepiece_model.proto.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _BYTE_FALLBACK = 3, 35
_CHARACTER_MAP, _ADD_DUMMY_PREFIX = 2, 3
_ROLES = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}  # field and default
_BPE = 2

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def read_tokenizer_model(path: Path) -> Pieces:
    content = read_bytes(path)
    try:
        model = list(_fields(content))
        pieces = [_piece(dict(_fields(value))) for number, value in model if number == _PIECE]
        trainer, normalizer = (dict(_fields(dict(model)[n])) for n in (_TRAINER, _NORMALIZER))
        roles = {role: int(trainer.get(*place)) for role, place in _ROLES.items()}
        if not pieces:
            raise ValueError("it has no pieces")
    except (ValueError, LookupError, TypeError, struct.error) as error:
        raise ModelFileError(f"'{path}' is not a whole SentencePiece model.") from error
    if trainer.get(_ALGORITHM) != _BPE or not trainer.get(_BYTE_FALLBACK) or normalizer.get(_CHARACTER_MAP):
        raise UnsupportedError(
            f"'{path}' cannot be converted: only SentencePiece's BPE is supported, with byte fallback and "
            "without normalisation. For Unigram, add the model's tokenizer.json."
        )
    return Pieces(
        dict(enumerate(pieces)),
        {"model": "llama", "pre": "default", "add_space_prefix": bool(normalizer.get(_ADD_DUMMY_PREFIX, 1))},
        roles={role: token for role, token in roles.items() if 0 <= token < len(pieces)},
    )


def _piece(fields: dict[int, Any]) -> Piece:
    kind = TokenType(fields.get(_TYPE, TokenType.NORMAL))  # GGUF took over SentencePiece's numbers
    text = str(fields[_TEXT], "utf-8")
    if kind == TokenType.USER_DEFINED:
        text = text.replace("▁", " ")  # GGUF looks for these in the text before its spaces are marked
    return Piece(text, kind, *struct.unpack("<f", fields.get(_SCORE, bytes(4))))


def _varint(message: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    value = 0
    for index in range(10):
        byte = message[start + index]
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a number is too long")


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or its bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = _varint(message, at) if wire_type == _DELIMITED else (_FIXED_BYTES[wire_type], at)
        if at + size > len(message):
            raise ValueError("a field is cut short")
        yield number, message[at : at + size]
        at += size
