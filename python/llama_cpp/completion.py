"""What a generation gives."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict

if TYPE_CHECKING:
    from .sampling import TokenLogprob

FinishReason = Literal["stop", "length", "tool_calls"]


class Function(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: Function


class Completion(str):
    """The generated text, with how it came about. From a chat, it is the answer without thoughts or calls."""

    tokens: list[int]
    """Every token that was drawn, with the end token or the stop string's tokens."""
    finish_reason: FinishReason
    """`length` for `max_tokens` or the end of the context; else `tool_calls` if there are any, or `stop`."""
    usage: dict[str, int]
    """`prompt_tokens`, `completion_tokens` and `total_tokens`."""
    # What follows has defaults, since a pickle from an earlier version lacks it.
    reasoning: str | None = None
    """The thoughts of a chat's reply, if it had any."""
    logprobs: "list[TokenLogprob] | None" = None
    """With `logprobs=k`, `(token, logprob, top)` for each of `tokens`, from the model's own logits."""

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        """The calls of a chat's reply, each as `{id, type, function: {name, arguments}}`."""
        return []

    @classmethod
    def _create(cls, text: str, tokens: Sequence[int], finish_reason: FinishReason, n_prompt: int) -> Self:
        # The constructor stays that of `str`, which pickle and copy rely on.
        completion = cls(text)
        completion.tokens = list(tokens)
        completion.finish_reason = finish_reason
        completion.usage = {
            "prompt_tokens": n_prompt,
            "completion_tokens": len(tokens),
            "total_tokens": n_prompt + len(tokens),
        }
        return completion

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, ready to append to the messages."""
        message: dict[str, Any] = {"role": "assistant", "content": str(self)}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = deepcopy(self.tool_calls)
        return message


class Piece(str):
    """A piece of a stream that shows thoughts too. A thought is an empty piece with its text beside it."""

    reasoning = ""

    @classmethod
    def _of_thought(cls, text: str) -> Self:
        piece = cls()
        piece.reasoning = text
        return piece
