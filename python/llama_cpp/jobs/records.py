"""What a line asks for, and the record that answers it."""

import json
import uuid
from typing import NamedTuple

from .. import arguments
from ..errors import ArgumentError, UnsupportedError
from ..protocol import ENDPOINTS, Failure, Json, parse_body

PLAIN_TEXT_TOKENS = 256  # as in `generate`

_PLAIN_URLS = {
    "prompt": "/v1/completions",
    "messages": "/v1/chat/completions",
    "input": "/v1/embeddings",
    "query": "/v1/rerank",
}
_LABELS = ("id", "custom_id")
_FORMS = {"grammar", "json_schema", "response_format"}


class Line(NamedTuple):
    number: int  # from 1, without the blank ones
    data: bytes
    fault: str | None = None  # what only the file's reader can know
    among_openai: bool = False  # gives the shape of the record, if the line itself cannot


class Result(NamedTuple):
    number: int
    has_failed: bool
    record: bytes  # JSON on one line
    is_doubtful: bool = False  # the failure may be the machine's, and not the line's


def _encoded(value: object) -> bytes:
    # Half of a surrogate pair comes out as JSON's own escape for it.
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace")


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Entry:
    """A parsed line. Any line makes one, so that a bad line's record has what labels could be read."""

    def __init__(self, line: Line) -> None:
        self.number, self._fault = line.number, line.fault
        self._fields: Json = {}
        self.labels: Json = {}
        try:
            text = line.data.decode()
        except UnicodeDecodeError as error:
            self._fault = self._fault or f"Byte {error.start + 1} is not UTF-8. Save the file as UTF-8."
            text = line.data.decode(errors="replace")
        try:
            self._fields = _given(parse_body(text))
            self.labels = self._read_labels()
        except (ValueError, TypeError) as error:
            self._fault = self._fault or str(error)
        self._plain_keys = [key for key in _PLAIN_URLS if key in self._fields]
        has_envelope = bool(self._fields.keys() & {"url", "body"})
        if "query" in self._plain_keys and (len(self._plain_keys) > 1 or has_envelope):
            self._plain_keys.remove("query")  # beside another request, it is a column of the user's own
        self.is_recognised = bool(self._plain_keys) or has_envelope
        self.is_openai = not self._plain_keys if self.is_recognised else line.among_openai

    def _read_labels(self) -> Json:
        labels = {name: self._fields[name] for name in _LABELS if name in self._fields}
        try:
            _encoded(labels)
        except (ValueError, RecursionError):
            raise ArgumentError("id and custom_id cannot hold NaN, an infinity or deep nesting.") from None
        return labels

    def request(self, defaults: Json) -> tuple[str, Json]:
        """The URL and the body, which has `defaults` for the fields that it lacks."""
        if self._fault:
            raise ArgumentError(self._fault)
        if not self.is_recognised:
            raise ArgumentError(
                "A line needs 'prompt', 'messages', 'input' or 'query', or else 'url' and 'body'."
            )
        url, body = self._openai_request() if self.is_openai else self._plain_request()
        if body.get("stream") is True:
            raise UnsupportedError("A batch cannot stream. Leave out 'stream'.")
        if body.keys() & _FORMS:
            defaults = {name: value for name, value in defaults.items() if name not in _FORMS}
        if self._plain_keys == ["prompt"]:
            defaults = {"max_tokens": PLAIN_TEXT_TOKENS} | defaults
        return url, defaults | body

    def _plain_request(self) -> tuple[str, Json]:
        if len(self._plain_keys) > 1:
            raise ArgumentError(f"The line has {' and '.join(map(repr, self._plain_keys))}. Keep one.")
        return _PLAIN_URLS[self._plain_keys[0]], self._fields

    def _openai_request(self) -> tuple[str, Json]:
        method, url, body = (self._fields.get(name) for name in ("method", "url", "body"))
        if method not in (None, "POST", "post"):
            raise ArgumentError(f"method must be 'POST', not {method!r:.40}.")
        if not isinstance(url, str) or url not in ENDPOINTS:
            raise ArgumentError(f"url must be one of {', '.join(ENDPOINTS)}, not {url!r:.80}.")
        if not isinstance(body, dict):
            raise arguments.wrong_type("body", body, "an object")
        return url, _given(body)

    def answered(self, reply: Json) -> Result:
        fields = self._response(200, reply) if self.is_openai else self.labels | self._plain(reply)
        return Result(self.number, False, _encoded({"line": self.number, **fields, "error": None}))

    def failed(self, failure: Failure) -> Result:
        fields = self._response(failure.status, failure.body) if self.is_openai else self.labels
        error = {"code": failure.code or failure.body["error"]["type"], "message": failure.message}
        return Result(
            self.number,
            True,
            _encoded({"line": self.number, **fields, "error": error}),
            failure.status >= 500,
        )

    def _response(self, status: int, body: Json) -> Json:
        name = uuid.uuid4().hex
        return {
            "id": f"batch_req_{name}",
            "custom_id": self.labels.get("custom_id"),
            "response": {"status_code": status, "request_id": f"req_{name}", "body": body},
        }

    def _plain(self, reply: Json) -> Json:
        if "results" in reply:
            fields = {"results": reply["results"]}
        elif "data" in reply:
            vectors = [each["embedding"] for each in reply["data"]]
            is_list = arguments.is_many(self._fields["input"])
            fields = {"embeddings": vectors} if is_list else {"embedding": vectors[0]}
        else:
            choices = [_plain_choice(choice) for choice in reply["choices"]]
            has_several = len(choices) != 1 or arguments.is_many(self._fields.get("prompt"))
            fields = {"choices": choices} if has_several else choices[0]
        return fields | {"usage": reply["usage"]}


def _plain_choice(choice: Json) -> Json:
    message = choice.get("message", {})
    extras = {name: message.get(name) for name in ("reasoning_content", "tool_calls")}
    return {
        "text": choice.get("text") or message.get("content") or "",
        **_given(extras | {"logprobs": choice["logprobs"]}),
        "finish_reason": choice["finish_reason"],
    }
