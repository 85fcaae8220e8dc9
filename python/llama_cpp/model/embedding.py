"""`Model.embed`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..constants import LLAMA_POOLING_TYPE_MEAN, LLAMA_POOLING_TYPE_NONE
from ..errors import ArgumentError, ContextFullError
from ..loaded import Loaded
from ..long_text import overflowing_start, refuse_overflow
from ..memory import zero_rows
from ..pooling import check_poolable
from ..scheduling.embedding import Embedding
from ..scheduling.encoding import fill_steps
from ..scheduling.request import Request
from .base import ModelBase
from .results import require_finite


class Embeddings(ModelBase):
    def embed(
        self,
        text: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]],
        *,
        normalize: bool = True,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """`(n_embd,)` for a text or its token ids, or `(n, n_embd)` for a list of them.

        The pooling is that of the `pooling_type` field, else the model's own, else the mean.
        """
        state = self._loaded()
        normalize = arguments.flag("normalize", normalize)
        work = EmbeddingWork(state, text, truncate=arguments.flag("truncate", truncate))
        state.embedder.run(work.requests)
        vectors = normalized(work.vectors()) if normalize else work.vectors()
        return vectors if work.is_list else vectors[0]


class EmbeddingWork:
    """The requests for `state.embedder` that embed a text, or a list of them."""

    def __init__(self, state: Loaded, text: Any, *, truncate: bool) -> None:
        if state.context_params.pooling_type == LLAMA_POOLING_TYPE_NONE:
            raise ArgumentError(
                "embed pools a text's tokens. With LLAMA_POOLING_TYPE_NONE, read Context.embeddings."
            )
        kind = state.embedder.pooling_type or LLAMA_POOLING_TYPE_MEAN
        check_poolable(kind, state.context_params.pooling_type, state.file.name)
        given: Any = list(text) if arguments.is_sequence(text) else text
        self.is_list = arguments.is_many(given) or (isinstance(given, list) and not given)
        texts = text_tokens(state, given if self.is_list else [given], truncate, is_list=self.is_list)
        self.n_tokens = sum(map(len, texts))
        network = state.weights()
        self._vectors = zero_rows("embeddings", len(texts), network.hyperparams.n_embd)
        self.requests: list[Request]
        if network.is_causal:
            self.requests = [Embedding(tokens, kind, network.hyperparams.n_embd) for tokens in texts]
        else:
            self.requests = list(fill_steps(texts, kind, self._vectors, state.embedder.step_tokens))

    def vectors(self) -> NDArray[np.float32]:
        """A row for each text, once all requests are complete."""
        for row, request in enumerate(self.requests):
            if isinstance(request, Embedding):
                self._vectors[row] = request.pool.result()
        return require_finite("embeddings", self._vectors)


def normalized(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Scales each row to length 1, in place."""
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
    np.divide(vectors, lengths, out=vectors, where=lengths > 0)
    return vectors


def _may_be_ids(value: Any) -> bool:
    """A list of messages is not, and the advice that a prompt gets for one does not apply here."""
    return arguments.is_sequence(value) and not arguments.is_chat(value)


def _within_reach(state: Loaded, text: str, truncate: bool) -> str:
    limit = state.embedder.limit
    if truncate:
        return overflowing_start(state.vocabulary, text, limit.n_tokens) or text
    refuse_overflow(
        state.vocabulary, text, limit._replace(advice="Shorten it, or pass truncate=True."), "A text"
    )
    return text


def text_tokens(state: Loaded, texts: list[Any], truncate: bool, *, is_list: bool) -> list[list[int]]:
    """A text gets the special tokens that the model asks for, and keeps its end token when it is cut."""
    vocabulary, most = state.vocabulary, state.embedder.limit.n_tokens
    texts = [_within_reach(state, text, truncate) if isinstance(text, str) else text for text in texts]
    strings = [text for text in texts if isinstance(text, str)]
    encoded = iter(vocabulary.encode_prompts(strings) if strings else ())
    text_ending = [vocabulary.eos] if strings and vocabulary.add_eos else []
    results = []
    for i, text in enumerate(texts):
        name = f"Text {i}" if is_list else "The text"
        if not isinstance(text, str) and not _may_be_ids(text):
            raise arguments.wrong_type(name, text, "a string or a sequence of token ids")
        tokens, ending = (
            (next(encoded), text_ending) if isinstance(text, str) else (state.prompt_tokens(text), [])
        )
        if ending and tokens[-1:] == ending:
            tokens.pop()
        n_tokens = len(tokens) + len(ending)
        if not n_tokens:
            raise ArgumentError(f"{name} has no tokens, so it has no embedding.")
        n_special = len(ending) + (isinstance(text, str) and vocabulary.add_bos)
        if n_tokens > most and most <= n_special:
            raise ContextFullError(
                f"The context holds {most} token(s), which leaves no room for text beside the model's "
                f"{n_special} special one(s). Raise n_ctx."
            )
        if n_tokens > most and not truncate:
            raise ContextFullError(
                f"{name} has {n_tokens} tokens, but the context holds {most}. "
                "Shorten it, or pass truncate=True."
            )
        results.append(tokens[: most - len(ending)] + ending)
    return results
