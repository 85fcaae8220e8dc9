"""SentencePiece BPE, on the native merge loop."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .keys import Keys
from .table import TokenTable

_SPACE = "▁"
_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


def piece_bytes(text: str) -> bytes:
    return text.replace(_SPACE, " ").encode(errors="surrogateescape")


def fallback_byte(text: str) -> bytes | None:
    """The byte that a token such as "<0x0A>" stands for."""
    match = _BYTE.fullmatch(text)
    return bytes.fromhex(match[1]) if match else None


def byte_id(table: TokenTable, byte: int) -> int:
    """The token for a byte that no piece covers, or -1."""
    return table.ids.get(f"<0x{byte:02X}>", table.ids.get(chr(byte), -1) if byte < 0x80 else -1)


class SentencePieceEncoder:
    def __init__(
        self, keys: Keys, table: TokenTable, scores: NDArray[np.float32], space_prefix: bool
    ) -> None:
        if np.isnan(scores).any():
            raise keys.damaged("scores", "holds a value that is not a number")
        plain = table.plain_ids()
        pieces = [text.encode(errors="surrogateescape") if text in plain else b"" for text in table.texts]
        self._unknown = table.roles["unk"]
        byte_ids = [token if (token := byte_id(table, byte)) >= 0 else self._unknown for byte in range(256)]
        self._merger = _native.SentencePiece(pieces, scores, byte_ids)
        self._prefix = _SPACE if space_prefix else ""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(self._prefix + text.replace(" ", _SPACE)) for text in texts]

    def _encode(self, text: str) -> list[int]:
        tokens = self._merger.encode(text.encode())
        if self._unknown not in tokens:
            return tokens
        # Without byte tokens, SentencePiece writes one unknown token for a whole run of characters.
        before = [-1, *tokens[:-1]]
        return [
            token for token, last in zip(tokens, before, strict=True) if not token == last == self._unknown
        ]
