"""`Llama.embed` and `Llama.create_embedding`."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..constants import LLAMA_POOLING_TYPE_MEAN, LLAMA_POOLING_TYPE_NONE
from ..errors import ContextFullError
from ..llama_types import CreateEmbeddingResponse
from ..loaded import Loaded
from ..model.embedding import EmbeddingWork, normalized, text_tokens
from ..model.results import require_finite
from ..scheduling import Evaluation
from ..scheduling.encoding import Encoding
from ..tokenizer import Vocabulary
from .base import LlamaBase

_Rows = NDArray[np.float32]


class _UnpooledEncoding(Encoding):
    def __init__(self, tokens: list[int]) -> None:
        self.logits = np.empty((0, 0), np.float32)
        super().__init__([tokens], LLAMA_POOLING_TYPE_MEAN, self.logits)  # the mean needs every row

    def accept(self, logits: _Rows, vocabulary: Vocabulary) -> None:
        self.logits, self._complete = logits, True


def _by_token(state: Loaded, texts: list[Any], truncate: bool) -> tuple[list[_Rows], int]:
    network, limit = state.weights(), state.embedder.limit
    requests: list[Evaluation | _UnpooledEncoding] = [
        Evaluation(tokens, len(tokens), network.hyperparams.n_embd, limit)
        if network.is_causal
        else _UnpooledEncoding(tokens)
        for tokens in text_tokens(state, texts, truncate, is_list=True)
    ]
    state.embedder.run(requests)
    rows = [require_finite("embeddings", request.logits) for request in requests]
    return rows, sum(request.length for request in requests)


def _pooled(state: Loaded, texts: list[Any], truncate: bool) -> tuple[list[_Rows], int]:
    work = EmbeddingWork(state, texts, truncate=truncate)
    state.embedder.run(work.requests)
    return list(work.vectors()), work.n_tokens


class Embedding(LlamaBase):
    _always_pools: bool

    def pooling_type(self) -> int:
        """One of `LLAMA_POOLING_TYPE_*`."""
        kind = self._loaded().embedder.pooling_type
        return kind or (LLAMA_POOLING_TYPE_MEAN if self._always_pools else LLAMA_POOLING_TYPE_NONE)

    def embed(
        self,
        input: str | Sequence[str],
        normalize: bool = False,
        truncate: bool | None = None,
        return_count: bool = False,
    ) -> Any:
        """A list of floats for each text, or without pooling one for each of its tokens.

        A text that is too long is cut, with a warning unless `truncate` is true. If it is false, that raises.
        """
        is_list = arguments.is_sequence(input)
        embeddings, n_tokens = self._embed(list(input) if is_list else [input], normalize, truncate)
        result = embeddings if is_list else embeddings[0]
        return (result, n_tokens) if return_count else result

    def create_embedding(
        self, input: str | Sequence[str], model: str | None = None
    ) -> CreateEmbeddingResponse:
        """`embed`, in OpenAI's shape."""
        embeddings, n_tokens = self._embed(
            list(input) if arguments.is_sequence(input) else [input], False, None
        )
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "embedding": each, "index": index}
                for index, each in enumerate(embeddings)
            ],
            "model": model or self.model_path,
            "usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens},
        }

    def _embed(self, texts: list[Any], normalize: bool, truncate: bool | None) -> tuple[list[Any], int]:
        loaded, compute = self._loaded(), _pooled if self.pooling_type() else _by_token
        try:
            arrays, n_tokens = compute(loaded, texts, bool(truncate))
        except ContextFullError:
            if truncate is not None:
                raise
            arrays, n_tokens = compute(loaded, texts, True)
            message = f"A text was cut to the {loaded.embedder.limit.n_tokens} tokens that the context holds."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if normalize:
            arrays = [normalized(np.array(each, ndmin=2)).reshape(each.shape) for each in arrays]
        return [each.tolist() for each in arrays], n_tokens
