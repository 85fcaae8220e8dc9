"""The one loop behind `eval`, `generate`, `chat` and the streams.

There is no background thread. A caller that needs progress takes the lock and runs steps for all requests.
The other callers sleep until a step gives them what they wait for, or until it is their turn to drive.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from .. import forking
from ..constants import PoolingType
from ..errors import ClosedError, EngineError
from ..network import Network
from ..params import ContextParams
from ..plan import Limit, Plan
from ..tokenizer import Vocabulary
from ..variant import Variant
from .batcher import Batcher
from .encoding import EncoderBatcher
from .request import Request
from .speculation import Speculation
from .tally import Tally

_Result = TypeVar("_Result")

DEFAULT_SEQUENCES = 64
MAX_IDLE_POSITIONS = 8192  # kept for their prefixes when n_ctx sets no bound
_RECHECK_SECONDS = 0.25  # in case Ctrl-C stopped a driver before it had woken the sleepers


class Scheduler:
    """With `embeds`, its requests get each token's embedding in place of its logits.

    A prompt may cost an idle sequence its last `n_expendable` tokens, rather than start another.
    """

    def __init__(
        self,
        network: Network,
        vocabulary: Vocabulary,
        params: ContextParams,
        *,
        embeds: bool = False,
        speculation: Speculation | None = None,
        n_expendable: int = 1,
    ) -> None:
        self.tally = Tally()
        self._speculation, self._n_expendable = speculation, n_expendable
        self._variant = Variant(gives="hidden" if embeds else "logits")
        self._source: tuple[Network, Vocabulary] | None = (network, vocabulary)
        self._params = params
        self._reset()
        forking.watch(self)

    def _reset(self) -> None:
        self._batcher: Batcher | EncoderBatcher | None = None
        self._opening = threading.RLock()
        self._driving = threading.RLock()
        self._sleepers: dict[int, tuple[SimpleQueue[None], Callable[[], bool]]] = {}  # by thread

    def _after_fork(self) -> None:
        # Another thread may have been half way through a decode, so the child starts with a new context.
        for request in self._batcher.requests() if self._batcher else ():
            if not request.has_ended():
                request.error = EngineError("The process forked during this generation. Start it again.")
        self._reset()

    def close(self) -> None:
        """A step in flight keeps the context until it ends."""
        with self._opening:
            self._source = self._batcher = self._speculation = None

    def _open(self) -> Batcher | EncoderBatcher:
        if batcher := self._batcher:
            return batcher
        with self._opening:
            self.check_open()
            if self._source and self._batcher is None:
                network, vocabulary = self._source
                params = self._params
                n_sequences = params.n_seq_max if params.n_seq_max > 1 else DEFAULT_SEQUENCES
                plan = Plan(network, params, n_sequences, self._variant)
                # Texts to embed seldom go on from earlier ones.
                max_idle = 0 if self._variant.gives == "hidden" else params.n_ctx or MAX_IDLE_POSITIONS
                if network.is_causal:
                    self._batcher = Batcher(
                        plan,
                        self._variant,
                        vocabulary,
                        self.tally,
                        max_idle=max_idle,
                        n_expendable=self._n_expendable,
                        speculation=self._speculation,
                    )
                else:
                    self._batcher = EncoderBatcher(plan, self._variant, vocabulary)
            assert self._batcher
            return self._batcher

    @property
    def limit(self) -> Limit:
        return self._open().plan.limit

    @property
    def step_tokens(self) -> int:
        """How many tokens to put in a step."""
        return min(self._params.n_ubatch, self._params.n_batch, self._open().plan.n_ctx)

    @property
    def pooling_type(self) -> PoolingType:
        return self._open().plan.pooling_type

    @property
    def is_idle(self) -> bool:
        """Whether a step would find nothing to do, not even an ended request to retire."""
        return (batcher := self._batcher) is None or batcher.is_idle

    @property
    def n_unended(self) -> int:
        batcher = self._batcher
        return sum(not request.has_ended() for request in batcher.requests()) if batcher else 0

    def check_open(self) -> None:
        if self._source is None:
            raise ClosedError("The model is closed.")

    def fail_all(self, error: Exception) -> None:
        """End every request, and start again with a new context."""
        with self._driving, self._opening:
            batcher, self._batcher = self._batcher, None
            self.tally.n_running = self.tally.n_cached = 0
        for request in batcher.requests() if batcher else ():
            if not request.has_ended():
                request.error = error

    def between_steps(self, action: Callable[[Batcher], _Result]) -> _Result:
        """Call `action` while no step runs. Another thread's call may keep it waiting until that ends."""
        self._refuse_reentry()
        try:
            with self._driving:
                batcher = self._open()
                assert isinstance(batcher, Batcher)
                return action(batcher)
        finally:
            self._wake(everyone=True)

    def _refuse_reentry(self) -> None:
        if threading.get_ident() in self._sleepers:
            raise EngineError(
                "A signal handler, finalizer or callback cannot run the model whose call it interrupted."
            )

    def submit(self, request: Request) -> None:
        """From now on every step works on it, until it ends or is cancelled."""
        self._open().submit(request)

    def submit_in_turns(self, requests: Sequence[Request]) -> None:
        """They take at most half of the sequences, and the rest of them do not stand before later callers."""
        n_at_once = max(1, self._open().plan.n_sequences // 2)
        for request, successor in zip(requests, requests[n_at_once:], strict=False):
            request.successor = successor
        for request in requests[:n_at_once]:
            self.submit(request)

    def run(self, requests: Sequence[Request]) -> None:
        """Complete all the requests. If one fails or the caller is interrupted, the rest are given up."""
        try:
            for request in requests:
                self.submit(request)
            for request in requests:
                self.wait(request.has_ended)
                if request.error:
                    raise request.error
        except BaseException:
            for request in requests:
                request.cancelled = True
            raise

    def wait(self, is_ready: Callable[[], bool]) -> None:
        """Return once `is_ready()`. Any thread may call it, and it must hold when its request has ended."""
        self._refuse_reentry()
        thread = threading.get_ident()
        while not is_ready():
            bell: SimpleQueue[None] = SimpleQueue()
            try:
                self._sleepers[thread] = bell, is_ready  # before trying the lock, or a ring could be missed
                if not self._drive(is_ready):
                    with suppress(Empty):
                        bell.get(timeout=_RECHECK_SECONDS)
            finally:
                self._sleepers.pop(thread, None)

    def _drive(self, is_ready: Callable[[], bool]) -> bool:
        """Run steps until `is_ready()`, unless another thread is running them.

        Nobody queues for the lock. It is not fair, so a thread could wait there long after its answer came.
        """
        try:
            if not self._driving.acquire(blocking=False):
                return False
            while not is_ready():
                self._open().step()
                if len(self._sleepers) > 1:
                    self._wake(everyone=False)
            return True
        finally:
            # Ctrl-C can come right after `acquire`, so ask the lock itself whether this thread has it.
            try:
                self._driving.release()
            except RuntimeError:
                pass
            else:
                self._wake(everyone=True)

    def _wake(self, *, everyone: bool) -> None:
        for bell, is_ready in self._sleepers.copy().values():
            if everyone or is_ready():
                bell.put(None)
