"""A tokenizer as its own file gives it, before the other files of the folder add to it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gguf import TokenType


class Piece(NamedTuple):
    text: str
    type: TokenType
    score: float = 0.0


@dataclass
class Pieces:
    by_id: dict[int, Piece]
    keys: dict[str, Any]  # under `tokenizer.ggml.`; `model` is one of them
    added: dict[int, Piece] = field(default_factory=dict)
    # Ids by role ("bos", "eos", "unk", "pad"), for the roles that the file states.
    roles: dict[str, int] = field(default_factory=dict)
    # Whether the file puts "bos" and "eos" around a text, if it says.
    adds: dict[str, bool] = field(default_factory=dict)
