"""BPE by a list of merges, on the `tokenizers` library."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ..errors import ArgumentError
from ..fields import is_utf8
from ..lazy import lazy
from .keys import Keys
from .patterns import PreTokenizer
from .table import TokenTable

if TYPE_CHECKING:
    import tokenizers

# GPT-2 spells each byte as a visible character: Latin-1's own where there is one, else the next from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTES = {chr(byte): bytes([byte]) for byte in range(256) if byte not in _INVISIBLE} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(_INVISIBLE)
}
NEWLINE = chr(0x100 + ord("\n"))
BYTE_PIECES = tuple(f"<0x{byte:02X}>" for byte in range(256))  # in SentencePiece's spelling

# Loading every merge of a large vocabulary would be most of the time to the first token. So the first calls
# load only the merges that their own words can use, while that is much less work than loading them all.
_PARTIAL_CALLS = 4
_PARTIAL_CHARACTERS = 20_000
_PARTIAL_SUBSTRINGS = 100_000

# These match the same, without trying again from each character of a long run.
_LINEAR_PATTERNS = {r"\s+$": r"(?<!\s)\s+$"}
# The regex engine gives up, with a panic, after ten million steps back within one match.
_MAX_RUN = 1_000_000
_RUN = re.compile(r"\s+|\S+")


def piece_bytes(text: str) -> bytes:
    return b"".join([_BYTES.get(letter) or letter.encode(errors="surrogateescape") for letter in text])


def pieces_bytes(texts: Iterable[str]) -> list[bytes]:
    """`piece_bytes` of each. The usual piece, all in GPT-2's alphabet, takes no step in Python per letter."""
    table = {ord(letter): byte[0] for letter, byte in _BYTES.items()}
    is_usual = re.compile(f"[{re.escape(''.join(_BYTES))}]*").fullmatch
    return [
        text.translate(table).encode("latin-1") if is_usual(text) else piece_bytes(text) for text in texts
    ]


def byte_level_splitter(splits: Iterable[str]) -> "tokenizers.pre_tokenizers.PreTokenizer":
    """Cuts a text into words, and spells them in GPT-2's alphabet."""
    from tokenizers import Regex, pre_tokenizers

    patterns = [_LINEAR_PATTERNS.get(pattern, pattern) for pattern in splits]
    return pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def _refuse_long_runs(text: str) -> None:
    for run in _RUN.finditer(text) if len(text) > _MAX_RUN else ():
        if (length := run.end() - run.start()) > _MAX_RUN:
            kind = "of" if text[run.start()].isspace() else "without"
            raise ArgumentError(
                f"The text has a run of {length:,} characters {kind} whitespace. The limit is {_MAX_RUN:,}."
            )


class BytePairEncoder:
    """Byte-level. The parts that a vocabulary in another spelling changes come last."""

    _byte_tokens: tuple[str, ...] = ()  # those that spell a character with no token of its own

    def __init__(self, keys: Keys, table: TokenTable, rules: PreTokenizer) -> None:
        self._keys, self._table = keys, table
        self._ids = table.plain_ids()
        self._ignore_merges = rules.ignore_merges
        self._splitter = self._make_splitter(rules)
        self._n_calls = 0

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        for text in texts:
            _refuse_long_runs(text)
        self._n_calls += 1
        tokenizer = self._partial(texts) if self._n_calls <= _PARTIAL_CALLS else None
        if tokenizer is None:
            self._n_calls = _PARTIAL_CALLS
            tokenizer = self._whole
        # `encode_batch` would start a thread pool, which prints a warning in every forked child.
        return [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]

    @lazy
    def _whole(self) -> "tokenizers.Tokenizer":
        ids = {text: token for text, token in self._ids.items() if self._can_be_spelled(text)}
        return self._build(ids, self._keys.strings("merges"))

    def _partial(self, texts: Sequence[str]) -> "tokenizers.Tokenizer | None":
        """A tokenizer that is right for these texts alone, or `None` if they are too long for that to pay."""
        if sum(map(len, texts)) > _PARTIAL_CHARACTERS:
            return None
        words = {word for text in texts for word, _ in self._splitter.pre_tokenize_str(text)}
        longest = self._longest(words)
        if sum(len(word) * min(len(word) // 2, longest) for word in words) > _PARTIAL_SUBSTRINGS:
            return None
        substrings = {*words, *self._byte_tokens}
        for word in words:
            # BPE skips a byte that has no token, and its neighbours can then merge.
            kept = "".join(filter(self._ids.__contains__, word))
            substrings.update(
                kept[start:end] for end in range(len(kept) + 1) for start in range(max(end - longest, 0), end)
            )
        ids = {text: self._ids[text] for text in substrings if text in self._ids}
        usable = {f"{text[:cut]} {text[cut:]}" for text in ids for cut in range(1, len(text))}
        return self._build(ids, filter(usable.__contains__, self._keys.strings("merges")))

    def _build(self, ids: dict[str, int], merges: Iterable[str]) -> "tokenizers.Tokenizer":
        from tokenizers import Tokenizer, models

        texts = self._table.texts
        pairs = []
        for merge in merges:
            left, _, right = merge.partition(" ")
            # The library fails, or panics, on a merge that names no token.
            if left in ids and right in ids and left + right in ids:
                # The table's own strings, so that the two halves can be freed.
                pairs.append((texts[ids[left]], texts[ids[right]]))
        tokenizer = Tokenizer(
            models.BPE(ids, pairs, ignore_merges=self._ignore_merges, byte_fallback=bool(self._byte_tokens))
        )
        tokenizer.pre_tokenizer = self._splitter
        return tokenizer

    def _make_splitter(self, rules: PreTokenizer) -> "tokenizers.pre_tokenizers.PreTokenizer":
        return byte_level_splitter(rules.splits)

    def _can_be_spelled(self, text: str) -> bool:
        """By some word. The library refuses a token that is not valid UTF-8."""
        return text.isprintable()

    def _longest(self, words: set[str]) -> int:
        """A bound on the length of their tokens."""
        return max(map(len, words), default=0)


class CharacterPairEncoder(BytePairEncoder):
    """Gemma 4's: the pieces are spelled as SentencePiece's are, and a text is one word."""

    _byte_tokens = BYTE_PIECES

    def __init__(self, keys: Keys, table: TokenTable) -> None:
        super().__init__(keys, table, PreTokenizer(()))

    def _make_splitter(self, rules: PreTokenizer) -> "tokenizers.pre_tokenizers.PreTokenizer":
        from tokenizers import pre_tokenizers

        return pre_tokenizers.Metaspace("▁", prepend_scheme="never", split=False)

    def _can_be_spelled(self, text: str) -> bool:
        return is_utf8(text)

    def _longest(self, words: set[str]) -> int:
        return self._longest_token

    @lazy
    def _longest_token(self) -> int:
        return max(map(len, self._ids), default=0)
