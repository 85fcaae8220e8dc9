"""The tokenizer on bytes, and the two functions of the ctypes layer that read a vocabulary."""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, Self

from .. import arguments
from ..model import Model
from ..tokenizer import Vocabulary
from .base import LlamaBase
from .opening import open_model


class LlamaTokenizer:
    def __init__(self, llama: LlamaBase) -> None:
        self._model = llama.model  # not `llama`, whose memory a cycle would hold

    @classmethod
    def from_ggml_file(cls, path: str | os.PathLike[str]) -> Self:
        llama = LlamaBase()
        llama.model = open_model(path, {"vocab_only": True})
        return cls(llama)

    def tokenize(self, text: bytes | str, add_bos: bool = True, special: bool = True) -> list[int]:
        """With `add_bos`, the model's own marks go around the text, if it has any."""
        vocabulary = self._model._loaded().vocabulary
        decoded = text.decode(errors="replace") if isinstance(text, bytes | bytearray) else text
        tokens = vocabulary.encode(decoded, special=special)
        return vocabulary.with_bos(tokens) + [vocabulary.eos] * vocabulary.add_eos if add_bos else tokens

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        """The bytes of single tokens join to those of all, so a word keeps its space unless BOS precedes."""
        vocabulary = self._model._loaded().vocabulary
        ids = arguments.token_array("tokens", tokens, vocabulary.n_vocab).tolist()
        data = b"".join(vocabulary.token_bytes(token, special=special) for token in ids)
        opens_text = ids[:1] == [vocabulary.bos] and vocabulary.adds_space_prefix
        return data.removeprefix(b" ") if opens_text else data

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text, add_bos, special)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")


def llama_model_get_vocab(model: Model) -> Vocabulary:
    """A handle for `llama_token_to_piece`, from `Llama.model`."""
    if not isinstance(model, Model):
        raise arguments.wrong_type("model", model, "the `model` of a Llama")
    return model._loaded().vocabulary


def llama_token_to_piece(
    vocab: Vocabulary, token: int, buf: "ctypes.Array[Any]", length: int, lstrip: int, special: bool
) -> int:
    """Write the token's bytes, less `lstrip` spaces. Returns their number, negated if they do not fit."""
    if not isinstance(vocab, Vocabulary):
        raise arguments.wrong_type("vocab", vocab, "what llama_model_get_vocab gives")
    if not isinstance(buf, ctypes.Array):
        raise arguments.wrong_type("buf", buf, "a ctypes array of characters")
    piece = vocab.token_bytes(token, special=special)
    piece = piece[:lstrip].lstrip(b" ") + piece[lstrip:]
    if len(piece) > min(length, ctypes.sizeof(buf)):
        return -len(piece)
    ctypes.memmove(buf, piece, len(piece))
    return len(piece)
