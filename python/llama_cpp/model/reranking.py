"""`Model.rerank`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..constants import LLAMA_POOLING_TYPE_CLS, LLAMA_POOLING_TYPE_RANK
from ..errors import ArgumentError, UnsupportedError
from ..loaded import Loaded
from ..memory import zero_rows
from ..reranking import pairs
from ..reranking.head import YES_NO
from ..scheduling import Scheduler
from ..scheduling.encoding import fill_steps
from ..scheduling.judging import Judgement
from ..scheduling.request import Request
from .base import ModelBase
from .results import require_finite

_Scores = NDArray[np.float64]


class Reranking(ModelBase):
    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        normalize: bool = True,
        truncate: bool = False,
        instruction: str | None = None,
    ) -> _Scores:
        """How well each document answers the query, in their order: from 0 to 1, or else as log-odds.

        `instruction` tells a Qwen3 reranker what counts as relevant.
        """
        normalize = arguments.flag("normalize", normalize)
        work = RerankWork(
            self._loaded(), query, documents, arguments.flag("truncate", truncate), instruction=instruction
        )
        work.scheduler.run(work.requests)
        return probabilities(work.logits()) if normalize else work.logits()


class RerankWork:
    """The requests for `scheduler` that score each document."""

    def __init__(
        self, state: Loaded, query: Any, documents: Any, truncate: bool, *, instruction: Any
    ) -> None:
        network = state.weights()
        self.scheduler, self._logit_of = _scorer(state)
        query = arguments.text("query", query)
        if not arguments.is_sequence(documents):
            raise arguments.wrong_type("documents", documents, "a list of strings")
        texts = [arguments.text(f"documents[{i}]", text) for i, text in enumerate(documents)]
        if instruction is not None:
            arguments.text("instruction", instruction)
        room = pairs.Room(self.scheduler.limit.n_tokens, truncate)
        self._judgements: list[Judgement] = []
        self._vectors = zero_rows(
            "documents", 0 if network.is_causal else len(texts), network.hyperparams.n_embd
        )
        self.requests: Sequence[Request]
        if network.is_causal:
            source = pairs.template_of(state.file.metadata)
            read = pairs.Template(state.vocabulary, source, instruction).filled(query, texts, room)
            self.requests = self._judgements = [Judgement(pair.tokens, self._logit_of) for pair in read]
        elif instruction is not None:
            raise ArgumentError("instruction is for Qwen3's rerankers. This one was not trained with any.")
        else:
            read = pairs.joined(state.vocabulary, query, texts, room)
            self.requests = list(
                fill_steps(
                    [pair.tokens for pair in read],
                    LLAMA_POOLING_TYPE_CLS,
                    self._vectors,
                    self.scheduler.step_tokens,
                    [pair.n_second for pair in read] if network.reads_pairs else [],
                )
            )
        self.n_tokens = sum(len(pair.tokens) for pair in read)

    def logits(self) -> _Scores:
        """One for each document, once all requests are complete."""
        found = [each.logit for each in self._judgements] or list(map(self._logit_of, self._vectors))
        return require_finite("scores", np.array(found, np.float64))


def probabilities(logits: _Scores) -> _Scores:
    """The sigmoid, in a form that cannot overflow."""
    return np.exp(-np.logaddexp(0, -logits))


def _scorer(state: Loaded) -> tuple[Scheduler, Callable[[NDArray[np.float32]], float]]:
    """The scheduler that gives a pair's row, and what makes a logit of that row."""
    network, name = state.weights(), state.file.name
    if (head := network.head) is None:
        yes, no = _answer_tokens(state)
        return state.scheduler, lambda logits: float(logits[yes]) - float(logits[no])
    if head.n_labels > 2:
        raise UnsupportedError(
            f"'{name}' is a classifier with {head.n_labels} labels. A reranker has one or two."
        )
    if not network.is_causal and not head.has_dense:
        raise UnsupportedError(
            f"'{name}' lacks BERT's pooler, 'cls.weight', so its scores would be wrong. llama.cpp's "
            "converter leaves it out. Open the model's own repository or folder, which converts it whole."
        )
    if not network.is_causal and "token_types.weight" not in state.file.tensors:
        raise UnsupportedError(
            f"'{name}' has no token types, as with DistilBERT, whose head is not supported. "
            "Use a BERT, XLM-RoBERTa or Qwen3 reranker."
        )
    return state.embedder, head.logit


def _answer_tokens(state: Loaded) -> list[int]:
    """Qwen3-Reranker also comes as a plain language model, and then only its name tells what it is for."""
    network = state.weights()
    may_answer = network.may_rerank and network.has_logits
    is_named = "rerank" in str(state.file.metadata.get("general.name", "")).lower()
    if not may_answer or not (is_named or state.scheduler.pooling_type == LLAMA_POOLING_TYPE_RANK):
        way_out = " If it was trained to answer yes or no as one, set pooling_type to RANK." * may_answer
        raise UnsupportedError(
            f"'{state.file.name}' is not a reranker: it has no head that scores a pair of texts. "
            f"Use one, such as cross-encoder/ms-marco-MiniLM-L6-v2, or compare embeddings.{way_out}"
        )
    tokens = [token for text in YES_NO if (token := state.vocabulary.token_id(text)) is not None]
    if len(tokens) < len(YES_NO):
        raise UnsupportedError(f"'{state.file.name}' cannot rerank: 'yes' and 'no' are not its tokens.")
    return tokens
