"""Reads safetensors files a few rows at a time. Nothing is mapped, so no pages stay in the process."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelFileError, UnsupportedError
from ..fields import is_integer
from ..safe_files import explained
from .files import parse_object, refuse_lfs_pointer, require_file, weight_files

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_DIMENSIONS = 8
_LENGTH_BYTES = 8
# NumPy has no BF16, so its bits are read as integers.
_STORAGE: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}


@dataclass(frozen=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    n_bytes: int

    def require_float(self) -> None:
        if self.dtype not in _STORAGE:
            raise UnsupportedError(
                f"'{self.path}' stores the tensor '{self.name}' as {self.dtype}. "
                f"Only {', '.join(_STORAGE)} can be converted."
            )

    def require_bytes(self) -> None:
        if self.dtype != "U8" or self.n_bytes != math.prod(self.shape):
            raise ModelFileError(
                f"'{self.path}' stores the tensor '{self.name}' as {self.n_bytes:,} bytes of {self.dtype}, "
                f"but packed weights must be U8 of shape {self.shape}."
            )

    def item(self, index: int) -> "StoredTensor":
        """One index of the first axis."""
        n_bytes = self.n_bytes // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=self.offset + index * n_bytes, n_bytes=n_bytes)

    def rows(self, start: int, stop: int) -> NDArray[np.float32]:
        """A slice of the first axis."""
        values = np.frombuffer(self._read(start, stop), _STORAGE[self.dtype]).reshape(-1, *self.shape[1:])
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)

    def byte_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._read(start, stop), np.uint8).reshape(-1, *self.shape[1:])

    def _read(self, start: int, stop: int) -> bytes:
        row_bytes = self.n_bytes // self.shape[0]
        with explained("read", self.path), self.path.open("rb") as file:
            file.seek(self.offset + start * row_bytes)
            content = file.read((stop - start) * row_bytes)
        if len(content) != (stop - start) * row_bytes:
            raise ModelFileError(f"'{self.path}' was cut short while it was being converted.")
        return content


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of all shards, by name."""
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        for tensor in read_header(folder / name):
            if tensor.name in tensors:
                raise ModelFileError(
                    f"The tensor '{tensor.name}' is in both '{tensors[tensor.name].path}' and '{name}'."
                )
            tensors[tensor.name] = tensor
    return tensors


def read_header(path: Path) -> list[StoredTensor]:
    require_file(path)
    with explained("read", path), path.open("rb") as file:
        size = path.stat().st_size
        start = file.read(64)
        refuse_lfs_pointer(start, path)
        header_bytes = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise ModelFileError(f"'{path}' is not a safetensors file: it starts with {start[:16]!r}.")
        data_start = _LENGTH_BYTES + header_bytes
        _require_length(path, "its header", data_start, size)
        file.seek(_LENGTH_BYTES)
        header = parse_object(file.read(header_bytes), f"The header of '{path}'")
    header.pop("__metadata__", None)
    tensors = [_parse_entry(path, name, entry, data_start) for name, entry in header.items()]
    end = data_start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.n_bytes)):
        if tensor.offset < end:
            raise ModelFileError(f"'{path}' is damaged: the tensor '{tensor.name}' overlaps another.")
        end = tensor.offset + tensor.n_bytes
        _require_length(path, f"the tensor '{tensor.name}'", end, size)
    return tensors


def _require_length(path: Path, what: str, end: int, size: int) -> None:
    if end > size:
        raise ModelFileError(
            f"'{path}' is incomplete: {what} ends at byte {end:,}, but the file has {size:,} bytes. "
            "Download it again."
        )


def _are_sizes(value: object) -> bool:
    return (
        isinstance(value, list)
        and len(value) <= MAX_DIMENSIONS
        and all(is_integer(size) and 0 <= size < 2**63 for size in value)
    )


def _parse_entry(path: Path, name: str, entry: object, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [begin, end]} if (
            _are_sizes(shape) and _are_sizes([begin, end]) and begin <= end
        ):
            if dtype in _STORAGE and math.prod(shape) * _STORAGE[dtype].itemsize != end - begin:
                raise ModelFileError(
                    f"'{path}' is damaged: the tensor '{name}' has {end - begin:,} bytes, which is not the "
                    f"size of {dtype} values of shape {tuple(shape)}."
                )
            return StoredTensor(name, path, dtype, tuple(shape), data_start + begin, end - begin)
    raise ModelFileError(f"'{path}' is damaged: the tensor '{name}' has no valid type, shape and offsets.")
