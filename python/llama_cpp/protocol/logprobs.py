"""Log-probabilities in the shapes of chats and of completions."""

import codecs
from collections.abc import Iterable

from ..sampling import TokenLogprob
from ..tokenizer import Vocabulary
from .call import Json

LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def _spelling(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # OpenAI's form for a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def for_chat(entries: Iterable[TokenLogprob], vocabulary: Vocabulary) -> Json:
    """The token that ends the reply is no part of its content."""

    def described(token: int, logprob: float) -> Json:
        data = vocabulary.token_bytes(token, special=True)
        return {"token": _spelling(data), "logprob": max(logprob, LEAST), "bytes": list(data)}

    content = [
        described(token, logprob) | {"top_logprobs": [described(*each) for each in top]}
        for token, logprob, top in entries
        if token not in vocabulary.eog
    ]
    return {"content": content, "refusal": None}


class Columns:
    """A completion's four lists. Offsets run on from one `take` to the next."""

    def __init__(self, vocabulary: Vocabulary, offset: int) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.offset = offset
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def _spelled(self, token: int) -> str:
        return _spelling(self._vocabulary.token_bytes(token, special=True))

    def add(self, token: int, entry: TokenLogprob | None, shown: bytes) -> None:
        """`shown` is what the token adds to the text. A prompt's first token has no entry."""
        logprob = None
        top: dict[str, float] | None = None
        if entry:
            logprob, top = max(entry.logprob, LEAST), {}
            for each, value in [*entry.top, (token, entry.logprob)]:
                top.setdefault(self._spelled(each), max(value, LEAST))
        self._rows.append((self._spelled(token), logprob, top, self.offset))
        self.offset += len(self._decoder.decode(shown))

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}
