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
from .prefix_cache import Prefix, PrefixCache, common_length
from .request import Request
from .speculation import Speculation
from .tally import Tally

WORTH_SHARING = 32  # a request waits for another to read this many tokens that both begin with
MAX_PASSED = 64  # requests that wait so, and that a later one may pass
# A step's tokens on a CPU while a stream waits for it. From here on, a larger step is hardly more efficient.
WATCHED_STEP = 128
MAX_IDLE_STATES = 16  # of recurrent layers; each is as large as a thousand positions or more
MAX_LOGITS_BYTES = 64 << 20  # for one request in a step, as its rows are held twice for a moment
_UNTIL_NEXT_DECODE, _AS_CHECKPOINT = 1, 2  # how long `decode` keeps a token's recurrent state


class _Stretch(NamedTuple):
    """The tokens that one request decodes in a step."""

    request: Request
    seq_id: int
    start: int
    tokens: list[int]
    n_wanted: int  # the last ones
    n_drafted: int = 0  # the last of those, which are guesses

    def kept_states(self) -> list[int]:
        """A wrong guess then costs no replay."""
        n_sure = len(self.tokens) - self.n_drafted - 1
        kept = [0] * n_sure + [_UNTIL_NEXT_DECODE] * (self.n_drafted + 1)
        for n_tokens in self.request.checkpoints:
            if 0 < n_tokens - self.start <= len(kept):
                kept[n_tokens - self.start - 1] = _AS_CHECKPOINT
        return kept


class Batcher:
    """Any thread may `submit`, but only one at a time may `step`."""

    def __init__(
        self,
        plan: Plan,
        variant: Variant,
        vocabulary: Vocabulary,
        tally: Tally,
        *,
        max_idle: int,
        n_expendable: int,
        speculation: Speculation | None,
    ) -> None:
        self.plan = plan
        self._is_recurrent = plan.native.state_bytes > 0
        self._tally = tally
        self._speculation = speculation
        on_cpu = len(plan.network.placement.backends) == 1
        self._watched_step = min(plan.n_ubatch, WATCHED_STEP) if on_cpu else plan.n_ubatch
        self._variant = variant
        self._vocabulary = vocabulary
        self._max_idle = max_idle
        self.n_reserved = 0  # more idle positions, which their user will come back for
        self._max_rows = max(1, MAX_LOGITS_BYTES // (4 * plan.native.output_width))
        self._cache = PrefixCache(plan.native, plan.n_sequences, n_expendable)
        self._waiting: deque[Request] = deque()
        self._running: dict[Request, int] = {}  # each one's sequence, oldest first
        self._set_back: Request | None = None  # did not fit, so it waits until another ends
        self._interrupted = False

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    def requests(self) -> list[Request]:
        return [*self._running, *self._waiting]

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._waiting)

    def step(self) -> None:
        """Decode the next token of every generation, and a piece of the prompts."""
        self._begin()
        if self._follow_adapters():
            self._admit()
        if self._running:
            self._tally.n_running = len(self._running)
            stretches = self._choose()
            self._run(self._with_drafts(stretches), stretches)
            self._retire()
        self._end()

    def _begin(self) -> None:
        if self._interrupted:
            self._cache.repair()
        self._interrupted = True
        self._retire()

    def _end(self) -> None:
        self._tally.n_running, self._tally.n_cached = len(self._running), self.plan.native.token_count
        self._interrupted = False

    def read_prefix(self, tokens: list[int]) -> Prefix:
        """As much of `tokens` as the cache holds. This and `write_prefix` take the place of a step."""
        self._begin()
        prefix = self._cache.read(tokens if self._follow_adapters() else [])
        self._end()
        return prefix

    def write_prefix(self, prefix: Prefix) -> None:
        """Put the rows into an idle sequence, if there is room. Else they are computed when needed."""
        self._begin()
        tokens, busy = prefix.tokens, set(self._running.values())
        if (
            self._follow_adapters()
            and len(busy) < self.plan.n_sequences
            and self._cache.longest_match(tokens, busy)[1] < len(tokens) <= self.plan.limit.n_tokens
            and self._free_room(len(tokens)) == len(tokens)
        ):
            self._cache.write(prefix, busy)
        self._end()

    def _unread(self, request: Request) -> int:
        return request.length - self._cache.length(self._running[request])

    def _retire(self) -> None:
        ended = [request for request in self._running if request.has_ended()]
        if not ended:
            return
        self._set_back = None
        for request in ended:
            self._pass_on(request)
            latest = self._running.pop(request)
            self._cache.touch(latest)
        # The sequence that ended last is spared whatever its length: a chat's next turn goes on from it.
        spared = {latest, *self._running.values()}
        allowed = self._max_idle + self.n_reserved + sum(map(self._cache.length, spared))
        while (excess := self.plan.native.token_count - allowed) > 0 and self._cache.trim(excess, spared):
            pass
        if self._is_recurrent:
            allowed = MAX_IDLE_STATES + sum(len(self.plan.native.seq_states(seq_id)) for seq_id in spared)
            while self.plan.native.state_count > allowed and self._cache.trim(self.plan.n_ctx, spared):
                pass

    def _pass_on(self, request: Request) -> None:
        if request.successor:
            self.submit(request.successor)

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
        place = 0
        while place < min(len(self._waiting), MAX_PASSED):
            request = self._waiting[place]
            if request in self._running:
                del self._waiting[place]
            elif request.has_ended():
                self._pass_on(request)
                del self._waiting[place]
            elif self._running and (len(self._running) == self.plan.n_sequences or request is self._set_back):
                return
            elif self._is_being_read(request):
                place += 1
            else:
                self._start(request)
                del self._waiting[place]
                # Room for all the prompts, so that none is read only to be set back.
                n_unread = sum(map(self._unread, self._running))
                if self._free_room(n_unread) < n_unread and self._set_youngest_back():
                    return

    def _start(self, request: Request) -> None:
        prefix = request.tokens[: request.first_wanted]
        n_common = self._cache.branch_point(prefix) if self._is_recurrent else 0
        seq_id = self._cache.claim(prefix, set(self._running.values()))
        # It must read again what it has in common, so the next one that branches there need not.
        if n_common >= self._cache.length(seq_id) + WORTH_SHARING:
            request.checkpoints.add(n_common)
        self._running[request] = seq_id
        if request.n_reused is None:
            request.n_reused = self._cache.length(seq_id)
            self._tally.n_reused += request.n_reused

    def _is_being_read(self, request: Request) -> bool:
        """Whether a running request is about to read what this one could then share."""
        for other, seq_id in self._running.items():
            end = self._cache.length(seq_id) + WORTH_SHARING
            if end <= min(other.length, request.first_wanted) and other.tokens[:end] == request.tokens[:end]:
                if self._is_recurrent:
                    other.checkpoints.add(common_length(other.tokens, request.tokens[: request.first_wanted]))
                return True
        return False

    def _free_room(self, n_positions: int) -> int:
        """Trim idle sequences until that many more fit. Returns how many do."""
        busy = set(self._running.values())
        while (shortfall := self.plan.native.token_count + n_positions - self.plan.n_ctx) > 0:
            if not self._cache.trim(shortfall, busy):
                return n_positions - shortfall
        return n_positions

    def _set_youngest_back(self) -> bool:
        """Its sequence becomes idle. What is trimmed from it is read again later, to the same logits."""
        if len(self._running) == 1:
            return False
        request = self._set_back = next(reversed(self._running))
        self._waiting.appendleft(request)
        del self._running[request]
        self._tally.n_set_back += 1
        return True

    def _choose(self) -> list[_Stretch]:
        unread = {request: self._unread(request) for request in self._running}
        counts = dict.fromkeys(unread, 1)
        if readers := [request for request, n_unread in unread.items() if n_unread > 1]:
            # The oldest prompt gets half the room, so it always ends. The rest goes to the shortest first,
            # so that a quick question does not wait for a book.
            is_awaited = any(request.is_watched and unread[request] == 1 for request in unread)
            size = self._watched_step if is_awaited else self.plan.n_ubatch
            room = max(size - (len(unread) - len(readers)), (size + 1) // 2)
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

    def _with_drafts(self, stretches: list[_Stretch]) -> list[_Stretch]:
        """Guesses get what room is left in the step and in the cache, so they never set a request back."""
        if self._speculation is None:
            return stretches
        n_tokens = sum(len(stretch.tokens) for stretch in stretches)
        size = min(self._speculation.step_size, self.plan.n_ubatch)
        room = self._free_room(size) - n_tokens if n_tokens < size else 0
        drafts = self._speculation.draft(
            [stretch.request for stretch in stretches if len(stretch.tokens) == stretch.n_wanted == 1], room
        )
        return [
            _Stretch(request, seq_id, start, tokens + draft, n_wanted + len(draft), len(draft))
            for request, seq_id, start, tokens, n_wanted, _ in stretches
            for draft in [drafts.get(request, [])]
        ]

    def _run(self, stretches: list[_Stretch], without_drafts: list[_Stretch]) -> None:
        try:
            logits = self._decode(stretches)
        except (LlamaError, MemoryError) as error:
            if stretches == without_drafts:
                self._give_way(error, sum(len(stretch.tokens) for stretch in stretches))
            else:  # guesses take pages and states, which may be all that is lacking
                self._run(without_drafts, without_drafts)
            return
        row = 0
        for stretch in stretches:
            request, seq_id, _, tokens, n_wanted, n_drafted = stretch
            n_wrong = n_drafted
            if n_wanted and not request.has_ended():
                try:
                    n_wrong -= self._deliver(stretch, logits[row : row + n_wanted])
                except request.own_errors as error:
                    request.error = error.with_traceback(None)  # its frames would keep the cache alive
            row += n_wanted
            # Only now, so that a token whose logits were lost counts as unread.
            self._cache.extend(seq_id, tokens[: len(tokens) - n_wrong])
            if n_wrong:
                self._cache.drop_unrecorded(seq_id)
            self._tally.n_computed += len(tokens)

    def _deliver(self, stretch: _Stretch, logits: NDArray[np.float32]) -> int:
        """Give the request its rows, up to the first wrong guess. Returns how many guesses were right."""
        request, n_drafted, n_right = stretch.request, stretch.n_drafted, 0
        length, n_sure = request.length, len(logits) - n_drafted
        request.accept(logits[:n_sure], self._vocabulary)
        if self._speculation and n_drafted:
            for guess, row in zip(stretch.tokens[-n_drafted:], logits[n_sure:], strict=True):
                if request.has_ended() or request.tokens[request.length - 1] != guess:
                    break
                request.accept(row[None], self._vocabulary)
                n_right += 1
            self._speculation.learn(request, n_drafted, n_right)
            self._tally.n_drafted += n_drafted
            self._tally.n_guessed += n_right
        self._tally.n_generated += request.length - length
        return n_right

    def _decode(self, stretches: list[_Stretch]) -> NDArray[np.float32]:
        tokens: list[int] = []
        positions: list[int] = []
        seq_ids: list[int] = []
        wanted: list[bool] = []
        for _, seq_id, start, stretch, n_wanted, _ in stretches:
            tokens += stretch
            positions += range(start, start + len(stretch))
            seq_ids += [seq_id] * len(stretch)
            wanted += [False] * (len(stretch) - n_wanted) + [True] * n_wanted
        table = np.array([tokens, positions, [1] * len(tokens), seq_ids], np.int32)
        kept = [each for stretch in stretches for each in stretch.kept_states()] if self._is_recurrent else []
        return self.plan.native.decode(table[0], table[1], table[2], table[3], np.array(wanted), kept=kept)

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
