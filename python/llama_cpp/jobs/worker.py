"""A model that works on many lines at once."""

import hashlib
import time
from collections.abc import Iterable, Iterator
from typing import Protocol

from ..gguf_file import CHAT_TEMPLATE_KEY
from ..model import Model
from ..protocol import Call, Json, failure_of, read_call
from .records import Entry, Line, Result

TURN_SECONDS = 0.25  # how long a result may wait to be handed over
MAX_HELD_BYTES = 32 << 20  # of lines that are not done


class Pool(Protocol):
    """Where a job's lines are computed."""

    def identity(self) -> Json:
        """What tells its model from another. Journals store it."""

    def run(self, lines: Iterator[Line], n_lines: int) -> Iterator[list[Result]]:
        """One result for each line, in any order. Some lists are empty."""


class Window:
    """The lines that a worker has. Twice what it computes at once, so that a free place is soon filled."""

    def __init__(self, n_parallel: int) -> None:
        self.lines: dict[int, Line] = {}
        self._n_most, self._n_bytes = 2 * n_parallel, 0

    @property
    def has_room(self) -> bool:
        return len(self.lines) < self._n_most and self._n_bytes < MAX_HELD_BYTES

    def add(self, line: Line) -> Line:
        self.lines[line.number] = line
        self._n_bytes += len(line.data)
        return line

    def remove(self, results: Iterable[Result]) -> None:
        for result in results:
            self._n_bytes -= len(self.lines.pop(result.number).data)


class Worker:
    """`defaults` are fields of a body. It computes `n_parallel` sequences at once, as `model` was told."""

    def __init__(self, model: Model, name: str, defaults: Json, n_parallel: int) -> None:
        self.model, self.n_parallel = model, n_parallel
        self._state, self._name, self._defaults = model._loaded(), name, defaults
        self._calls: dict[Call, Entry] = {}
        # A bad flag is one error, not a record for each line.
        self._state.sampling(None, {key: value for key, value in defaults.items() if key != "max_tokens"})
        self._state.schedulers()[0].limit  # noqa: B018 (it makes the context)

    def identity(self) -> Json:
        network = self._state.weights()
        template = str(self._state.file.metadata.get(CHAT_TEMPLATE_KEY, ""))
        return {
            "model": network.fingerprint,
            "model's chat template": hashlib.sha256(template.encode(errors="replace")).hexdigest(),
            "adapters": sorted(adapter.digest for adapter in network.adapters),
        }

    def exchange(self, lines: list[Line]) -> list[Result]:
        """Take on more lines, work for a moment, and give the results of those that have ended."""
        results = []
        for entry in map(Entry, lines):
            try:
                call = read_call(self._state, self._name, *entry.request(self._defaults))
                call.submit()
                self._calls[call] = entry
            except Exception as error:
                results.append(entry.failed(failure_of(error)))
        for scheduler in self._state.schedulers():
            self._work_on([call for call in self._calls if call.scheduler is scheduler])
        return results + [self._result(call) for call in list(self._calls) if call.has_ended()]

    def _work_on(self, calls: list[Call]) -> None:
        """For a turn, or until the scheduler would have places that new lines could fill."""
        deadline, n_enough = time.monotonic() + TURN_SECONDS, min(len(calls), self.n_parallel)
        if calls:
            calls[0].scheduler.wait(
                lambda: sum(call.has_ended() for call in calls) >= n_enough or time.monotonic() > deadline
            )

    def _result(self, call: Call) -> Result:
        entry = self._calls.pop(call)
        try:
            return entry.answered(call.reply())
        except Exception as error:
            return entry.failed(failure_of(error))


class LocalPool:
    """One worker, in this process."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def identity(self) -> Json:
        return self._worker.identity()

    def run(self, lines: Iterator[Line], n_lines: int) -> Iterator[list[Result]]:
        window = Window(self._worker.n_parallel)
        while True:
            new = []
            while window.has_room and (line := next(lines, None)):
                new.append(window.add(line))
            if not window.lines:
                return
            results = self._worker.exchange(new)
            window.remove(results)
            yield results
