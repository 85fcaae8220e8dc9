"""Follows one text through a grammar, and says which tokens may come next."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..errors import GrammarError
from . import library
from .tokens import Tokens

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.uint32]


class _Place(NamedTuple):
    parser: "LLMatcher"
    n_tokens: int = 0
    last_token: int | None = None
    has_ended: bool = False


class Matcher:
    """For one thread at a time. With `trim_space`, the space that opens a text is no part of it."""

    def __init__(self, lark: str, tokens: Tokens, trim_space: bool) -> None:
        self._lark, self._tokens, self._trim_space = lark, tokens, trim_space
        self._place: _Place | None = None
        self._first_mask: Mask | None = None
        self._first_mask = self.allowed([])

    def allowed(self, tokens: Sequence[int]) -> Mask:
        """Bit `t % 32` of word `t // 32` is set if `t` may follow `tokens`, which are all so far.

        `tokens` must repeat, continue or shorten those of the last call, whose last token it may replace.
        """
        if not len(tokens) and self._first_mask is not None:
            return self._first_mask
        place = self._advance(tokens)
        if place.has_ended:
            mask = self._with(np.zeros(self._n_words, np.uint32), self._tokens.endings)
        elif self._trim_space and not len(tokens):
            parser = library.start(self._lark, self._tokens.trimmed_tokenizer)
            mask = self._with(self._mask(parser), self._tokens.spaces)
        else:
            mask = self._mask(place.parser)
        if not mask.any():
            lack = "end a text" if place.parser.is_accepting() else "go on with the text"
            raise GrammarError(f"The model has no token with which to {lack} as the grammar demands.")
        mask.flags.writeable = False
        self._place = place
        return mask

    def follow(self, tokens: Sequence[int]) -> None:
        """Check the tokens as `allowed` does, but make no mask."""
        self._place = self._advance(tokens)

    @property
    def _n_words(self) -> int:
        return -(-self._tokens.n_vocab // 32)

    def _advance(self, tokens: Sequence[int]) -> _Place:
        # Until the caller puts it back there is no place, so after an error or Ctrl-C we start over.
        place, self._place = self._place, None
        if (
            place is None
            or len(tokens) < place.n_tokens
            or (place.n_tokens and tokens[place.n_tokens - 1] != place.last_token)
        ):
            place = _Place(library.start(self._lark, self._tokens.tokenizer))
        for index in range(place.n_tokens, len(tokens)):
            token = arguments.integer("The token id", tokens[index], 0, self._tokens.n_vocab - 1)
            if not self._consume(place, token):
                raise GrammarError(
                    f"The token {self._tokens.describe(token)} does not fit the grammar "
                    f"after the {index:,} tokens before it."
                )
            place = _Place(place.parser, index + 1, token, token in self._tokens.endings)
        return place

    def _consume(self, place: _Place, token: int) -> bool:
        parser = place.parser
        if token in self._tokens.endings:
            return place.has_ended or parser.is_accepting() or self._completes(parser, token)
        if place.has_ended:
            return False
        spelling = self._tokens.trimmed(token) if self._trim_space and not place.n_tokens else None
        if spelling is None or parser.validate_tokens(spelling) < len(spelling):
            spelling = [token]
            if not parser.validate_tokens(spelling):
                self._check(parser)
                return False
        if spelling:
            parser.consume_tokens(spelling)
        self._check(parser)
        return True

    def _completes(self, parser: "LLMatcher", token: int) -> bool:
        """Whether the grammar names this ending token as its last."""
        return parser.validate_tokens([token, self._tokens.end]) == 2

    def _mask(self, parser: "LLMatcher") -> Mask:
        words = np.frombuffer(parser.compute_bitmask(), np.uint32)
        self._check(parser)
        mask = words[: self._n_words].copy()
        mask[-1] &= np.uint32(0xFFFFFFFF >> -self._tokens.n_vocab % 32)
        if parser.is_accepting():
            return self._with(mask, self._tokens.endings)
        for token in self._tokens.endings:
            bit = np.uint32(1 << token % 32)
            if mask[token // 32] & bit and not self._completes(parser, token):
                mask[token // 32] ^= bit
        return mask

    @staticmethod
    def _with(mask: Mask, tokens: Iterable[int]) -> Mask:
        for token in tokens:
            mask[token // 32] |= np.uint32(1 << token % 32)
        return mask

    def _check(self, parser: "LLMatcher") -> None:
        if parser.is_error():
            raise library.failure(parser.get_error(), self._lark)
