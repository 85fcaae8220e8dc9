"""`Model.embed`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..constants import LLAMA_POOLING_TYPE_MEAN, LLAMA_POOLING_TYPE_NONE
from ..errors import ArgumentError, ContextFullError
from ..loaded import Loaded
from ..pooling import check_poolable
from ..scheduling.embedding import Embedding
from .base import ModelBase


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
        normalize, truncate = arguments.flag("normalize", normalize), arguments.flag("truncate", truncate)
        if state.context_params.pooling_type == LLAMA_POOLING_TYPE_NONE:
            raise ArgumentError(
                "embed pools a text's tokens. With LLAMA_POOLING_TYPE_NONE, read Context.embeddings."
            )
        kind = state.embedder.pooling_type or LLAMA_POOLING_TYPE_MEAN
        check_poolable(kind)
        given: Any = list(text) if arguments.is_sequence(text) else text
        is_list = arguments.is_many(given) or (isinstance(given, list) and not given)
        named = {f"Text {i}": each for i, each in enumerate(given)} if is_list else {"The text": given}
        n_embd = state.weights().hyperparams.n_embd
        requests = [
            Embedding(_tokens(state, name, each, truncate), kind, n_embd) for name, each in named.items()
        ]
        state.embedder.run(requests)

        vectors = np.empty((len(requests), n_embd), np.float32)
        for vector, request in zip(vectors, requests, strict=True):
            vector[:] = request.pool.result()
            if normalize and (length := np.sqrt(np.square(vector, dtype=np.float64).sum())):
                vector /= length
        return vectors if is_list else vectors[0]


def _tokens(state: Loaded, name: str, text: Any, truncate: bool) -> list[int]:
    """A text gets the special tokens that the model asks for, and keeps its end token when it is cut."""
    tokens, vocabulary, most = state.prompt_tokens(text), state.vocabulary, state.embedder.limit.n_tokens
    ending = [vocabulary.eos] if isinstance(text, str) and vocabulary.add_eos and vocabulary.eos >= 0 else []
    if ending and tokens[-1:] == ending:
        tokens.pop()
    n_tokens = len(tokens) + len(ending)
    if not n_tokens:
        raise ArgumentError(f"{name} has no tokens, so it has no embedding.")
    if n_tokens > most and not truncate:
        raise ContextFullError(
            f"{name} has {n_tokens} tokens, but the context holds {most}. Shorten it, or pass truncate=True."
        )
    return tokens[: most - len(ending)] + ending
