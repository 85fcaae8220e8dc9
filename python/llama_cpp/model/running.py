"""The calls of `Model` that its scheduler serves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..chat import read_tools, template_kwargs
from ..completion import Completion
from ..errors import ArgumentTypeError
from ..loaded import Loaded
from ..sampling import Sampling, SamplingOptions, check_keywords
from ..scheduling import Evaluation, Generation
from ..stream import Stream
from .base import ModelBase

_Prompt: TypeAlias = str | Sequence[int] | NDArray[np.integer[Any]]
_Chat: TypeAlias = str | Sequence[Mapping[str, Any]]
_Tools: TypeAlias = Sequence[Mapping[str, Any]] | None
_ToolChoice: TypeAlias = str | Mapping[str, Any] | None
_Variables: TypeAlias = Mapping[str, Any] | None

_CHAT_KEYWORDS = ("chat_template_kwargs", "tools", "tool_choice")


class Running(ModelBase):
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
        check_keywords("generate", options)
        state = self._loaded()
        sampling = state.sampling(max_tokens, options)
        prompt = list(prompt) if arguments.is_sequence(prompt) else prompt
        if arguments.is_many(prompt) or (isinstance(prompt, list) and not prompt):
            return _complete(state, state.continuation, prompt, sampling)
        return _complete(state, state.continuation, [prompt], sampling)[0]

    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: _Chat,
        *,
        max_tokens: int | None = None,
        tools: _Tools = None,
        tool_choice: _ToolChoice = None,
        chat_template_kwargs: _Variables = None,
        **options: Unpack[SamplingOptions],
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Sequence[_Chat],
        *,
        max_tokens: int | None = None,
        tools: _Tools = None,
        tool_choice: _ToolChoice = None,
        chat_template_kwargs: _Variables = None,
        **options: Unpack[SamplingOptions],
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Any,
        *,
        max_tokens: int | None = None,
        tools: _Tools = None,
        tool_choice: _ToolChoice = None,
        chat_template_kwargs: _Variables = None,
        **options: Unpack[SamplingOptions],
    ) -> Completion | list[Completion]:
        """Answer a user's text or a list of messages. A list of chats runs as one batch and gives a list."""
        check_keywords("chat", options, _CHAT_KEYWORDS)
        state = self._loaded()
        sampling = state.sampling(max_tokens, options)
        offered, variables = read_tools(tools, tool_choice), template_kwargs(chat_template_kwargs)

        def reply(chat: Any, sampling: Sampling) -> Generation:
            return state.reply(state.chat_prompt(chat, offered, variables), sampling, offered)

        messages = list(messages) if arguments.is_sequence(messages) else messages
        if arguments.is_many(messages):
            return _complete(state, reply, messages, sampling)
        return _complete(state, reply, [messages], sampling)[0]

    def stream(
        self, prompt: _Prompt, *, max_tokens: int | None = 256, **options: Unpack[SamplingOptions]
    ) -> Stream:
        """`generate` for one prompt, piece by piece."""
        check_keywords("stream", options)
        state = self._loaded()
        prompt = _only_one(
            prompt, "A stream takes one prompt. Open one for each, or give the list to generate."
        )
        return Stream(state.scheduler, state.continuation(prompt, state.sampling(max_tokens, options)))

    def stream_chat(
        self,
        messages: _Chat,
        *,
        max_tokens: int | None = None,
        tools: _Tools = None,
        tool_choice: _ToolChoice = None,
        chat_template_kwargs: _Variables = None,
        reasoning: bool = False,
        **options: Unpack[SamplingOptions],
    ) -> Stream:
        """`chat` for one chat, piece by piece. With `reasoning`, the thoughts come too, as empty pieces."""
        check_keywords("stream_chat", options, (*_CHAT_KEYWORDS, "reasoning"))
        state = self._loaded()
        chat = _only_one(messages, "A stream takes one chat. Open one for each, or give the list to chat.")
        sampling, offered = state.sampling(max_tokens, options), read_tools(tools, tool_choice)
        prompt = state.chat_prompt(chat, offered, template_kwargs(chat_template_kwargs))
        generation = state.reply(
            prompt, sampling, offered, shows_thoughts=arguments.flag("reasoning", reasoning)
        )
        return Stream(state.scheduler, generation)

    def tokenize_chat(
        self,
        messages: _Chat,
        *,
        tools: _Tools = None,
        tool_choice: _ToolChoice = None,
        chat_template_kwargs: _Variables = None,
    ) -> list[int]:
        """The ids that `chat` would read, however many they are."""
        return self._loaded().chat_template.tokenize(
            _only_one(messages, "tokenize_chat takes one chat. Call it once for each."),
            tools=read_tools(tools, tool_choice),
            variables=template_kwargs(chat_template_kwargs),
        )

    def loglikelihood(self, prompt: _Prompt, continuations: Sequence[_Prompt]) -> list[tuple[float, bool]]:
        """Each continuation's log-probability after the prompt, and whether greedy sampling gives it."""
        prompt = _only_one(prompt, "loglikelihood takes one prompt. Call it once for each.")
        return self._loaded().loglikelihood(prompt, continuations)


def _only_one(prompt: Any, refusal: str) -> Any:
    prompt = list(prompt) if arguments.is_sequence(prompt) else prompt
    if arguments.is_many(prompt):
        raise ArgumentTypeError(refusal)
    return prompt


def _complete(
    state: Loaded, start: Callable[[Any, Sampling], Generation], prompts: list[Any], sampling: Sampling
) -> list[Completion]:
    generations = [start(prompt, sampling) for prompt in prompts]  # a bad prompt raises before any work
    for generation in generations[:1]:
        generation.prepare()
    state.scheduler.run(generations)
    return [generation.completion() for generation in generations]
