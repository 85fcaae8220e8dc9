"""Errors as OpenAI reports them."""

from typing import NamedTuple

from ..errors import (
    ArgumentError,
    ArgumentTypeError,
    ChatTemplateError,
    ClosedError,
    ContextFullError,
    GrammarError,
    LlamaError,
    UnsupportedError,
)
from .call import Json

_CALLERS_FAULTS = (ArgumentError, ArgumentTypeError, ChatTemplateError, GrammarError, UnsupportedError)


class Failure(NamedTuple):
    status: int  # HTTP's
    message: str
    code: str | None = None

    @property
    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}


def failure_of(error: Exception) -> Failure:
    if isinstance(error, ContextFullError):
        return Failure(400, str(error), "context_length_exceeded")
    if isinstance(error, _CALLERS_FAULTS):
        return Failure(400, str(error))
    if isinstance(error, MemoryError | ClosedError):
        return Failure(503, str(error) or "Out of memory.")
    return Failure(
        500, str(error) if isinstance(error, LlamaError) else f"An internal {type(error).__name__}."
    )
