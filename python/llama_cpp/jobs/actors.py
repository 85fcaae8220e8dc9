"""Workers on a Ray cluster. The driver knows which lines each one has, so it can give them to another."""

import math
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from ..errors import EngineError, LlamaError
from ..protocol import Failure, Json
from .records import Entry, Line, Result
from .sizing import Share
from .worker import Window, Worker

# A line that was in this many deaths runs alone. If that actor dies too, the line is the cause.
SUSPECT_DEATHS = 2
MAX_STARTS = 3  # in a row, of an actor that dies before it has its model
PATIENCE_SECONDS = 30  # without an actor, before the user is told


class BatchActor:
    def open(self, open_worker: Callable[[Share], Worker], share: Share) -> Json | str:
        """The model's identity, or what kept it from opening."""
        try:
            self._worker = open_worker(share)
        except (LlamaError, MemoryError) as error:
            return f"On the node {socket.gethostname()}: {str(error) or 'Out of memory.'}"
        return self._worker.identity()

    def exchange(self, lines: list[Line]) -> list[Result]:
        return self._worker.exchange(lines)


class _Actor:
    """The driver's side of one. It has at most one call under way."""

    def __init__(
        self, open_worker: Callable[[Share], Worker], share: Share, n_parallel: int, n_starts: int
    ) -> None:
        self.share, self.n_starts, self.window = share, n_starts, Window(n_parallel)
        remote_class: Any = ray.remote(num_cpus=share.n_cpus, num_gpus=share.n_gpus)(BatchActor)
        self.handle = remote_class.remote()
        self.call = self.handle.open.remote(open_worker, share)
        self.is_open = False


def _cause(error: RayError) -> str:
    """It opens the last line of Ray's message, after a traceback or a list of ids."""
    last = (str(error).strip() or type(error).__name__).splitlines()[-1]
    return last.partition(". ")[0].rstrip(".") + "."


class RayPool:
    """An actor for each of `shares`. They end when the driver leaves the cluster."""

    def __init__(
        self,
        open_worker: Callable[[Share], Worker],
        shares: Sequence[Share],
        n_parallel: int,
        tell: Callable[[str], None],
    ) -> None:
        self._open_worker, self._n_parallel, self._tell = open_worker, n_parallel, tell
        self._actors = [_Actor(open_worker, share, n_parallel, 1) for share in shares]
        self._identity: Json | None = None
        self._retries: deque[Line] = deque()
        self._suspects: deque[Line] = deque()
        self._deaths: Counter[int] = Counter()  # by line, for those not done
        self._patient_until = time.monotonic() + PATIENCE_SECONDS

    def identity(self) -> Json:
        while self._identity is None:
            self._collect()
        return self._identity

    def run(self, lines: Iterator[Line], n_lines: int) -> Iterator[list[Result]]:
        while n_lines:
            # Near the end, no actor takes more than its part.
            n_fair = math.ceil(n_lines / len(self._actors))
            for actor in self._actors:
                if actor.call is None:
                    new = self._fill(actor.window, lines, n_fair)
                    if actor.window.lines:
                        actor.call = actor.handle.exchange.remote(new)
            results = self._collect()
            n_lines -= len(results)
            yield results
        next(lines, None)  # the reader checks that the file ends here

    def _fill(self, window: Window, lines: Iterator[Line], n_most: int) -> list[Line]:
        if any(self._deaths[number] >= SUSPECT_DEATHS for number in window.lines):
            return []
        if self._suspects:  # a busy actor first ends what it has
            return [] if window.lines else [window.add(self._suspects.popleft())]
        new = []
        while window.has_room and len(window.lines) < n_most:
            if (line := self._retries.popleft() if self._retries else next(lines, None)) is None:
                break
            new.append(window.add(line))
        return new

    def _collect(self) -> list[Result]:
        """Wait a moment for an actor's answer or death."""
        self._watch_for_actors()
        busy = {actor.call: actor for actor in self._actors if actor.call is not None}
        ready, _ = ray.wait(list(busy), timeout=1)
        if not ready:
            return []
        actor = busy[ready[0]]
        # To the back, since `wait` prefers the first and would starve the rest.
        self._actors.remove(actor)
        try:
            answer, actor.call = ray.get(actor.call), None
        except RayError as error:
            return self._replace(actor, _cause(error))
        self._actors.append(actor)
        if not actor.is_open:
            self._admit(actor, answer)
            return []
        results: list[Result] = answer
        actor.window.remove(results)
        for result in results:
            del self._deaths[result.number]
        return results

    def _watch_for_actors(self) -> None:
        if any(actor.is_open for actor in self._actors):
            self._patient_until = time.monotonic() + PATIENCE_SECONDS
        elif time.monotonic() > self._patient_until:
            self._patient_until = math.inf
            n_cpus, n_gpus = min(actor.share for actor in self._actors)
            self._tell(
                f"No actor is ready yet. One needs a node with {n_cpus} CPU(s) and {n_gpus:g} GPU(s) free, "
                "and then opens the model. See 'ray status'."
            )

    def _admit(self, actor: _Actor, answer: Json | str) -> None:
        if isinstance(answer, str):
            raise EngineError(answer)
        if self._identity not in (None, answer):
            raise EngineError(
                "The nodes have different models under this name. Give them the same file, or a --revision."
            )
        self._identity, actor.is_open = answer, True

    def _replace(self, actor: _Actor, cause: str) -> list[Result]:
        """Gives the error record of a line that is now known to be fatal."""
        ray.kill(actor.handle)  # it may only be out of reach, and would keep its share
        if not actor.is_open and actor.n_starts == MAX_STARTS:
            raise EngineError(
                f"An actor died {MAX_STARTS} times before it had opened the model: {cause} "
                "Each node needs this package, and the memory for the model."
            )
        n_starts = 1 if actor.is_open else actor.n_starts + 1
        self._actors.append(_Actor(self._open_worker, actor.share, self._n_parallel, n_starts))
        results = []
        for number, line in actor.window.lines.items():
            self._deaths[number] += 1
            if self._deaths[number] > SUSPECT_DEATHS:
                message = (
                    f"{self._deaths.pop(number)} actors died on this line, the last with no other: {cause}"
                )
                results.append(Entry(line).failed(Failure(500, message, "worker_died")))
            else:
                (self._suspects if self._deaths[number] == SUSPECT_DEATHS else self._retries).append(line)
        if n_again := len(actor.window.lines) - len(results):
            self._tell(f"An actor was lost, so its {n_again} line(s) will run again. {cause}")
        return results
