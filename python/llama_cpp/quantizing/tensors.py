"""A tensor to be written, as small jobs that any thread can do."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..errors import ModelFileError, UnsupportedError

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]
Job: TypeAlias = Callable[[], Bytes]

CHUNK_VALUES = 1 << 18  # 1 MB as F32, so a job stays in a core's cache and ends within milliseconds

_MAX_F16 = float(np.finfo(np.float16).max)
# A block's scale and offset are F16s, so it holds no more than this many times the largest F16.
_REACH = {
    "F16": 1, "Q8_0": 127, "Q4_0": 8, "Q5_0": 16, "Q4_1": 1, "Q5_1": 1,
    "Q2_K": 15, "Q3_K": 4 * 32, "Q4_K": 63, "Q5_K": 63, "Q6_K": 32 * 128,
    "IQ4_NL": 127, "IQ4_XS": 32 * 127, "MXFP4": 8192,  # MXFP4's limit is that of the search
}  # fmt: skip


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: int
    jobs: Iterable[Job]  # lazy; their results, in order, are the tensor's bytes

    @property
    def n_bytes(self) -> int:
        return size_of(math.prod(self.shape), self.type)


def size_of(n_values: int, kind: int) -> int:
    block_values, block_bytes = _native.block_size(kind)
    return n_values // block_values * block_bytes


def chunks(n_rows: int, row_length: int) -> Iterable[slice]:
    """The rows of each job."""
    step = max(1, CHUNK_VALUES // row_length)
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def encode(
    rows: Floats,
    kind: int,
    name: str,
    origin: Path,
    importance: Floats | None = None,
    *,
    always_search: bool = True,
) -> Bytes:
    """Some rows of the tensor `name`, which come from the model at `origin`.

    Without `always_search` or `importance`, Q4_0 and Q8_0 take their scales as the `gguf` package does.
    """
    largest, type_name = max(float(rows.max()), -float(rows.min())), _native.type_name(kind)
    if not math.isfinite(largest):
        raise ModelFileError(f"'{origin}' is damaged: the values for '{name}' include {largest}.")
    if largest > _MAX_F16 * _REACH.get(type_name, math.inf):
        raise UnsupportedError(
            f"'{origin}' has the value {largest:g} in '{name}', which {type_name} cannot hold. "
            "Convert it to BF16 or F32."
        )
    return _native.quantize(np.ascontiguousarray(rows), kind, importance, always_search=always_search)
