"""Times `Context.decode`, and sets them against the machine's ceilings."""

import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from .batch import Batch
from .context import Context
from .errors import ArgumentError
from .model import Model
from .params import ContextParams

BATCH_TOKENS = 512


@dataclass(frozen=True)
class Case:
    """ppN reads a prompt and tgN decodes token by token; @D starts at a depth, and xS runs S sequences."""

    name: str
    is_prompt: bool
    n_tokens: int
    depth: int
    n_sequences: int

    @classmethod
    def parse(cls, text: str) -> Self:
        name = text.strip().lower()
        match = re.fullmatch(r"(pp|tg)(\d{1,30})(?:@(\d{1,30}))?(?:x(\d{1,30}))?", name)
        if not match:
            raise ArgumentError(f"A case looks like pp512, tg64, tg16x8 or tg16@4096x8, not {text!r}.")
        case = cls(name, match[1] == "pp", int(match[2]), int(match[3] or 0), int(match[4] or 1))
        if case.n_tokens < 1 or not 1 <= case.n_sequences <= BATCH_TOKENS:
            raise ArgumentError(
                f"A case has at least one token and 1 to {BATCH_TOKENS} sequences, unlike {text!r}."
            )
        return case

    @property
    def n_positions(self) -> int:
        return (self.depth + self.n_tokens) * self.n_sequences


class Work(NamedTuple):
    """An amount, or for a ceiling the amount in a second."""

    bytes_read: float
    int8_multiplies: float
    float_multiplies: float


@dataclass(frozen=True)
class Timing:
    case: Case
    seconds: float
    work: Work
    phases: dict[str, float]  # seconds, summed over the layers

    @property
    def tokens_per_second(self) -> float:
        return self.case.n_tokens * self.case.n_sequences / self.seconds

    def read_share(self, ceilings: Work) -> float:
        return self.work.bytes_read / ceilings.bytes_read / self.seconds

    def multiply_share(self, ceilings: Work) -> float | None:
        """How much of the time the multiplies would take at their roofs. `None` on a path without roofs."""
        if not ceilings.int8_multiplies:
            return None
        at_roofs = self.work.int8_multiplies / ceilings.int8_multiplies
        at_roofs += self.work.float_multiplies / ceilings.float_multiplies
        return at_roofs / self.seconds


class Benchmark:
    def __init__(self, model: Model, n_threads: int, *, offload_kqv: bool = True) -> None:
        self._offload_kqv = offload_kqv
        self._model = model
        self._n_threads = n_threads
        placement = model._loaded().weights().placement
        self._backend, self.repacks = placement.backends[0], placement.repacks
        self._batch = Batch(BATCH_TOKENS)
        self._random = random.Random(0)

    @property
    def path(self) -> str:
        return ", ".join(self._model.devices)

    def check_fits(self, cases: Sequence[Case]) -> None:
        with Context(self._model, ContextParams(offload_kqv=self._offload_kqv)) as context:
            most = context._open_plan().n_affordable
        for case in cases:
            if case.n_positions > most:
                raise ArgumentError(
                    f"The case {case.name} needs a cache of {case.n_positions:,} positions, "
                    f"but this machine's memory has room for {most:,}."
                )

    def ceilings(self) -> Work:
        return Work(*self._backend.measure(self._n_threads))

    def run(self, cases: Sequence[Case], n_rounds: int) -> Iterator[Timing]:
        """Each case's fastest round."""
        n_ctx = max(case.n_positions for case in cases)
        params = ContextParams(
            n_ctx=n_ctx, n_batch=BATCH_TOKENS, n_threads=self._n_threads, offload_kqv=self._offload_kqv
        )
        with Context(self._model, params) as context:
            context.eval([0], n_past=0)  # starts the threads, and brings in a mapped file
            n_sequences = filled = 0
            for case in cases:
                # A depth takes long to fill, so the next case keeps what it can.
                filled = min(filled, case.depth) if case.n_sequences == n_sequences else 0
                context.kv_cache_seq_rm(-1, filled, -1)
                self._advance(context, range(filled, case.depth), case.n_sequences, is_prompt=True)
                n_sequences, filled = case.n_sequences, case.depth
                yield min(
                    (self._time(context, case) for _ in range(n_rounds)), key=lambda timing: timing.seconds
                )

    def _time(self, context: Context, case: Case) -> Timing:
        context.kv_cache_seq_rm(-1, case.depth, -1)
        native = context._open_plan().native
        native.start_profile()
        start = time.perf_counter()
        positions = range(case.depth, case.depth + case.n_tokens)
        self._advance(context, positions, case.n_sequences, is_prompt=case.is_prompt)
        seconds = time.perf_counter() - start

        work, steps = native.profile()
        if not steps[-1][0].startswith("GPU"):  # where all steps are one phase
            steps[-1] = "logits", steps[-1][1]  # its matrix may be the embedding, whose name would mislead
        phases: defaultdict[str, float] = defaultdict(float)
        for name, step_seconds in steps:
            phases[re.sub(r"blk\.\d+\.|\.weight", "", name)] += step_seconds
        phases["other"] = seconds - sum(phases.values())
        return Timing(case, seconds, Work(*work), dict(phases))

    def _advance(self, context: Context, positions: range, n_sequences: int, *, is_prompt: bool) -> None:
        step, n_vocab = BATCH_TOKENS // n_sequences if is_prompt else 1, self._model.n_vocab
        for first in range(0, len(positions), step):
            piece = positions[first : first + step]
            self._batch.clear()
            for sequence in range(n_sequences):
                for position in piece:
                    self._batch.add(
                        self._random.randrange(n_vocab), position, [sequence], position == piece[-1]
                    )
            context.decode(self._batch)
