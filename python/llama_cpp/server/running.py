"""Runs an app on a socket until a signal ends it."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from ..errors import ArgumentError
from . import exchange

_LAST_WORD_SECONDS = 10  # for the step under way to end, and the errors to be sent


def listen(host: str, port: int) -> socket.socket:
    """Before the model is opened, so that a port in use is told at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ArgumentError(
            f"Cannot listen on {host!r}, port {port}: {reason}. Choose another --host or --port."
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # its connections inherit it
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(exchange.STALL_SECONDS * 1000))
    return listener


class Server(uvicorn.Server):
    """SIGTERM and Ctrl-C close the socket, and give open requests `drain_seconds` to end."""

    def __init__(
        self, app: FastAPI, drain_seconds: float, on_ready: Callable[[], None], on_cut: Callable[[], None]
    ) -> None:
        """`on_cut` is to make the requests fail that outlast the drain."""
        super().__init__(
            uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", ws="none")
        )
        self._drain_seconds, self._on_ready, self._on_cut = drain_seconds, on_ready, on_cut

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Uvicorn would raise SIGTERM again at the end, and a supervisor would take that for a failure."""
        if sig == signal.SIGTERM:
            self.should_exit = True
        elif self.should_exit:
            self._drain_seconds = 0
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cutting = asyncio.create_task(self._cut_after_drain())
        await super().shutdown(sockets)
        cutting.cancel()

    async def _cut_after_drain(self) -> None:
        """Uvicorn's own limit would log a traceback, and tell the clients nothing."""
        started = time.monotonic()
        while time.monotonic() - started < self._drain_seconds:  # which a second Ctrl-C shortens
            await asyncio.sleep(0.1)
        if self.server_state.tasks:
            self._on_cut()
        await asyncio.sleep(_LAST_WORD_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
