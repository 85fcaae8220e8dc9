"""`/v1/embeddings`."""

import base64
from typing import Any

from ..loaded import Loaded
from ..model.embedding import EmbeddingWork, normalized
from .call import Call, Json


class EmbeddingCall(Call):
    """`dimensions` keeps the start of each vector, which suits models that were trained for that."""

    def __init__(
        self,
        state: Loaded,
        model_name: str,
        texts: Any,
        *,
        normalize: bool = True,
        truncate: bool = False,
        dimensions: int | None = None,
        as_base64: bool = False,
    ) -> None:
        self._work = EmbeddingWork(state, texts, truncate=truncate)
        self._normalize, self._dimensions, self._as_base64 = normalize, dimensions, as_base64
        super().__init__(state.embedder, self._work.requests, model_name)

    def _reply(self) -> Json:
        vectors = self._work.vectors()[:, : self._dimensions]
        data = [
            {
                "object": "embedding",
                "embedding": base64.b64encode(row.astype("<f4")).decode()
                if self._as_base64
                else row.tolist(),
                "index": index,
            }
            for index, row in enumerate(normalized(vectors) if self._normalize else vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._work.n_tokens)
        return {"object": "list", "data": data, "model": self._model_name, "usage": usage}
