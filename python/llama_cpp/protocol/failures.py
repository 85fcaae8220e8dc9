"""Errors as OpenAI reports them."""

import re
from typing import NamedTuple

from ..errors import (
    TEMPLATE_WAY_OUT,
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
# The library's messages speak to someone who writes Python, and knows where the file is.
_REWORDINGS = {
    re.escape(TEMPLATE_WAY_OUT): "The model must be opened with another, as by --chat-template-file.",
    r"(?<=raise |Raise )n_ctx|(?<=set )n_ctx": "-c",
    r"Call embed\.": "Use /v1/embeddings.",
    r"Call Model\.rerank\.": "Use /v1/rerank.",
    r"pass truncate=True": 'set "truncate": true',
    r"^'[^']*(\.gguf|:[A-Z0-9_]+)'": "The model",
}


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
    message = str(error)
    for pattern, ours in _REWORDINGS.items():
        message = re.sub(pattern, ours, message)
    if isinstance(error, ContextFullError):
        return Failure(400, message, "context_length_exceeded")
    if isinstance(error, _CALLERS_FAULTS):
        return Failure(400, message)
    if isinstance(error, MemoryError | ClosedError):
        return Failure(503, message or "Out of memory.")
    return Failure(500, message if isinstance(error, LlamaError) else f"An internal {type(error).__name__}.")
