"""What `Llama` takes as `draft_model`."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import arguments
from .scheduling.drafters import from_ngrams

__all__ = ["LlamaDraftModel", "LlamaPromptLookupDecoding"]


class LlamaDraftModel(ABC):
    @abstractmethod
    def __call__(self, input_ids: NDArray[np.int32], /, **kwargs: Any) -> NDArray[np.int32]:
        """A guess at the tokens that follow."""


class LlamaPromptLookupDecoding(LlamaDraftModel):
    """Guesses what followed the text's last tokens earlier in it."""

    def __init__(self, max_ngram_size: int = 2, num_pred_tokens: int = 10) -> None:
        self.max_ngram_size = arguments.integer("max_ngram_size", max_ngram_size, 1)
        self.num_pred_tokens = arguments.integer("num_pred_tokens", num_pred_tokens, 1)

    def __call__(self, input_ids: NDArray[np.int32], /, **kwargs: Any) -> NDArray[np.int32]:
        return from_ngrams(np.asarray(input_ids, np.int32), 1, self.max_ngram_size)[: self.num_pred_tokens]
