"""OpenAI's requests and replies, as plain dicts. The server, batch jobs and `Llama` all use this."""

from .bodies import ENDPOINTS, parse_body, read_call
from .call import Call, Json, StreamedCall
from .chat import ChatCall
from .embedding import EmbeddingCall
from .failures import Failure, failure_of
from .limits import MAX_BODY_BYTES, MAX_QUEUE
from .text import Prompt, TextCall

__all__ = [
    "ENDPOINTS",
    "MAX_BODY_BYTES",
    "MAX_QUEUE",
    "Call",
    "ChatCall",
    "EmbeddingCall",
    "Failure",
    "Json",
    "Prompt",
    "StreamedCall",
    "TextCall",
    "failure_of",
    "parse_body",
    "read_call",
]
