"""A GGUF file's metadata and tensor list, read natively."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _native


class Metadata(Mapping[str, Any]):
    """The file's keys. A value is decoded when it is asked for, as a vocabulary is large."""

    def __init__(self, file: _native.File) -> None:
        self._file = file
        self._indices = {key: index for index, key in enumerate(file.keys())}

    def __getitem__(self, key: str) -> Any:
        return self._file.value(self._indices[key])

    def __contains__(self, key: object) -> bool:
        return key in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key!r}: {self.summary(key)}" for key in self) + "}"

    def length(self, key: str) -> int | None:
        """The number of items of an array, without decoding them; `None` for a scalar."""
        return self._file.length(self._indices[key])

    def summary(self, key: str) -> str:
        length = self.length(key)
        return repr(self[key]) if length is None else f"<{length:,} items>"


@dataclass(frozen=True)
class TensorInfo:
    index: int
    type: int
    shape: tuple[int, ...]
    n_bytes: int


class GGUFFile:
    """Opens `path`, and the other parts if it is one part of a split model."""

    def __init__(self, path: Path, *, use_mmap: bool = True) -> None:
        self.path = path
        self.native = _native.File(os.fsencode(path), use_mmap)
        self.metadata = Metadata(self.native)
        self.tensors = {
            name: TensorInfo(index, kind, shape, n_bytes)
            for index, (name, kind, shape, n_bytes) in enumerate(self.native.tensors())
        }

    @property
    def n_bytes(self) -> int:
        return sum(tensor.n_bytes for tensor in self.tensors.values())

    @property
    def n_params(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())
