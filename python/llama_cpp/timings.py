"""Where a context's time went."""

import time
from dataclasses import dataclass, replace


@dataclass
class Timings:
    """Milliseconds and counts. A decode of one token is an `eval`, and one of more a `p_eval`."""

    t_start_ms: float = 0.0
    t_end_ms: float = 0.0
    t_load_ms: float = 0.0
    t_sample_ms: float = 0.0
    t_p_eval_ms: float = 0.0
    t_eval_ms: float = 0.0
    n_sample: int = 0
    n_p_eval: int = 0
    n_eval: int = 0


def now_ms() -> float:
    return time.perf_counter() * 1000


class Stopwatch:
    """Adds up `Timings`. Each `started` is a reading of `now_ms`."""

    def __init__(self, t_load_ms: float) -> None:
        self._totals = Timings(t_start_ms=now_ms(), t_load_ms=t_load_ms)

    def reset(self) -> None:
        self._totals = Timings(t_start_ms=now_ms(), t_load_ms=self._totals.t_load_ms)

    def read(self) -> Timings:
        return replace(self._totals, t_end_ms=now_ms())

    def sampled(self, started: float, n_tokens: int = 0) -> None:
        self._totals.t_sample_ms += now_ms() - started
        self._totals.n_sample += n_tokens

    def decoded(self, started: float, n_tokens: int) -> None:
        if n_tokens == 1:
            self._totals.t_eval_ms += now_ms() - started
            self._totals.n_eval += 1
        else:
            self._totals.t_p_eval_ms += now_ms() - started
            self._totals.n_p_eval += n_tokens


def report(timings: Timings) -> str:
    def line(label: str, ms: float, n_tokens: int | None = None) -> str:
        if n_tokens is None:
            return f"{label:<12}{ms:12.2f} ms"
        rate = f", {1000 * n_tokens / ms:,.1f} a second" if n_tokens and ms else ""
        return f"{line(label, ms)}  {n_tokens:,} tokens{rate}"

    lines = [
        line("load", timings.t_load_ms),
        line("sample", timings.t_sample_ms, timings.n_sample),
        line("prompt eval", timings.t_p_eval_ms, timings.n_p_eval),
        line("eval", timings.t_eval_ms, timings.n_eval),
        line("total", timings.t_end_ms - timings.t_start_ms),
    ]
    return "\n".join(lines)
