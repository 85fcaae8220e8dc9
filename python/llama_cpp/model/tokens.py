"""The tokenizer of `Model`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..errors import ArgumentError
from .base import ModelBase


class Tokens(ModelBase):
    def tokenize(
        self, text: str, n_max_tokens: int | None = None, add_bos: bool = False, special: bool = False
    ) -> list[int]:
        """With `special`, the text of a control token becomes that token."""
        vocabulary = self._loaded().vocabulary
        if isinstance(n_max_tokens, bool):  # meant for add_bos
            raise arguments.wrong_type("n_max_tokens", n_max_tokens, "an integer")
        tokens = vocabulary.encode(
            text, add_bos=arguments.flag("add_bos", add_bos), special=arguments.flag("special", special)
        )
        if n_max_tokens is not None and len(tokens) > arguments.integer("n_max_tokens", n_max_tokens):
            raise ArgumentError(f"The text has {len(tokens)} tokens, but n_max_tokens is {n_max_tokens}.")
        return tokens

    def detokenize(self, tokens: Sequence[int] | NDArray[np.integer[Any]]) -> str:
        """The text of the tokens, without control tokens."""
        vocabulary = self._loaded().vocabulary
        return vocabulary.decode(arguments.token_array("tokens", tokens, vocabulary.n_vocab).tolist())

    def token_to_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character. Empty for a control token."""
        return self._loaded().vocabulary.token_bytes(token)

    def token_to_piece(self, token: int) -> str:
        """`token_to_bytes` as text, with U+FFFD for part of a character."""
        return self.token_to_bytes(token).decode(errors="replace")

    def text(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return self._loaded().vocabulary.text(token)

    def score(self, token: int) -> float:
        return self._loaded().vocabulary.score(token)

    def type(self, token: int) -> int:
        """One of `LLAMA_TOKEN_TYPE_*`."""
        return self._loaded().vocabulary.type(token)

    def token_is_eog(self, token: int) -> bool:
        """Whether the token ends a generation."""
        return self._loaded().vocabulary.is_eog(token)

    # A special token's id is -1 if the model has none.

    @property
    def token_bos(self) -> int:
        return self._loaded().vocabulary.bos

    @property
    def token_eos(self) -> int:
        return self._loaded().vocabulary.eos

    @property
    def token_cls(self) -> int:
        return self._loaded().vocabulary.cls

    @property
    def token_sep(self) -> int:
        return self._loaded().vocabulary.sep

    @property
    def token_nl(self) -> int:
        return self._loaded().vocabulary.nl

    @property
    def token_prefix(self) -> int:
        return self._loaded().vocabulary.prefix

    @property
    def token_middle(self) -> int:
        return self._loaded().vocabulary.middle

    @property
    def token_suffix(self) -> int:
        return self._loaded().vocabulary.suffix

    @property
    def token_eot(self) -> int:
        return self._loaded().vocabulary.eot

    @property
    def add_bos_token(self) -> bool:
        return self._loaded().vocabulary.add_bos

    @property
    def add_eos_token(self) -> bool:
        return self._loaded().vocabulary.add_eos
