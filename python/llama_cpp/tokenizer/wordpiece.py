"""WordPiece, on the `tokenizers` library. GGUF marks a word's first piece with "▁", in place of "##"."""

from collections.abc import Sequence
from itertools import chain

from .keys import Keys
from .table import TokenTable

_START, _REST = "▁", "##"


def gguf_spelling(piece: str) -> str:
    return piece.removeprefix(_REST) if piece.startswith(_REST) and piece != _REST else _START + piece


class WordPieceEncoder:
    def __init__(self, keys: Keys, table: TokenTable) -> None:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        if table.roles["unk"] < 0:
            raise keys.damaged("unknown_token_id", "is missing")
        ids = {
            text[1:] if text.startswith(_START) else _REST + text: token
            for text, token in table.plain_ids().items()
            if text.isprintable()  # the library refuses what is not valid UTF-8
        }
        # Older files do not say, but only a cased vocabulary has capitals.
        lowercase = keys.flag("normalizer.lowercase", "A" not in ids)
        self._tokenizer = Tokenizer(models.WordPiece(ids | {"[UNK]": table.roles["unk"]}, unk_token="[UNK]"))
        self._tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=keys.flag("normalizer.strip_accents", lowercase)
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """No piece spans a space, so each word is encoded once, and all in one call.

        `encode_batch` would start a thread pool, which prints a warning in every forked child.
        """
        split = [text.split(" ") for text in texts]
        pieces: dict[str, list[int]] = {word: [] for word in set(chain.from_iterable(split))}
        encoding = self._tokenizer.encode(list(pieces), is_pretokenized=True, add_special_tokens=False)
        by_index: dict[int | None, list[int]] = dict(enumerate(pieces.values()))
        for index, token in zip(encoding.word_ids, encoding.ids, strict=True):
            by_index[index].append(token)
        return [list(chain.from_iterable(map(pieces.__getitem__, words))) for words in split]
