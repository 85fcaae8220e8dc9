"""A vocabulary as llguidance sees it, made once for each."""

from types import SimpleNamespace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..lazy import lazy
from ..tokenizer import Vocabulary
from . import library

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# No UTF-8 text holds this byte, so to llguidance it marks a token that is not text.
_NOT_TEXT = b"\xff"
# llguidance's tree of tokens counts the levels of a branch in eight bits.
_MAX_TOKEN_BYTES = 255


class Tokens:
    """After the model's tokens come ours: one that says that the text may end, and one for each byte."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pieces = vocabulary.all_token_bytes()
        self.n_vocab = self.end = len(self._pieces)
        self.endings = vocabulary.eog
        for token, piece in enumerate(self._pieces):
            if not 0 < len(piece) <= _MAX_TOKEN_BYTES or token in self.endings:
                name = vocabulary.text(token).encode(errors="surrogateescape")
                # Lark can name a control token such as <think>, and any token by its id.
                is_nameable = name.startswith(b"<") and len(name) < _MAX_TOKEN_BYTES
                self._pieces[token] = _NOT_TEXT + (name if is_nameable else b"<[%d]>" % token)

    @lazy
    def tokenizer(self) -> "LLTokenizer":
        return self._tokenizer(self._pieces, slices=None)

    @lazy
    def trimmed_tokenizer(self) -> "LLTokenizer":
        """Each token without the space that opens it."""
        return self._tokenizer([piece.removeprefix(b" ") or _NOT_TEXT + b"<>" for piece in self._pieces], [])

    @lazy
    def spaces(self) -> list[int]:
        """The tokens that are one space and no more."""
        return [token for token, piece in enumerate(self._pieces) if piece == b" "]

    def trimmed(self, token: int) -> list[int] | None:
        """Our tokens for the bytes after the space that opens `token`, if one does."""
        piece = self._pieces[token]
        return [self.end + 1 + byte for byte in piece[1:]] if piece.startswith(b" ") else None

    def describe(self, token: int) -> str:
        return f"{token} ({self._pieces[token].removeprefix(_NOT_TEXT).decode(errors='replace')!r})"

    def _tokenizer(self, pieces: list[bytes], slices: list[str] | None) -> "LLTokenizer":
        ours = [_NOT_TEXT + b"<end of text>", *(bytes([byte]) for byte in range(0xFF))]
        # It would call this object to encode text, but only for the forcing that we turn off.
        source = SimpleNamespace(
            is_tokenizer_wrapper=True,
            tokens=pieces + ours,
            eos_token_id=self.end,
            bos_token_id=None,
            special_token_ids=[],
        )
        tokenizer: LLTokenizer = library.load().LLTokenizer(source, slices=slices)
        return tokenizer


_made: WeakKeyDictionary[Vocabulary, Tokens] = WeakKeyDictionary()


def of(vocabulary: Vocabulary) -> Tokens:
    # Threads that race here each read the vocabulary, but all get the first one's result.
    return _made.get(vocabulary) or _made.setdefault(vocabulary, Tokens(vocabulary))
