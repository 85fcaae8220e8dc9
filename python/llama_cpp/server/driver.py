"""A thread that runs a scheduler's steps for an event loop, whose tasks only wait."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from ..protocol import Call
from ..scheduling import Scheduler


class Driver:
    """The thread lives for as long as there is work, so an idle server has none to stop or to fork."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._is_running = False

    async def wait(self, is_ready: Callable[[], bool]) -> None:
        """`is_ready` is called from the thread, and must hold once its call has ended."""
        future = asyncio.get_running_loop().create_future()
        try:
            with self._lock:
                self._waiters[future] = is_ready
            self.wake()
            await future
        finally:
            with self._lock:
                self._waiters.pop(future, None)

    def wake(self) -> None:
        """See to requests that were submitted or cancelled."""
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name="llama_cpp.driver").start()
                self._is_running = True

    def drop(self, call: Call) -> None:
        call.cancel()
        if not self._scheduler.is_idle:
            self.wake()

    def _ready(self) -> list[asyncio.Future[None]]:
        with self._lock:
            return [future for future, is_ready in self._waiters.items() if is_ready()]

    def _run(self) -> None:
        while True:
            try:
                self._scheduler.wait(lambda: self._scheduler.is_idle or bool(self._ready()))
                self._scheduler.check_open()
                self._tell(self._ready(), None)
            except Exception as error:  # the model was closed, or a step has a fault
                self._scheduler.fail_all(error)
                self._tell(list(self._waiters), error)
            with self._lock:
                if self._scheduler.is_idle and not self._waiters:
                    self._is_running = False
                    return

    def _tell(self, futures: list[asyncio.Future[None]], error: Exception | None) -> None:
        with self._lock:
            for future in futures:
                self._waiters.pop(future, None)
        for future in futures:
            with suppress(RuntimeError):  # its loop has closed
                future.get_loop().call_soon_threadsafe(_settle, future, error)


def _settle(future: asyncio.Future[None], error: Exception | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(None)
