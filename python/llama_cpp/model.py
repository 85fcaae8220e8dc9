"""A model: its weights, its tokenizer, and the calls that share one context."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from typing import Any, Self, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from . import arguments, description, sources
from .architectures import find_architecture
from .completion import Completion
from .errors import ArgumentError, ArgumentTypeError, ClosedError, EngineError
from .hyperparams import stated_rope_scale
from .loaded import Loaded
from .params import ContextParams, ModelParams
from .sampling import Sampling, SamplingOptions
from .scheduling import Evaluation, Generation
from .stream import Stream

_Path: TypeAlias = str | os.PathLike[str]
_Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]]
_Chat: TypeAlias = str | Sequence[Mapping[str, Any]]

_MODEL_FIELDS = [field.name for field in dataclass_fields(ModelParams)]
_CONTEXT_FIELDS = [field.name for field in dataclass_fields(ContextParams)]
_KEYWORDS = [*_MODEL_FIELDS, *_CONTEXT_FIELDS, "chat_template", "revision", "token", "cache_dir"]


class Model:
    """Opens a GGUF file, a folder or a hub id. Any field of either params class works as a keyword.

    All methods are safe from many threads, and calls that overlap are computed as one batch.
    """

    def __init__(
        self,
        model_path: _Path | None = None,
        params: ModelParams | ContextParams | None = None,
        *,
        chat_template: str | None = None,
        revision: str | None = None,
        token: str | None = None,
        cache_dir: _Path | None = None,
        **fields: Any,
    ) -> None:
        self._state: Loaded | None = None
        for name in fields:
            if name not in _KEYWORDS:
                raise ArgumentTypeError(arguments.unknown_name(name, "Model", _KEYWORDS))
        if not isinstance(chat_template, str | None):
            raise arguments.wrong_type("chat_template", chat_template, "the text of a Jinja template")
        self._chat_template = chat_template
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
        if not model_params.vocab_only:
            _warn_of_idle_settings(model_params)
        path = sources.resolve(model_path, **self._hub_options)
        self._state = Loaded(path, model_params, context_params, self._chat_template)
        self._params, self._context_params = model_params, context_params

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

    def _loaded(self) -> Loaded:
        state = self._state
        if state is None:
            raise ClosedError("The model is closed, or was never loaded.")
        return state

    # Running

    def eval(self, prompt: _Prompt, *, logits_all: bool = False) -> NDArray[np.float32]:
        """The logits after the prompt, `(n_vocab,)`, or after each of its tokens, `(n, n_vocab)`."""
        state = self._loaded()
        logits_all = arguments.flag("logits_all", logits_all)
        tokens = state.prompt_tokens(_only_one(prompt, "eval takes one prompt. Call it once for each."))
        scheduler = state.scheduler
        request = Evaluation(tokens, len(tokens) if logits_all else 1, state.n_vocab, scheduler.limit)
        scheduler.run([request])
        return request.logits if logits_all else request.logits[0]

    # A `str` is also a sequence of `str`, which is all that the overloads' overlap comes to.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: _Prompt, *, max_tokens: int | None = 256, **options: Unpack[SamplingOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Sequence[_Prompt], *, max_tokens: int | None = 256, **options: Unpack[SamplingOptions]
    ) -> list[Completion]: ...
    def generate(
        self, prompt: Any, *, max_tokens: int | None = 256, **options: Unpack[SamplingOptions]
    ) -> Completion | list[Completion]:
        """Continue a text or a list of token ids. A list of prompts runs as one batch and gives a list."""
        state = self._loaded()
        sampling = state.sampling(max_tokens, options)
        prompt = list(prompt) if arguments.is_sequence(prompt) else prompt
        if _is_many(prompt) or (isinstance(prompt, list) and not prompt):
            return _complete(state, state.continuation, prompt, sampling)
        return _complete(state, state.continuation, [prompt], sampling)[0]

    @overload
    def chat(  # type: ignore[overload-overlap]
        self, messages: _Chat, *, max_tokens: int | None = None, **options: Unpack[SamplingOptions]
    ) -> Completion: ...
    @overload
    def chat(
        self, messages: Sequence[_Chat], *, max_tokens: int | None = None, **options: Unpack[SamplingOptions]
    ) -> list[Completion]: ...
    def chat(
        self, messages: Any, *, max_tokens: int | None = None, **options: Unpack[SamplingOptions]
    ) -> Completion | list[Completion]:
        """Answer a user's text or a list of messages. A list of chats runs as one batch and gives a list."""
        state = self._loaded()
        sampling = state.sampling(max_tokens, options)
        messages = list(messages) if arguments.is_sequence(messages) else messages
        if _is_many(messages):
            return _complete(state, state.reply, messages, sampling)
        return _complete(state, state.reply, [messages], sampling)[0]

    def stream(
        self, prompt: _Prompt, *, max_tokens: int | None = 256, **options: Unpack[SamplingOptions]
    ) -> Stream:
        """`generate` for one prompt, piece by piece."""
        state = self._loaded()
        prompt = _only_one(
            prompt, "A stream takes one prompt. Open one for each, or give the list to generate."
        )
        return Stream(state.scheduler, state.continuation(prompt, state.sampling(max_tokens, options)))

    def stream_chat(
        self, messages: _Chat, *, max_tokens: int | None = None, **options: Unpack[SamplingOptions]
    ) -> Stream:
        """`chat` for one chat, piece by piece."""
        state = self._loaded()
        messages = _only_one(
            messages, "A stream takes one chat. Open one for each, or give the list to chat."
        )
        return Stream(state.scheduler, state.reply(messages, state.sampling(max_tokens, options)))

    # Tokens

    def tokenize(
        self, text: str, n_max_tokens: int | None = None, add_bos: bool = False, special: bool = False
    ) -> list[int]:
        """With `special`, the text of a control token becomes that token."""
        vocabulary = self._loaded().vocabulary
        if isinstance(n_max_tokens, bool):  # meant for add_bos
            raise arguments.wrong_type("n_max_tokens", n_max_tokens, "an integer")
        tokens = vocabulary.encode(
            text, add_bos=arguments.flag("add_bos", add_bos), special=arguments.flag("special", special)
        )
        if n_max_tokens is not None and len(tokens) > arguments.integer("n_max_tokens", n_max_tokens):
            raise ArgumentError(f"The text has {len(tokens)} tokens, but n_max_tokens is {n_max_tokens}.")
        return tokens

    def detokenize(self, tokens: Sequence[int] | NDArray[np.integer[Any]]) -> str:
        """The text of the tokens, without control tokens."""
        vocabulary = self._loaded().vocabulary
        return vocabulary.decode(arguments.token_array("tokens", tokens, vocabulary.n_vocab).tolist())

    def token_to_bytes(self, token: int) -> bytes:
        """What the token adds to a text, which may be part of a character. Empty for a control token."""
        return self._loaded().vocabulary.token_bytes(token)

    def token_to_piece(self, token: int) -> str:
        """`token_to_bytes` as text, with U+FFFD for part of a character."""
        return self.token_to_bytes(token).decode(errors="replace")

    def text(self, token: int) -> str:
        """The token as the vocabulary spells it."""
        return self._loaded().vocabulary.text(token)

    def score(self, token: int) -> float:
        return self._loaded().vocabulary.score(token)

    def type(self, token: int) -> int:
        """One of `LLAMA_TOKEN_TYPE_*`."""
        return self._loaded().vocabulary.type(token)

    def token_is_eog(self, token: int) -> bool:
        """Whether the token ends a generation."""
        return self._loaded().vocabulary.is_eog(token)

    # A special token's id is -1 if the model has none.

    @property
    def token_bos(self) -> int:
        return self._loaded().vocabulary.bos

    @property
    def token_eos(self) -> int:
        return self._loaded().vocabulary.eos

    @property
    def token_cls(self) -> int:
        return self._loaded().vocabulary.cls

    @property
    def token_sep(self) -> int:
        return self._loaded().vocabulary.sep

    @property
    def token_nl(self) -> int:
        return self._loaded().vocabulary.nl

    @property
    def token_prefix(self) -> int:
        return self._loaded().vocabulary.prefix

    @property
    def token_middle(self) -> int:
        return self._loaded().vocabulary.middle

    @property
    def token_suffix(self) -> int:
        return self._loaded().vocabulary.suffix

    @property
    def token_eot(self) -> int:
        return self._loaded().vocabulary.eot

    @property
    def add_bos_token(self) -> bool:
        return self._loaded().vocabulary.add_bos

    @property
    def add_eos_token(self) -> bool:
        return self._loaded().vocabulary.add_eos

    # Facts

    @property
    def empty(self) -> bool:
        """Whether no model is loaded."""
        return self._state is None

    @property
    def params(self) -> ModelParams:
        """A copy of the settings that the model was loaded with."""
        return replace(self._params)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's keys, read-only."""
        return self._loaded().file.metadata

    @property
    def desc(self) -> str:
        """Such as "llama 135M Q8_0"."""
        return description.describe(self._loaded().file)

    @property
    def size(self) -> int:
        """The bytes of all tensors."""
        return self._loaded().file.n_bytes

    @property
    def n_params(self) -> int:
        return self._loaded().file.n_params

    @property
    def vocab_type(self) -> int:
        """One of `LLAMA_VOCAB_TYPE_*`."""
        return self._loaded().vocabulary.vocab_type

    @property
    def n_vocab(self) -> int:
        return self._loaded().n_vocab

    def _count(self, key: str) -> int:
        # From the file and not the network, as a model opened with vocab_only has none.
        return description.architecture_keys(self._loaded().file).count(key, 0, least=0)

    @property
    def n_ctx_train(self) -> int:
        return self._count("context_length")

    @property
    def n_embd(self) -> int:
        return self._count("embedding_length")

    @property
    def n_layer(self) -> int:
        return self._count("block_count")

    @property
    def rope_type(self) -> int:
        """0 where RoPE turns neighbouring pairs."""
        return find_architecture(description.architecture_name(self._loaded().file)).rope_type

    @property
    def rope_freq_scale_train(self) -> float:
        return stated_rope_scale(description.architecture_keys(self._loaded().file))


def _warn_of_idle_settings(params: ModelParams) -> None:
    caller = 4  # past this function, `_load`, and `load` or `__init__`
    if params.n_gpu_layers:
        reason = "this build has no GPU back end, so the model runs on the CPU."
        warnings.warn(f"n_gpu_layers={params.n_gpu_layers}: {reason}", RuntimeWarning, stacklevel=caller)
    if params.use_mlock:
        reason = "this version does not lock memory, so the weights may be paged out."
        warnings.warn(f"use_mlock=True: {reason}", RuntimeWarning, stacklevel=caller)


def _is_many(prompt: Any) -> bool:
    """A list of integers is one prompt and a list of dicts is one chat; a list of texts or lists is many."""
    if not isinstance(prompt, list) or not prompt:
        return False
    return isinstance(prompt[0], str) or arguments.is_sequence(prompt[0])


def _only_one(prompt: Any, refusal: str) -> Any:
    prompt = list(prompt) if arguments.is_sequence(prompt) else prompt
    if _is_many(prompt):
        raise ArgumentTypeError(refusal)
    return prompt


def _complete(
    state: Loaded, start: Callable[[Any, Sampling], Generation], prompts: list[Any], sampling: Sampling
) -> list[Completion]:
    generations = [start(prompt, sampling) for prompt in prompts]  # a bad prompt raises before any work
    state.scheduler.run(generations)
    return [generation.completion() for generation in generations]
