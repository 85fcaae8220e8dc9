"""Finds that a text is far too long without tokenizing all of it, which takes hundreds of bytes a token."""

from .errors import ContextFullError
from .plan import Limit
from .tokenizer import Vocabulary

PIECE = 1 << 16  # characters
_TOKENS_OF_A_CUT = 64  # more than cutting a word or a control token in two can add


def overflowing_start(vocabulary: Vocabulary, text: str, n_tokens: int) -> str | None:
    """A start of the text that has over `n_tokens`, if that leaves out more than a piece."""
    n_found = 0
    for end in range(PIECE, len(text) - PIECE, PIECE):
        n_found += len(vocabulary.encode(text[end - PIECE : end], special=True)) - _TOKENS_OF_A_CUT
        if n_found > n_tokens:
            return text[:end]
    return None


def refuse_overflow(vocabulary: Vocabulary, text: str, limit: Limit, name: str = "The prompt") -> None:
    if start := overflowing_start(vocabulary, text, limit.n_tokens):
        raise ContextFullError(
            f"{name} has {len(text):,} characters, but its first {len(start):,} already overflow the "
            f"context's {limit.n_tokens} tokens. {limit.advice}"
        )
