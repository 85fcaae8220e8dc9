"""SentencePiece's Unigram, as XLM-RoBERTa has it, on the `tokenizers` library."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from .. import constants
from ..fields import is_utf8
from .keys import Keys
from .table import TokenTable

_CHARACTER_MAP = "precompiled_charsmap"


def _character_map(keys: Keys) -> bytes:
    """SentencePiece's normalizer: the size of a trie, the trie, and the texts that it points to."""
    if _CHARACTER_MAP not in keys or not keys.length(_CHARACTER_MAP):
        return b""
    values = keys.get(_CHARACTER_MAP)
    if not isinstance(values, np.ndarray) or values.itemsize != 1:
        keys.refuse(_CHARACTER_MAP, "an array of bytes")
    content = values.tobytes()
    if not 0 < int.from_bytes(content[:4], "little") <= len(content) - 4:
        raise keys.damaged(_CHARACTER_MAP, "is cut short")
    return content


class UnigramEncoder:
    def __init__(
        self, keys: Keys, table: TokenTable, scores: NDArray[np.float32], space_prefix: bool
    ) -> None:
        from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

        if table.roles["unk"] < 0:
            raise keys.damaged("unknown_token_id", "is missing")
        is_piece = table.types == constants.LLAMA_TOKEN_TYPE_NORMAL
        if not np.isfinite(scores[is_piece]).all():
            raise keys.damaged("scores", "holds a value that is not finite")
        # Spaces are marked before pieces are sought, so no text can spell a token that is named by one.
        pieces = [
            (text, score) if is_usable and text and is_utf8(text) else (" ", 0.0)
            for text, score, is_usable in zip(table.texts, scores.tolist(), is_piece.tolist(), strict=True)
        ]
        self._keys = keys
        self._tokenizer = Tokenizer(models.Unigram(pieces, table.roles["unk"]))

        cleaning: list[normalizers.Normalizer] = []
        if character_map := _character_map(keys):
            with self._blaming_the_map():
                cleaning.append(normalizers.Precompiled(character_map))
        cutting: list[pre_tokenizers.PreTokenizer] = []
        if keys.flag("remove_extra_whitespaces", False):
            if space_prefix:
                cutting.append(pre_tokenizers.WhitespaceSplit())
            else:  # cutting there would lose the spaces between words too
                cleaning += [normalizers.Strip(), normalizers.Replace(Regex(r"\s+"), " ")]
        cutting.append(pre_tokenizers.Metaspace(prepend_scheme="always" if space_prefix else "never"))
        self._tokenizer.normalizer = normalizers.Sequence(cleaning)
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cutting)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode_batch` would start a thread pool, which prints a warning in every forked child."""
        with self._blaming_the_map():
            return [self._tokenizer.encode(text, add_special_tokens=False).ids for text in texts]

    @contextmanager
    def _blaming_the_map(self) -> Iterator[None]:
        """The library follows the map's offsets only as a text needs them, and panics at a wrong one."""
        try:
            yield
        except BaseException as error:
            if type(error) is not Exception and type(error).__name__ != "PanicException":
                raise
            raise self._keys.damaged(_CHARACTER_MAP, "is not a valid map of characters") from error
