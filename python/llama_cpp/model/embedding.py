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
from ..scheduling.encoding import fill_steps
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
        texts = _tokens(state, given if is_list else [given], truncate, is_list=is_list)
        network = state.weights()
        vectors = np.empty((len(texts), network.hyperparams.n_embd), np.float32)
        if network.is_causal:
            requests = [Embedding(tokens, kind, network.hyperparams.n_embd) for tokens in texts]
            state.embedder.run(requests)
            for vector, request in zip(vectors, requests, strict=True):
                vector[:] = request.pool.result()
        else:
            state.embedder.run(list(fill_steps(texts, kind, vectors, state.embedder.step_tokens)))
        if normalize:
            lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
            np.divide(vectors, lengths, out=vectors, where=lengths > 0)
        return vectors if is_list else vectors[0]


def _tokens(state: Loaded, texts: list[Any], truncate: bool, *, is_list: bool) -> list[list[int]]:
    """A text gets the special tokens that the model asks for, and keeps its end token when it is cut."""
    vocabulary, most = state.vocabulary, state.embedder.limit.n_tokens
    strings = [text for text in texts if isinstance(text, str)]
    encoded = iter(vocabulary.encode_prompts(strings) if strings else ())
    text_ending = [vocabulary.eos] if strings and vocabulary.add_eos else []
    results = []
    for i, text in enumerate(texts):
        tokens, ending = (
            (next(encoded), text_ending) if isinstance(text, str) else (state.prompt_tokens(text), [])
        )
        if ending and tokens[-1:] == ending:
            tokens.pop()
        n_tokens, name = len(tokens) + len(ending), f"Text {i}" if is_list else "The text"
        if not n_tokens:
            raise ArgumentError(f"{name} has no tokens, so it has no embedding.")
        if n_tokens > most and not truncate:
            raise ContextFullError(
                f"{name} has {n_tokens} tokens, but the context holds {most}. "
                "Shorten it, or pass truncate=True."
            )
        results.append(tokens[: most - len(ending)] + ending)
    return results
