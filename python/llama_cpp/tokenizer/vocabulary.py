"""A model's vocabulary: what the rest of the package asks of the tokenizer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import arguments, constants
from ..constants import TokenType, VocabType
from ..errors import UnsupportedError
from ..gguf_file import GGUFFile
from ..lazy import lazy
from . import bpe, spm, unigram, wordpiece
from .added import AddedTokens
from .keys import Keys
from .patterns import PRE_TOKENIZERS
from .table import TokenTable

_NONE = constants.LLAMA_VOCAB_TYPE_NONE
_SPM = constants.LLAMA_VOCAB_TYPE_SPM
_BPE = constants.LLAMA_VOCAB_TYPE_BPE
_WPM = constants.LLAMA_VOCAB_TYPE_WPM
_UGM = constants.LLAMA_VOCAB_TYPE_UGM
_ASCII_WHITESPACE = " \t\n\v\f\r"


class _Kind(NamedTuple):
    vocab_type: VocabType
    is_byte_level: bool = False  # else its pieces are spelled as SentencePiece's
    forces_bos: bool = False  # as in llama.cpp, whatever the keys say


# By `tokenizer.ggml.model`.
_KINDS = {
    "none": _Kind(_NONE),
    "no_vocab": _Kind(_NONE),
    "llama": _Kind(_SPM),
    "gpt2": _Kind(_BPE, is_byte_level=True),
    "gemma4": _Kind(_BPE, forces_bos=True),
    "bert": _Kind(_WPM, forces_bos=True),
    "t5": _Kind(_UGM),
}


class _Encoder(Protocol):
    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...


class _Role:
    """The id of the token that has this attribute's name as its role, or -1."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, vocabulary: "Vocabulary", owner: type | None = None) -> int:
        return vocabulary._table.roles[self._name] if vocabulary._has_tokens else -1


class Vocabulary:
    """Cheap to make, and safe from many threads. Only encoding builds an encoder."""

    bos = _Role()
    eos = _Role()
    eot = _Role()
    unk = _Role()
    pad = _Role()
    cls = _Role()
    sep = _Role()
    prefix = _Role()
    middle = _Role()
    suffix = _Role()

    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        self._keys = Keys(file)

    @lazy
    def vocab_type(self) -> VocabType:
        if self._model not in _KINDS:
            raise UnsupportedError(
                f"'{self._file.path}' has a tokenizer of the kind {self._model!r}. "
                "The known kinds are 'gpt2' (byte-level BPE), 'llama' (SentencePiece), 'bert' (WordPiece), "
                f"'t5' (Unigram) and 'gemma4'.{self._keys.suspects('model')}"
            )
        return _KINDS[self._model].vocab_type

    @lazy
    def n_vocab(self) -> int:
        if self._has_tokens:
            return self._keys.length("tokens")
        embeddings = self._file.tensors.get("token_embd.weight")
        return embeddings.shape[0] if embeddings else 0

    @lazy
    def nl(self) -> int:
        if self._is_byte_level:
            return self._table.ids.get(bpe.NEWLINE, -1)
        if self.vocab_type == _BPE and "\n" in self._table.ids:
            return self._table.ids["\n"]
        return spm.byte_id(self._table, ord("\n")) if self.vocab_type in (_BPE, _SPM) else -1

    @lazy
    def eog(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return self._table.endings if self._has_tokens else frozenset()

    @lazy
    def add_bos(self) -> bool:
        if self._model in _KINDS and _KINDS[self._model].forces_bos:
            return self.bos >= 0
        rules = PRE_TOKENIZERS.get(self._pre) if self._model == "gpt2" else None
        default = rules.add_bos if rules else self._model == "llama"
        return self._keys.flag("add_bos_token", default) and self.bos >= 0

    @lazy
    def add_eos(self) -> bool:
        is_asked = self._model == "bert" or self._keys.flag("add_eos_token", self._model == "t5")
        return is_asked and self.eos >= 0

    @lazy
    def doubles_separator(self) -> bool:
        """Whether two texts of a pair have two separators between them, as in RoBERTa."""
        return self._model != "bert" and self._keys.flag("add_sep_token", True)

    @lazy
    def adds_space_prefix(self) -> bool:
        if self._model == "t5":
            return self._keys.flag("add_space_prefix", False)
        return self._model == "bert" or (self._model == "llama" and self._keys.flag("add_space_prefix", True))

    @lazy
    def control_tokens(self) -> AddedTokens:
        """The tokens that text spells only with `special=True`."""
        return AddedTokens(
            self._table.of_type(constants.LLAMA_TOKEN_TYPE_CONTROL, constants.LLAMA_TOKEN_TYPE_UNKNOWN)
        )

    def text(self, token: int) -> str:
        """The token as the file spells it."""
        return self._table.texts[self._checked(token)]

    def token_id(self, text: str) -> int | None:
        """The token that the file spells so, if there is one."""
        return self._table.ids.get(text)

    def score(self, token: int) -> float:
        return float(self._scores[self._checked(token)])

    def type(self, token: int) -> TokenType:
        return TokenType(self._table.types.item(self._checked(token)))

    def is_eog(self, token: int) -> bool:
        return self._checked(token) in self.eog

    def encode(self, text: str, *, add_bos: bool = False, special: bool = False) -> list[int]:
        arguments.text("text", text)
        tokens = self.encode_parts(self.control_tokens.split(text) if special else [text])
        return [self.bos, *tokens] if add_bos and self.bos >= 0 else tokens

    def encode_prompt(self, text: str) -> list[int]:
        """What a model reads for this prompt: control tokens are recognised, and BOS is there once."""
        return self.with_bos(self.encode(text, special=True))

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode_prompt` of each. The usual text has no added token, and all such are encoded at once."""
        control, user = self.control_tokens.may_be_in, self._user_tokens.may_be_in
        plain = [text for text in texts if arguments.text("text", text) and not (control(text) or user(text))]
        encoded = dict(zip(plain, self._encoder.encode(plain), strict=True))
        return [
            self.with_bos(encoded[text].copy()) if text in encoded else self.encode_prompt(text)
            for text in texts
        ]

    def with_bos(self, tokens: list[int]) -> list[int]:
        """The tokens, with BOS put first if the model asks for it and it is not there."""
        return [self.bos, *tokens] if self.add_bos and tokens[:1] != [self.bos] else tokens

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Encode ids, which are kept, and the plain texts between them."""
        encoder = self._encoder
        pieces: list[str | int] = []
        for part in parts:
            for piece in self._user_tokens.split(part) if isinstance(part, str) else [part]:
                if isinstance(piece, str) and pieces and pieces[-1] in self._eats_whitespace:
                    piece = piece.lstrip(_ASCII_WHITESPACE)
                if piece != "":
                    pieces.append(piece)
        encoded = iter(encoder.encode([piece for piece in pieces if isinstance(piece, str)]))
        return [token for piece in pieces for token in (next(encoded) if isinstance(piece, str) else [piece])]

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """What the token adds to a text. It may be part of a character."""
        token = self._checked(token)
        if self.vocab_type == _NONE:
            return b""
        text = self._table.texts[token]
        match self._table.types.item(token):
            case constants.LLAMA_TOKEN_TYPE_NORMAL:
                return bpe.piece_bytes(text) if self._is_byte_level else spm.piece_bytes(text)
            case constants.LLAMA_TOKEN_TYPE_BYTE:
                if (byte := spm.fallback_byte(text)) is None:
                    raise self._keys.damaged("token_type", f"calls token {token}, {text!r:.60}, a byte")
                return byte
            case constants.LLAMA_TOKEN_TYPE_USER_DEFINED:
                return text.encode(errors="surrogateescape")
            case constants.LLAMA_TOKEN_TYPE_CONTROL | constants.LLAMA_TOKEN_TYPE_UNKNOWN if special:
                return text.encode(errors="surrogateescape")
        return b""

    def all_token_bytes(self) -> list[bytes]:
        """`token_bytes` of every token, many times faster than one by one."""
        table = self._table
        spelled = bpe.pieces_bytes(table.texts) if self._is_byte_level else map(spm.piece_bytes, table.texts)
        pieces = list(spelled)
        for token in np.flatnonzero(table.types != constants.LLAMA_TOKEN_TYPE_NORMAL).tolist():
            pieces[token] = self.token_bytes(token)
        return pieces

    def decode(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """The tokens' text, with U+FFFD for bytes that are no character."""
        pieces: list[bytes] = []
        for token in tokens:
            if piece := self.token_bytes(token, special=special):
                if (
                    not pieces
                    and self.adds_space_prefix
                    and self.type(token) == constants.LLAMA_TOKEN_TYPE_NORMAL
                ):
                    piece = piece.removeprefix(b" ")
                pieces.append(piece)
        return b"".join(pieces).decode(errors="replace")

    def _checked(self, token: int) -> int:
        return arguments.integer("The token id", token, 0, self.n_vocab - 1)

    @lazy
    def _model(self) -> str:
        if "tokens" in self._keys and "model" not in self._keys:
            raise self._keys.damaged("model", "is missing")
        return self._keys.text("model", "none")

    @lazy
    def _is_byte_level(self) -> bool:
        return self.vocab_type == _BPE and _KINDS[self._model].is_byte_level

    @lazy
    def _pre(self) -> str:
        return self._keys.text("pre", "") or "default"

    @lazy
    def _has_tokens(self) -> bool:
        return self._model not in _KINDS or self.vocab_type != _NONE

    @lazy
    def _table(self) -> TokenTable:
        if not self._has_tokens:
            raise UnsupportedError(
                f"'{self._file.path}' has no vocabulary, so it works on token ids only."
                f"{self._keys.suspects('model')}"
            )
        return TokenTable(self._keys, sentencepiece=self._model == "llama", wordpiece=self._model == "bert")

    @lazy
    def _scores(self) -> NDArray[np.float32]:
        return self._keys.per_token("scores", len(self._table.texts), np.array(0, np.float32))

    @lazy
    def _user_tokens(self) -> AddedTokens:
        return AddedTokens(self._table.of_type(constants.LLAMA_TOKEN_TYPE_USER_DEFINED))

    @lazy
    def _eats_whitespace(self) -> frozenset[int]:
        """Phi-3's added tokens swallow the whitespace after them. No key says so; only the name tells."""
        name = str(self._file.metadata.get("general.name", "")).lower()
        if "phi-3" not in name and "phi3" not in name:
            return frozenset()
        added = {**self.control_tokens.ids, **self._user_tokens.ids}
        return frozenset(added[text] for text in added.keys() - {"<unk>", "<s>", "<|endoftext|>"})

    @lazy
    def _encoder(self) -> _Encoder:
        table = self._table
        if self.vocab_type == _UGM:
            return unigram.UnigramEncoder(self._keys, table, self._scores, self.adds_space_prefix)
        if self.vocab_type == _WPM:
            return wordpiece.WordPieceEncoder(self._keys, table)
        if self.vocab_type == _SPM:
            return spm.SentencePieceEncoder(self._keys, table, self._scores, self.adds_space_prefix)
        if not self._is_byte_level:
            return bpe.CharacterPairEncoder(self._keys, table)
        if self._pre not in PRE_TOKENIZERS:
            raise UnsupportedError(
                f"'{self._file.path}' needs the pre-tokenizer {self._pre!r}. "
                f"The known ones are: {', '.join(sorted(PRE_TOKENIZERS))}.{self._keys.suspects('pre')}"
            )
        return bpe.BytePairEncoder(self._keys, table, PRE_TOKENIZERS[self._pre])
