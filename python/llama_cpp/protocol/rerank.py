"""`/v1/rerank`, as Jina and Cohere have it."""

from typing import Any

import numpy as np

from .. import arguments
from ..loaded import Loaded
from ..model.reranking import RerankWork, probabilities
from .call import Call, Json
from .fields import count, flag


class RerankCall(Call):
    def __init__(self, state: Loaded, model_name: str, query: Any, documents: list[Any], body: Json) -> None:
        self._texts = [_text(f"documents[{i}]", each) for i, each in enumerate(documents)]
        self._top_n, self._returns_documents = count(body, "top_n", 1), flag(body, "return_documents")
        self._normalize = flag(body, "normalize", True)
        self._work = RerankWork(
            state, query, self._texts, flag(body, "truncate"), instruction=body.get("instruction")
        )
        super().__init__(self._work.scheduler, self._work.requests, model_name)

    def _reply(self) -> Json:
        logits = self._work.logits()
        scores = (probabilities(logits) if self._normalize else logits).tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": self._texts[index]}} if self._returns_documents else {})
            for index in np.argsort(-logits, kind="stable")[: self._top_n].tolist()
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._work.n_tokens)
        return {"object": "list", "results": results, "model": self._model_name, "usage": usage}


def _text(name: str, document: Any) -> str:
    """An image is never passed over in silence."""
    is_object = isinstance(document, dict) and document.get("image") is None
    text = document.get("text") if is_object else document
    if not isinstance(text, str):
        raise arguments.wrong_type(name, document, "a string, or an object with a 'text' and no 'image'")
    return text
