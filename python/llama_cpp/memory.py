"""Allocations whose size a caller chooses. A refusal says what the memory was for."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from .errors import OutOfMemoryError


@contextmanager
def allocating(what: str, n_bytes: int) -> Iterator[None]:
    try:
        if n_bytes > sys.maxsize:  # a 32-bit process gets here, and NumPy would raise ValueError
            raise MemoryError
        yield
    except MemoryError:
        raise OutOfMemoryError(
            f"The system refused {n_bytes:,} bytes for {what}. Ask for fewer at a time."
        ) from None


def zero_rows(what: str, n_rows: int, width: int) -> NDArray[np.float32]:
    """`what` names the rows, in the plural. Those that are never written take no memory."""
    with allocating(f"{n_rows:,} {what}", 4 * n_rows * width):
        return np.zeros((n_rows, width), np.float32)
