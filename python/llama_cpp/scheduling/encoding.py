"""Embedding with an encoder. Its tokens see the later ones, so a text is read whole and nothing is reused."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ..constants import PoolingType
from ..errors import LlamaError
from ..plan import Plan
from ..pooling import needed_rows
from ..tokenizer import Vocabulary
from ..variant import Variant
from .request import Request

MAX_TEXTS = 256  # in a step, as each takes whole pages of the cache


class Encoding(Request):
    """The texts of one step. Each one's pooled embedding goes into its row of `vectors`.

    For pairs, `n_second` says how many of each one's last tokens have token type 1.
    """

    def __init__(
        self,
        texts: list[list[int]],
        kind: PoolingType,
        vectors: NDArray[np.float32],
        n_second: Sequence[int] = (),
    ) -> None:
        super().__init__(list(chain.from_iterable(texts)))
        self.n_second = n_second
        self._lengths = [len(text) for text in texts]
        self._needed = [needed_rows(kind, n) for n in self._lengths]
        self._vectors = vectors
        self._complete = False

    @property
    def first_wanted(self) -> int:
        return 0

    @property
    def complete(self) -> bool:
        return self._complete

    def columns(self) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.bool_]]:
        """Each token's position and sequence, and whether its row is pooled."""
        seq_ids = np.repeat(np.arange(len(self._lengths), dtype=np.int32), self._lengths)
        starts = np.cumsum(self._lengths) - self._lengths
        positions = (np.arange(self.length) - starts[seq_ids]).astype(np.int32)
        first, stop = np.array([(rows.start, rows.stop) for rows in self._needed])[seq_ids].T
        return positions, seq_ids, (first <= positions) & (positions < stop)

    def token_types(self) -> NDArray[np.int32]:
        counts = [(n - n_second, n_second) for n, n_second in zip(self._lengths, self.n_second, strict=True)]
        return np.repeat(np.array([0, 1] * len(counts), np.int32), np.ravel(counts))

    def accept(self, logits: NDArray[np.float32], vocabulary: Vocabulary) -> None:
        start = 0
        for i, n in enumerate(map(len, self._needed)):
            self._vectors[i] = np.add.reduce(logits[start : start + n], 0, np.float64) / n
            start += n
        self._complete = True


def fill_steps(
    texts: list[list[int]],
    kind: PoolingType,
    vectors: NDArray[np.float32],
    n_tokens: int,
    n_second: Sequence[int] = (),
) -> Iterator[Encoding]:
    """Steps of up to `n_tokens`. A longer text has one to itself."""
    first = n_filled = 0
    for i, text in enumerate(texts):
        if n_filled and (n_filled + len(text) > n_tokens or i - first == MAX_TEXTS):
            yield Encoding(texts[first:i], kind, vectors[first:i], n_second[first:i])
            first, n_filled = i, 0
        n_filled += len(text)
    if n_filled:
        yield Encoding(texts[first:], kind, vectors[first:], n_second[first:])


class EncoderBatcher:
    """Stands in for `Batcher`. A step that is interrupted is simply made again."""

    def __init__(self, plan: Plan, variant: Variant, vocabulary: Vocabulary) -> None:
        self.plan = plan
        self._variant = variant
        self._vocabulary = vocabulary
        self._waiting: deque[Encoding] = deque()

    def submit(self, request: Request) -> None:
        assert isinstance(request, Encoding)
        self._waiting.append(request)

    def requests(self) -> list[Request]:
        return list(self._waiting)

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def step(self) -> None:
        if not self._waiting:
            return
        if not (request := self._waiting[0]).has_ended():
            try:
                self._run(request)
            except (LlamaError, MemoryError) as error:
                request.error = error.with_traceback(None)
        if request.successor:
            self.submit(request.successor)
        self._waiting.popleft()

    def _run(self, request: Encoding) -> None:
        native, network = self.plan.native, self.plan.network
        native.seq_rm(-1, -1, -1)
        variant = self._variant._replace(adapters=tuple(network.adapters))
        positions, seq_ids, wanted = request.columns()
        if request.n_second and network.n_positions:
            variant = variant._replace(reads="pairs")
            positions += request.token_types() * network.n_positions
        self.plan.use(variant)
        rows = native.decode(
            np.array(request.tokens, np.int32), positions, np.ones_like(seq_ids), seq_ids, wanted
        )
        request.accept(rows, self._vocabulary)
