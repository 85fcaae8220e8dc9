"""The tokens that a reranker reads for a query and a document. Neither can spell a control token."""

import re
from typing import NamedTuple

from ..errors import ArgumentError, ContextFullError, ModelFileError
from ..gguf_file import CHAT_TEMPLATE_KEY, Metadata
from ..tokenizer import Vocabulary

TEMPLATE_KEY = f"{CHAT_TEMPLATE_KEY}.rerank"
QUERY, DOCUMENT = "{query}", "{document}"
# The prompt that Qwen3-Reranker was trained with.
QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    f"<Query>: {QUERY}\n<Document>: {DOCUMENT}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_INSTRUCTION = "{instruction}"
_OWN_INSTRUCTION = re.compile(r"(?<=<Instruct>: ).*?(?=\s*<Query>:)", re.DOTALL)
_BLANK = re.compile("|".join(map(re.escape, (QUERY, DOCUMENT, _INSTRUCTION))))


class Pair(NamedTuple):
    tokens: list[int]
    n_second: int = 0  # the last ones, which have token type 1


class Room(NamedTuple):
    n_tokens: int
    truncate: bool

    def check(self, index: int, n_tokens: int, n_fixed: int, fixed: str) -> None:
        """For a pair that is too long. No cut takes away its `n_fixed` tokens."""
        if n_fixed >= self.n_tokens:
            raise ContextFullError(
                f"The context holds {self.n_tokens} token(s), which leaves no room for a document beside "
                f"the {n_fixed} of {fixed}. Shorten the query, or raise n_ctx."
            )
        if not self.truncate:
            raise ContextFullError(
                f"The query and documents[{index}] have {n_tokens} tokens, but the context holds "
                f"{self.n_tokens}. Shorten them, or pass truncate=True."
            )


def joined(vocabulary: Vocabulary, query: str, documents: list[str], room: Room) -> list[Pair]:
    """An encoder's: BERT has one separator and token types, and RoBERTa two separators."""
    start = [vocabulary.bos] if vocabulary.bos >= 0 else []
    end = [vocabulary.eos] if vocabulary.eos >= 0 else []
    middle = end * 2 if vocabulary.doubles_separator else end
    n_special = len(start + middle + end)
    asked, pairs = vocabulary.encode(query), []
    for index, document in enumerate(documents):
        first, second = asked, vocabulary.encode(document)
        if (n_tokens := n_special + len(first) + len(second)) > room.n_tokens:
            room.check(index, n_tokens, n_special + 1, "the special tokens and the query's first")
            # As in transformers, the longer text is cut until both are as long, and then both are.
            n_free = room.n_tokens - n_special
            n_shorter = min(len(first), len(second), n_free // 2)
            n_first = n_shorter if len(first) <= len(second) else n_free - n_shorter
            first, second = first[:n_first], second[: n_free - n_first]
        n_second = 0 if vocabulary.doubles_separator else len(second + end)
        pairs.append(Pair(start + first + middle + second + end, n_second))
    return pairs


def is_template(value: object) -> bool:
    return isinstance(value, str) and value.count(DOCUMENT) == 1 and QUERY in value


def template_of(metadata: Metadata) -> str:
    source = metadata.get(TEMPLATE_KEY, QWEN3_TEMPLATE)
    if not is_template(source):
        needed = f"must be a text with {QUERY} and one {DOCUMENT}"
        metadata.refuse_override(TEMPLATE_KEY, f"it {needed}")
        raise ModelFileError(f"The model's {TEMPLATE_KEY} {needed}. Give it one with kv_overrides.")
    return str(source)


class Template:
    """A decoder's prompt, with blanks for the query and the document."""

    def __init__(self, vocabulary: Vocabulary, source: str, instruction: str | None) -> None:
        self._vocabulary, self._source, self._values = vocabulary, source, {}
        if instruction is not None:
            self._source, n_found = _OWN_INSTRUCTION.subn(_INSTRUCTION, source, count=1)
            self._values = {_INSTRUCTION: instruction}
            if not n_found:
                raise ArgumentError("This model's prompt has no '<Instruct>: ', so it takes no instruction.")

    def filled(self, query: str, documents: list[str], room: Room) -> list[Pair]:
        """Only documents are cut, so all pairs begin with the same tokens."""
        values = self._values | {QUERY: query}
        before, after = self._source.split(DOCUMENT)
        closing = self._encode(after, values)
        n_fixed = len(self._vocabulary.with_bos(self._encode(before, values))) + len(closing)
        pairs = []
        for index, document in enumerate(documents):
            tokens = self._vocabulary.with_bos(self._encode(self._source, values | {DOCUMENT: document}))
            if len(tokens) > room.n_tokens:
                room.check(index, len(tokens), n_fixed, "the model's prompt with the query")
                tokens = tokens[: room.n_tokens - len(closing)] + closing
            pairs.append(Pair(tokens))
        return pairs

    def _encode(self, source: str, values: dict[str, str]) -> list[int]:
        """Control tokens are found before the blanks are filled, and what fills one is not searched again."""
        return self._vocabulary.encode_parts(
            _BLANK.sub(lambda blank: values.get(blank[0], blank[0]), part) if isinstance(part, str) else part
            for part in self._vocabulary.control_tokens.split(source)
        )
