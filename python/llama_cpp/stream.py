"""A generation, read as it is made."""

import threading
from functools import partial
from typing import Self

from .completion import Completion
from .scheduling import Generation, Scheduler


def _has_news(generation: Generation, n_read: int, abandoned: threading.Event | None = None) -> bool:
    if abandoned is not None and abandoned.is_set():
        return True
    return generation.progress.n_pieces > n_read or generation.has_ended()


class Stream:
    """Pieces of text that join to the answer, for `for` or `async for`. Dropping it stops the work."""

    def __init__(self, scheduler: Scheduler, generation: Generation) -> None:
        self._generation = generation
        self._scheduler = scheduler
        self._n_read = 0
        self._result: Completion | None = None
        generation.is_watched = True
        scheduler.submit(generation.prepare())

    @property
    def result(self) -> Completion | None:
        """The whole answer once it has ended. `None` before that, and if the stream was closed first."""
        if self._result is None and self._generation.complete:
            self._result = self._generation.completion()
        return self._result

    def close(self) -> None:
        """Stop the work and end the iteration. Any thread may call it."""
        self._generation.cancelled = True

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _take(self) -> str | None:
        """The next piece, or `None` at the end. The caller has waited for one or the other."""
        generation = self._generation
        if generation.cancelled:
            return None
        if self._n_read < generation.progress.n_pieces:
            self._n_read += 1
            return generation.pieces[self._n_read - 1]
        if generation.error:
            raise generation.error
        return None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            self._scheduler.wait(partial(_has_news, self._generation, self._n_read))
        except KeyboardInterrupt:
            self.close()  # a traceback may keep the stream alive, and later calls would go on with its work
            raise
        piece = self._take()
        if piece is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        import asyncio

        # The thread only waits and the piece is taken here, so a cancelled `await` loses no text.
        while not _has_news(self._generation, self._n_read):
            abandoned = threading.Event()
            is_ready = partial(_has_news, self._generation, self._n_read, abandoned)
            try:
                await asyncio.to_thread(self._scheduler.wait, is_ready)
            finally:
                abandoned.set()  # or the thread would keep the loop from closing
        piece = self._take()
        if piece is None:
            raise StopAsyncIteration
        return piece
