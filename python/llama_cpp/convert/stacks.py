"""Reads gpt-oss's stacks of experts. `outputs` picks among each expert's outputs: all, or every other one."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelFileError
from .safetensors import StoredTensor

CODE_BYTES = 16  # of an MXFP4 block, which has 32 values
_NOT_A_NUMBER = 255  # as a scale
_SLICE_ROWS = 256  # even, so that each slice starts with a gate's row


def count_blocks(n_values: int, origin: str) -> int:
    if n_values % (2 * CODE_BYTES):
        raise ModelFileError(f"'{origin}' has rows of {n_values} values, but MXFP4 needs a multiple of 32.")
    return n_values // (2 * CODE_BYTES)


def _slices(n_rows: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + _SLICE_ROWS, n_rows)) for start in range(0, n_rows, _SLICE_ROWS))


def mxfp4_rows(codes: StoredTensor, scales: StoredTensor, outputs: slice) -> Iterator[NDArray[np.uint8]]:
    """A stored byte holds two neighbours. In GGUF it holds values i and i + 16, after the block's scale."""
    for expert in range(codes.shape[0]):
        for rows in _slices(codes.shape[1]):
            pairs, exponents = (each.item(expert).byte_rows(*rows)[outputs] for each in (codes, scales))
            if (exponents == _NOT_A_NUMBER).any():
                raise ModelFileError(
                    f"'{scales.path}' is damaged: the values of '{scales.name}' include nan."
                )
            first, second = np.split(pairs, 2, axis=-1)
            blocks = np.empty((*exponents.shape, 1 + CODE_BYTES), np.uint8)
            blocks[..., 0] = exponents
            blocks[..., 1::2] = (first & 0x0F) | (second << 4)
            blocks[..., 2::2] = (first >> 4) | (second & 0xF0)
            yield blocks


def transposed(stack: StoredTensor, outputs: slice) -> Iterator[NDArray[np.float32]]:
    """Each expert's matrix, with a row for each output."""
    n_experts, n_in, n_out = stack.shape
    for expert in range(n_experts):
        matrix = np.empty((len(range(n_out)[outputs]), n_in), np.float32)
        for start, stop in _slices(n_in):
            matrix[:, start:stop] = stack.item(expert).rows(start, stop)[:, outputs].T
        yield matrix


def biases(stack: StoredTensor, outputs: slice) -> Iterator[NDArray[np.float32]]:
    return (stack.rows(*experts)[:, outputs] for experts in _slices(stack.shape[0]))
