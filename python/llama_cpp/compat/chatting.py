"""`Llama.create_chat_completion`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from ..chat import template_kwargs
from ..chat.tools import NO_TOOLS, Tools, naming
from ..errors import ArgumentError, ChatTemplateError, MissingExtraError, UnsupportedError
from ..grammar import Grammar
from ..llama_types import CreateChatCompletionResponse, CreateChatCompletionStreamResponse
from ..protocol import ChatCall, Json
from ..protocol.fields import schema_of
from ..sampling import Sampling
from . import formats
from .calls import ChatShape, modernised, tools_of
from .completing import Completing
from .hooks import LogitsProcessor


class Chatting(Completing):
    @property
    def chat_format(self) -> str:
        """A format's name or a Jinja template. Setting `None` goes back to the model's own."""
        return self._chat_format

    @chat_format.setter
    def chat_format(self, name: str | None) -> None:
        loaded = self._loaded()
        chosen = formats.usual_format(loaded) if name is None else name
        template, self._stops = formats.find_format(loaded, chosen)
        loaded.use_chat_template(template)
        self._chat_format: str = chosen
        self._is_format_guessed = name is None and chosen != formats.OWN

    def create_chat_completion(
        self,
        messages: Sequence[Mapping[str, Any]],
        functions: Sequence[Mapping[str, Any]] | None = None,
        function_call: str | Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        response_format: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: LogitsProcessor | None = None,
        grammar: Grammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> CreateChatCompletionResponse | Iterator[CreateChatCompletionStreamResponse]:
        """Answer a chat. A `max_tokens` of `None`, 0 or less sets no limit."""
        schema = schema_of(response_format)
        if schema is not None and grammar is not None:
            raise ArgumentError("Pass grammar or response_format, not both.")
        n_top = (top_logprobs or 0) if logprobs else None
        sampling = self._sampling(locals(), json_schema=schema, logprobs=n_top)
        sampling = replace(sampling, stop=sampling.stop + self._stops)
        offered = tools_of(functions, function_call, tools, tool_choice)
        call, answers_for = self._chat_call(
            model or self.model_path, modernised(messages), sampling, offered, chat_template_kwargs
        )
        if self._is_format_guessed:
            message = (
                f"The model has no chat template, so chat_format={self._chat_format!r} is used. "
                "Pass the chat_format that it was trained with."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        shape = ChatShape(shows_function_call=bool(functions or offered.chosen), answers_for=answers_for)
        return cast(CreateChatCompletionResponse, self._answer(call, shape, stream))

    def _chat_call(
        self, name: str, messages: list[Json], sampling: Sampling, tools: Tools, variables: Any
    ) -> tuple[ChatCall, str | None]:
        """Where the template takes no tools but one is demanded, also that tool's name."""
        loaded, variables = self._loaded(), template_kwargs(variables)
        try:
            return ChatCall(loaded, name, messages, [sampling], tools, variables), None
        except (ChatTemplateError, UnsupportedError) as error:
            if not tools.schemas:
                raise
            reason = str(error).partition(". ")[0].rstrip(".")
        demanded = None
        if tools.choice == "required" and (tools.chosen or len(tools.schemas) == 1):
            demanded = tools.chosen or next(iter(tools.schemas))
            with naming(demanded):
                arguments = Grammar.from_json_schema({"type": "object"} | tools.schemas[demanded])
            sampling = replace(sampling, grammar=arguments)
        # A fault that is not the tools' is raised here.
        call = ChatCall(loaded, name, messages, [sampling], NO_TOOLS, variables)
        way_out = "Name one tool in tool_choice, or pass chat_format='chatml-function-calling'."
        if tools.choice == "required" and not demanded:
            raise ChatTemplateError(f"{reason}, so the model cannot choose among them. {way_out}")
        if tools.choice == "auto":
            warnings.warn(
                f"{reason}, so the model does not see them. {way_out}", RuntimeWarning, stacklevel=3
            )
        return call, demanded

    def create_chat_completion_openai_v1(self, *args: Any, **kwargs: Any) -> Any:
        """`create_chat_completion`, with the reply or its chunks as objects of the `openai` package."""
        try:
            from openai.types.chat import ChatCompletion, ChatCompletionChunk
        except ImportError:
            raise MissingExtraError(
                "create_chat_completion_openai_v1 needs the openai package. Run: pip install openai"
            ) from None
        reply = self.create_chat_completion(*args, **kwargs)
        if isinstance(reply, Iterator):
            return (ChatCompletionChunk.model_validate(chunk) for chunk in reply)
        return ChatCompletion.model_validate(reply)
