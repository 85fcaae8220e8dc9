"""What the parts of `Context` share."""

import threading
from typing import NamedTuple, NoReturn, Self

from ..errors import ArgumentTypeError, ClosedError
from ..plan import Plan
from ..sampling import actual_seed
from ..timings import Stopwatch
from ..tokenizer import Vocabulary


class Draws(NamedTuple):
    """The whole random state: a draw depends only on the seed and on how many came before it."""

    seed: int
    n_made: int

    @classmethod
    def start(cls, seed: int) -> Self:
        return cls(actual_seed(seed), 0)


class ContextBase:
    _plan: Plan | None
    _max_seq_id: int
    _vocabulary: Vocabulary
    _draws: Draws
    _stopwatch: Stopwatch
    _lock: threading.RLock

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "A Context cannot be copied or pickled. Use kv_cache_seq_cp, or save_session_file."
        )

    def _open_plan(self) -> Plan:
        plan = self._plan
        if plan is None:
            raise ClosedError("The context is closed.")
        return plan
