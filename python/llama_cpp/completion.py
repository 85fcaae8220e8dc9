"""What a generation gives."""

from collections.abc import Sequence
from typing import Any, Literal, Self

FinishReason = Literal["stop", "length"]
TokenLogprobs = tuple[int, float, list[tuple[int, float]]]


class Completion(str):
    """The generated text, with how it came about."""

    tokens: list[int]
    """Every token that was drawn, with the end token or the stop string's tokens."""
    finish_reason: FinishReason
    """`stop` for an end token or a stop string; `length` for `max_tokens` or the end of the context."""
    usage: dict[str, int]
    """`prompt_tokens`, `completion_tokens` and `total_tokens`."""
    logprobs: list[TokenLogprobs] | None = None
    """With `logprobs=k`, `(token, logprob, top)` for each of `tokens`, from the model's own logits."""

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
        return {"role": "assistant", "content": str(self)}
