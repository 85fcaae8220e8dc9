"""One step of the scheduler: which requests run, which tokens they decode, and who gives way.

A step may be interrupted between any two lines. Each change is therefore made in an order that leaves a
usable state half way, and the step after an interrupted one only has to repair the cache.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ContextFullError, LlamaError
from ..plan import Plan
from ..tokenizer import Vocabulary
from ..variant import Variant
from .prefix_cache import PrefixCache
from .request import Request

WORTH_SHARING = 32  # a request waits for another to read this many tokens that both begin with
MAX_LOGITS_BYTES = 64 << 20  # for one request in a step, as its rows are held twice for a moment


class _Stretch(NamedTuple):
    """The tokens that one request decodes in a step."""

    request: Request
    seq_id: int
    start: int
    tokens: list[int]
    n_wanted: int  # the last ones


class Batcher:
    """Any thread may `submit`, but only one at a time may `step`."""

    def __init__(self, plan: Plan, variant: Variant, vocabulary: Vocabulary, max_idle: int) -> None:
        self.plan = plan
        self._variant = variant
        self._vocabulary = vocabulary
        self._max_idle = max_idle
        self._max_rows = max(1, MAX_LOGITS_BYTES // (4 * plan.native.output_width))
        self._cache = PrefixCache(plan.native, plan.n_sequences)
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, int] = {}  # each one's sequence, oldest first
        self._set_back: Request | None = None  # did not fit, so it waits until another ends
        self._interrupted = False

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def requests(self) -> list[Request]:
        return [*self._running, *self._waiting]

    def step(self) -> None:
        """Decode the next token of every generation, and a piece of the prompts."""
        if self._interrupted:
            self._cache.repair()
        self._interrupted = True
        self._retire()
        if self._follow_adapters():
            self._admit()
        if self._running:
            self._run(self._choose())
            self._retire()
        self._interrupted = False

    def _unread(self, request: Request) -> int:
        return request.length - self._cache.length(self._running[request])

    def _retire(self) -> None:
        ended = [request for request in self._running if request.has_ended()]
        if not ended:
            return
        self._set_back = None
        for request in ended:
            latest = self._running.pop(request)
            self._cache.touch(latest)
        # The sequence that ended last is spared whatever its length: a chat's next turn goes on from it.
        spared = {latest, *self._running.values()}
        allowed = self._max_idle + sum(map(self._cache.length, spared))
        while (excess := self.plan.native.token_count - allowed) > 0 and self._cache.trim(excess, spared):
            pass

    def _follow_adapters(self) -> bool:
        """Whether the plan has the model's adapters. Requests that began without one also end without it."""
        adapters = tuple(self.plan.network.adapters)
        if adapters == self._variant.adapters:
            return True
        if self._running:
            return False
        while self._cache.trim(self.plan.n_ctx, ()):
            pass
        variant = self._variant._replace(adapters=adapters)
        self.plan.use(variant)
        self._variant = variant
        return True

    def _admit(self) -> None:
        while self._waiting:
            request = self._waiting[0]
            if request.has_ended() or request in self._running:
                self._waiting.popleft()
                continue
            if self._running and (
                len(self._running) == self.plan.n_sequences
                or request is self._set_back
                or self._is_being_read(request)
            ):
                return
            busy = set(self._running.values())
            self._running[request] = self._cache.claim(request.tokens[: request.first_wanted], busy)
            self._waiting.popleft()
            # Room for all the prompts, so that none is read only to be set back.
            self._make_room(sum(map(self._unread, self._running)))

    def _is_being_read(self, request: Request) -> bool:
        """Whether a running request is about to read what this one could then share."""
        for other, seq_id in self._running.items():
            end = self._cache.length(seq_id) + WORTH_SHARING
            if end <= min(other.length, request.first_wanted) and other.tokens[:end] == request.tokens[:end]:
                return True
        return False

    def _make_room(self, n_positions: int) -> None:
        busy = set(self._running.values())
        while (shortfall := self.plan.native.token_count + n_positions - self.plan.n_ctx) > 0:
            if not self._cache.trim(shortfall, busy):
                self._set_youngest_back()
                return

    def _set_youngest_back(self) -> bool:
        """Its sequence becomes idle. What is trimmed from it is read again later, to the same logits."""
        if len(self._running) == 1:
            return False
        request = self._set_back = next(reversed(self._running))
        self._waiting.appendleft(request)
        del self._running[request]
        return True

    def _choose(self) -> list[_Stretch]:
        unread = {request: self._unread(request) for request in self._running}
        counts = dict.fromkeys(unread, 1)
        if readers := [request for request, n_unread in unread.items() if n_unread > 1]:
            # The oldest prompt gets half the room, so it always ends. The rest goes to the shortest first,
            # so that a quick question does not wait for a book.
            n_ubatch = self.plan.n_ubatch
            room = max(n_ubatch - (len(unread) - len(readers)), (n_ubatch + 1) // 2)
            counts.update(dict.fromkeys(readers, 0))
            counts[readers[0]] = min(unread[readers[0]], (room + 1) // 2)
            room -= counts[readers[0]]
            for request in sorted(readers, key=unread.__getitem__):
                more = min(unread[request] - counts[request], room)
                counts[request] += more
                room -= more
        return [self._stretch(request, n_tokens) for request, n_tokens in counts.items() if n_tokens]

    def _stretch(self, request: Request, n_tokens: int) -> _Stretch:
        seq_id = self._running[request]
        start = self._cache.length(seq_id)
        end = min(start + n_tokens, request.first_wanted + self._max_rows)
        return _Stretch(request, seq_id, start, request.tokens[start:end], max(0, end - request.first_wanted))

    def _run(self, stretches: list[_Stretch]) -> None:
        try:
            logits = self._decode(stretches)
        except (LlamaError, MemoryError) as error:
            self._give_way(error, sum(len(stretch.tokens) for stretch in stretches))
            return
        row = 0
        for request, seq_id, _, tokens, n_wanted in stretches:
            if n_wanted:
                try:
                    request.accept(logits[row : row + n_wanted], self._vocabulary)
                except (LlamaError, MemoryError) as error:
                    request.error = error.with_traceback(None)  # its frames would keep the cache alive
                row += n_wanted
            # Only now, so that a token whose logits were lost counts as unread.
            self._cache.extend(seq_id, tokens)

    def _decode(self, stretches: list[_Stretch]) -> NDArray[np.float32]:
        tokens: list[int] = []
        positions: list[int] = []
        seq_ids: list[int] = []
        wanted: list[bool] = []
        for _, seq_id, start, stretch, n_wanted in stretches:
            tokens += stretch
            positions += range(start, start + len(stretch))
            seq_ids += [seq_id] * len(stretch)
            wanted += [False] * (len(stretch) - n_wanted) + [True] * n_wanted
        table = np.array([tokens, positions, [1] * len(tokens), seq_ids], np.int32)
        return self.plan.native.decode(table[0], table[1], table[2], table[3], np.array(wanted))

    def _give_way(self, error: Exception, n_tokens: int) -> None:
        """After a failed decode the next step tries with less. Only a request that fails alone is failed."""
        busy = set(self._running.values())
        if isinstance(error, ContextFullError):
            if self._cache.trim(self.plan.native.token_count + n_tokens - self.plan.n_ctx, busy):
                return
        elif isinstance(error, MemoryError) and self._cache.trim(self.plan.n_ctx, busy):
            return
        if not self._set_youngest_back():
            (request,) = self._running
            request.error = error.with_traceback(None)
