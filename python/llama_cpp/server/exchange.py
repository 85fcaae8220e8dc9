"""One request to a model, from its first byte to its last."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..loaded import Loaded
from ..protocol import Call, Failure, Json, StreamedCall, failure_of, parse_body, read_call
from ..scheduling import Scheduler
from .driver import Driver
from .metrics import Metrics

STALL_SECONDS = 60  # or a client that neither sends nor reads would keep its place in the queue
LARGE_BODY_BYTES = 256 << 10  # tokenizing takes hundreds of times that, so such bodies are read in turn
CLIENT_LEFT = 499  # as nginx logs it

_log = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def _encoded(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def failure_response(failure: Failure, headers: Mapping[str, str] | None = None) -> Response:
    headers = {"Retry-After": "1"} if failure.status == 429 else headers
    return Response(_encoded(failure.body), failure.status, headers, "application/json")


@dataclass
class Service:
    """What all exchanges share. Only the event loop changes it."""

    state: Loaded
    name: str
    max_body_bytes: int
    max_queue: int
    drivers: dict[Scheduler, Driver]
    metrics: Metrics
    n_open: int = 0
    large_bodies: asyncio.Lock = field(default_factory=asyncio.Lock)


class Exchange(Response):
    """It is the response, since that alone lasts until the client has all of a stream, or has left."""

    def __init__(self, service: Service, path: str) -> None:
        super().__init__()
        self._service, self._path = service, path
        self._call: Call | None = None
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        service.n_open += 1
        self.status_code = CLIENT_LEFT
        try:
            with service.metrics.timing(self._path):
                await self._serve(Request(scope, receive), send)
        finally:
            service.n_open -= 1
            service.metrics.count(self._path, self.status_code)
            if self._call:
                service.drivers[self._call.scheduler].drop(self._call)

    async def _serve(self, request: Request, send: Send) -> None:
        try:
            if self._service.n_open > self._service.max_queue:
                message = f"The server has its limit of {self._service.max_queue} open requests. Try again."
                raise Refusal(Failure(429, message, "queue_full"))
            data = await self._read_body(request)
            async with self._service.large_bodies if len(data) > LARGE_BODY_BYTES else nullcontext():
                call = self._call = await run_in_threadpool(self._prepare, data)
            del data
            reply = await _while_connected(self._answer(call, send), request.receive)
        except ClientDisconnect:  # middleware still waits for the end of a response
            if self._has_begun:
                await _send_events(send, [], is_last=True)
            else:
                await Response(status_code=CLIENT_LEFT)(request.scope, request.receive, send)
        except Exception as error:
            failure = error.failure if isinstance(error, Refusal) else failure_of(error)
            if failure.status == 500:
                _log.exception("A request to %s failed.", self._path)
            self.status_code = failure.status
            if self._has_begun:
                await _send_events(send, [_encoded(failure.body)], is_last=True)
            else:
                await failure_response(failure)(request.scope, request.receive, send)
        else:
            self.status_code = 200
            if reply:
                await reply(request.scope, request.receive, send)
            else:
                await _send_events(send, [b"[DONE]"], is_last=True)

    async def _read_body(self, request: Request) -> bytes:
        most = self._service.max_body_bytes
        too_large = Refusal(
            Failure(413, f"The body is over the limit of {most:,} bytes.", "request_too_large")
        )
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        data = bytearray()
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for part in request.stream():
                    data += part
                    if len(data) > most:
                        raise too_large
        except TimeoutError:
            raise Refusal(Failure(408, f"The body did not arrive within {STALL_SECONDS} seconds.")) from None
        return bytes(data)

    def _prepare(self, data: bytes) -> Call:
        call = read_call(self._service.state, self._service.name, self._path, parse_body(data))
        if isinstance(call, StreamedCall):
            call.tells_cached_tokens = True
        return call

    async def _answer(self, call: Call, send: Send) -> Response | None:
        """`None` if it has sent the chunks of a stream."""
        driver = self._service.drivers[call.scheduler]
        call.submit()
        if isinstance(call, StreamedCall) and call.streams:
            await self._stream(call, driver, send)
            return None
        await driver.wait(call.has_ended)
        body = await run_in_threadpool(lambda: _encoded(call.reply()))
        return Response(body, media_type="application/json")

    async def _stream(self, call: StreamedCall, driver: Driver, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
        ]

        def take() -> list[bytes]:
            return [_encoded(chunk) for chunk in call.take_chunks()]

        self._has_begun = True
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while not call.is_sent:
            await driver.wait(call.has_news)
            await _send_events(
                send, await run_in_threadpool(take) if call.is_bulky else take(), is_last=False
            )


async def _send_events(send: Send, events: list[bytes], *, is_last: bool) -> None:
    body = b"".join(b"data: " + event + b"\n\n" for event in events)
    await send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def _while_connected(work: Awaitable[Response | None], receive: Receive) -> Response | None:
    """Await `work`, but give it up when the client leaves."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(departure())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
