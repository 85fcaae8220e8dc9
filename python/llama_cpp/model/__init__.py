"""A model: its weights, its tokenizer, and the calls that share one context."""

import os
import warnings
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from typing import Any, Literal, Self, TypeAlias

from .. import arguments, sources
from ..errors import ArgumentTypeError, ClosedError, EngineError
from ..loaded import Loaded
from ..params import ContextParams, ModelParams
from ..scheduling.drafters import Guess, from_ngrams
from ..scheduling.speculation import DEFAULT_DRAFT, MAX_DRAFT
from .embedding import Embeddings
from .facts import Facts
from .reranking import Reranking
from .running import Running
from .tokens import Tokens

_Path: TypeAlias = str | os.PathLike[str]
_MODEL_FIELDS = [field.name for field in dataclass_fields(ModelParams)]
_CONTEXT_FIELDS = [field.name for field in dataclass_fields(ContextParams)]
_OWN_KEYWORDS = ["chat_template", "draft", "n_draft", "revision", "token", "cache_dir"]
_KEYWORDS = [*_MODEL_FIELDS, *_CONTEXT_FIELDS, *_OWN_KEYWORDS]


class Model(Running, Embeddings, Reranking, Tokens, Facts):
    """Opens a GGUF file, a folder or a hub id. Any field of either params class works as a keyword.

    All methods are safe from many threads, and calls that overlap are computed as one batch.
    """

    def __init__(
        self,
        model_path: _Path | None = None,
        params: ModelParams | ContextParams | None = None,
        *,
        chat_template: str | None = None,
        draft: "Model | Literal['ngram'] | Guess | None" = None,
        n_draft: int = DEFAULT_DRAFT,
        revision: str | None = None,
        token: str | None = None,
        cache_dir: _Path | None = None,
        **fields: Any,
    ) -> None:
        self._state = None
        for name in fields:
            if name not in _KEYWORDS:
                raise ArgumentTypeError(arguments.unknown_name(name, "Model", _KEYWORDS))
        if not isinstance(chat_template, str | None):
            raise arguments.wrong_type("chat_template", chat_template, "the text of a Jinja template")
        self._chat_template = chat_template
        if not (draft is None or isinstance(draft, Model) or callable(draft) or draft == "ngram"):
            raise arguments.wrong_type("draft", draft, "'ngram', a smaller Model or a function")
        self._draft = from_ngrams if isinstance(draft, str) else draft
        self._n_draft = arguments.integer("n_draft", n_draft, 1, MAX_DRAFT)
        self._hub_options: dict[str, Any] = {"revision": revision, "token": token, "cache_dir": cache_dir}
        self._params, self._context_params = ModelParams(), ContextParams()
        self._params, self._context_params = self._settings(params)
        for name, value in fields.items():
            setattr(self._params if name in _MODEL_FIELDS else self._context_params, name, value)
        if model_path is not None:
            self._load(model_path, None)

    def _settings(self, params: ModelParams | ContextParams | None) -> tuple[ModelParams, ContextParams]:
        """Copies of the model's settings, with `params` in place of those of its class."""
        if not isinstance(params, ModelParams | ContextParams | None):
            raise arguments.wrong_type("params", params, "a ModelParams or a ContextParams")
        return (
            replace(params if isinstance(params, ModelParams) else self._params),
            replace(params if isinstance(params, ContextParams) else self._context_params),
        )

    def load(self, model_path: _Path, params: ModelParams | ContextParams | None = None) -> None:
        """Open a model in an empty `Model`. Settings that `params` does not hold stay as they were."""
        if self._state is not None:
            raise EngineError("A model is already loaded. Call free() first.")
        self._load(model_path, params)

    def _load(self, model_path: _Path, params: ModelParams | ContextParams | None) -> None:
        model_params, context_params = self._settings(params)
        path = sources.resolve(model_path, **self._hub_options)
        if isinstance(self._draft, Model) and self._draft.empty:
            raise ClosedError("The draft model is closed, or was never loaded.")
        draft = self._draft._loaded() if isinstance(self._draft, Model) else self._draft
        state = Loaded(path, model_params, context_params, self._chat_template, draft, self._n_draft)
        asked, placement = model_params.n_gpu_layers, state.network.placement if state.network else None
        if asked and placement and placement.reason and not placement.refusals.has_warned:
            _warn(f"n_gpu_layers={asked}, but the model runs on the CPU. {placement.reason}")
        if model_params.use_mlock and state.network:
            try:
                state.network.lock_memory()
            except MemoryError as error:
                _warn(
                    f"use_mlock=True: {error} The weights may be paged out. Raise the limit with 'ulimit -l'."
                )
        self._state = state
        self._params, self._context_params = model_params, context_params

    def apply_lora_from_file(
        self, lora_path: _Path, scale: float = 1.0, base_model_path: _Path | None = None, n_threads: int = 1
    ) -> None:
        """Add a GGUF adapter or a PEFT folder, for this model's later calls and for all its contexts.

        The weights are not edited, so the last two arguments change nothing.
        """
        network = self._loaded().weights()
        network.adapters.append(network.load_lora(lora_path, scale))

    def close(self) -> None:
        """Free the model. Calls and streams under way raise `ClosedError`; a `Context` goes on working."""
        state, self._state = self._state, None
        if state is not None:
            state.close()

    def free(self) -> None:
        """The same as `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = self._state
        return "Model()" if state is None else f"Model({str(state.file.path)!r})"

    @property
    def empty(self) -> bool:
        """Whether no model is loaded."""
        return self._state is None

    @property
    def params(self) -> ModelParams:
        """A copy of the settings that the model was loaded with."""
        return replace(self._params)


def _warn(message: str) -> None:
    warnings.warn(
        message, RuntimeWarning, stacklevel=4
    )  # past this function, `_load`, and `load` or `__init__`
