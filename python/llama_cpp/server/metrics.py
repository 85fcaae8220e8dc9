"""What `/metrics` shows. docs/server.md explains each figure."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..scheduling import Scheduler

_PREFIX = "llama_cpp_"
_SECONDS = [0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000]
# The name, the field of `Tally`, and the help.
_COUNTERS = [
    ("computed_tokens", "n_computed", "Tokens that went through the model."),
    ("reused_tokens", "n_reused", "Prompt tokens that the cache held."),
    ("generated_tokens", "n_generated", "Tokens that were drawn."),
    ("drafted_tokens", "n_drafted", "Guesses of speculative decoding."),
    ("accepted_tokens", "n_guessed", "Guesses that were right."),
    ("pauses", "n_set_back", "Times that a sequence had to wait for room in the cache."),
]


class _Schedulers(Collector):
    def __init__(self, schedulers: Collection[Scheduler], count_open: Callable[[], int]) -> None:
        self._schedulers, self._count_open = schedulers, count_open

    def _total(self, field: str) -> int:
        return sum(getattr(scheduler.tally, field) for scheduler in self._schedulers)

    def collect(self) -> Iterator[Metric]:
        for name, field, meaning in _COUNTERS:
            yield CounterMetricFamily(_PREFIX + name, meaning, self._total(field))
        n_running = self._total("n_running")
        n_waiting = max(0, sum(scheduler.n_unended for scheduler in self._schedulers) - n_running)
        for name, meaning, value in [
            ("open_requests", "HTTP requests that hold a place in the queue.", self._count_open()),
            ("running_sequences", "Sequences that are being computed.", n_running),
            ("waiting_sequences", "Sequences that wait for a slot or for room in the cache.", n_waiting),
            ("cached_tokens", "Positions in the cache.", self._total("n_cached")),
        ]:
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)


class Metrics:
    def __init__(self, schedulers: Collection[Scheduler], count_open: Callable[[], int]) -> None:
        registry = self._registry = CollectorRegistry()  # of its own, as a process may serve several models
        registry.register(_Schedulers(schedulers, count_open))
        ProcessCollector(registry=registry)
        self._requests = Counter(
            f"{_PREFIX}requests", "Requests that have ended.", ["path", "status"], registry=registry
        )
        self._seconds = Histogram(
            f"{_PREFIX}request_seconds", "How long they took.", ["path"], registry=registry, buckets=_SECONDS
        )

    def count(self, path: str, status: int) -> None:
        self._requests.labels(path, status).inc()

    def timing(self, path: str) -> AbstractContextManager[object]:
        return self._seconds.labels(path).time()

    def text(self) -> bytes:
        return generate_latest(self._registry)
