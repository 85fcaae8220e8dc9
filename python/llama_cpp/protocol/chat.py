"""`/v1/chat/completions`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from ..chat import Tools
from ..completion import Completion
from ..loaded import Loaded
from ..sampling import Sampling
from ..scheduling import Generation
from ..tokenizer import Vocabulary
from . import logprobs
from .call import Choice, Json, StreamedCall, check_prompt_tokens


class _ChatChoice(Choice):
    def __init__(
        self, index: int, generation: Generation, vocabulary: Vocabulary | None, max_calls: int | None
    ) -> None:
        """With a vocabulary, it gives log-probabilities."""
        super().__init__(index, generation)
        self._vocabulary, self._max_calls = vocabulary, max_calls

    def _part(self, key: str, message: Json, tokens: slice = slice(0), reason: str | None = None) -> Json:
        entries = self.generation.logprobs[tokens]
        found = logprobs.for_chat(entries, self._vocabulary) if self._vocabulary else None
        if key == "delta" and found and not found["content"]:
            found = None
        return {"index": self.index, key: message, "logprobs": found, "finish_reason": reason}

    def _calls(self, completion: Completion) -> list[Json]:
        return [
            {
                "id": call["id"],
                "type": "function",
                "function": {
                    "name": call["function"]["name"],
                    "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
                },
            }
            for call in completion.tool_calls[: self._max_calls]
        ]

    def whole(self) -> Json:
        completion = self.generation.completion()
        message = completion.message
        if calls := self._calls(completion):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return self._part("message", message, slice(len(completion.tokens)), completion.finish_reason)

    def _opening(self) -> Iterator[Json]:
        yield self._part("delta", {"role": "assistant", "content": ""})

    def _piece(self, text: str, tokens: slice) -> Json:
        thought = getattr(text, "reasoning", "")
        return self._part(
            "delta", {"reasoning_content": thought} if thought else {"content": str(text)}, tokens
        )

    def _closing(self, tokens: slice) -> Iterator[Json]:
        completion = self.generation.completion()
        for index, call in enumerate(self._calls(completion)):
            yield self._part("delta", {"tool_calls": [{"index": index} | call]})
        yield self._part("delta", {}, tokens, completion.finish_reason)


class ChatCall(StreamedCall):
    """A choice for each of `samplings`."""

    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        state: Loaded,
        model_name: str,
        messages: Any,
        samplings: Sequence[Sampling],
        tools: Tools,
        variables: Any = None,
        *,
        parallel_calls: bool = True,
    ) -> None:
        tools = tools._replace(is_single=not parallel_calls)
        prompt = state.chat_prompt(messages, tools, variables)
        check_prompt_tokens(len(prompt.tokens) * len(samplings))
        choices = [
            _ChatChoice(
                index,
                state.reply(prompt, sampling, tools, shows_thoughts=True),
                None if sampling.logprobs is None else state.vocabulary,
                None if parallel_calls else 1,
            )
            for index, sampling in enumerate(samplings)
        ]
        requests = [choice.generation for choice in choices]
        super().__init__(state.scheduler, choices, requests, model_name, len(samplings))
