"""Reads an importance matrix of `llama-imatrix`: the mean square of the activations that meet each column."""

import logging
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import ModelFileError, ModelNotFoundError
from ..fields import Fields
from ..gguf_file import EMBEDDING, OUTPUT, GGUFFile
from ..safe_files import explained
from .header import encoded
from .tensors import Floats

logger = logging.getLogger(__name__)

KEY_PREFIX = "quantize.imatrix."
_SUMS, _COUNTS = ".in_sum2", ".counts"
_MAX_TEXT_BYTES = 1 << 16


@dataclass(frozen=True)
class Importance:
    path: Path
    columns: Mapping[str, Floats]  # by tensor; flat, with one expert after another
    dataset: str
    n_chunks: int

    def keys(self) -> dict[str, bytes]:
        """What a quantized file says of its importance matrix."""
        facts = {
            "file": self.path.name.encode(errors="replace").decode(),
            "dataset": self.dataset.encode(errors="replace").decode(),
            "entries_count": len(self.columns),
            "chunks_count": self.n_chunks,
        }
        return {KEY_PREFIX + key: encoded(value) for key, value in facts.items() if value}

    def fitted(self, model: GGUFFile, wanted: Collection[str]) -> dict[str, Floats]:
        """For those of `wanted` that have an entry, a row of importances for each expert."""
        mismatch = f"The importance matrix '{self.path}' was made for another model than '{model.name}':"
        rows = {}
        for name, values in self.columns.items():
            if name not in model.tensors:
                raise ModelFileError(f"{mismatch} that has no tensor '{name}'.")
            shape = model.tensors[name].shape
            if values.size != (needed := math.prod(shape[:-2] + shape[-1:])):
                raise ModelFileError(
                    f"{mismatch} it has {values.size:,} values for '{name}', which needs {needed:,}."
                )
            if name in wanted:
                rows[name] = values.reshape(-1, shape[-1])
        # These two are seldom measured.
        if lacking := [name for name in wanted if name not in rows and name not in (EMBEDDING, OUTPUT)]:
            logger.warning(
                "'%s' has no entry for %d tensor(s), such as '%s'. Their columns count as equally important.",
                self.path,
                len(lacking),
                lacking[0],
            )
        return rows


def read_importance(path: Path) -> Importance:
    with explained("read", path):
        if not path.is_file():
            raise ModelNotFoundError(f"The importance matrix '{path}' is not a file that exists.")
        with path.open("rb") as file, np.errstate(all="ignore"):
            found = _read_gguf(path) if file.peek(4).startswith(b"GGUF") else _OlderFile(path, file).read()
    if not found.columns:
        raise ModelFileError(
            f"'{path}' is not an importance matrix: it has no entries. llama-imatrix makes one."
        )
    for name, values in found.columns.items():
        if not (np.isfinite(values) & (values >= 0)).all():
            raise ModelFileError(f"'{path}' is damaged: its values for '{name}' are negative or not finite.")
    return found


def _read_gguf(path: Path) -> Importance:
    file, columns = GGUFFile(path), {}
    names = (name.rpartition(".")[0] for name in file.tensors if name.endswith((_SUMS, _COUNTS)))
    for name in dict.fromkeys(names):
        sums, counts = file.tensor_values(name + _SUMS), file.tensor_values(name + _COUNTS).reshape(-1, 1)
        if not counts.size or sums.size % counts.size or not (counts >= 0).all():
            raise ModelFileError(f"'{path}' is damaged: its counts for '{name}' do not fit its sums.")
        # Nothing is known of an expert that no token was sent to.
        columns[name] = np.where(counts > 0, sums.reshape(counts.size, -1) / counts, np.float32(1)).ravel()
    keys = Fields(file.metadata, str(path), "imatrix.")
    datasets = keys.checked("datasets", [], lambda value: isinstance(value, list), "an array of strings")
    return Importance(path, columns, datasets[0] if datasets else "", keys.count("chunk_count", 0, least=0))


class _OlderFile:
    """The `.dat` format: entries of a name, a count of calls and sums; then, maybe, their source."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._left = os.fstat(file.fileno()).st_size

    def read(self) -> Importance:
        columns = {}
        for _ in range(self._count()):
            name, n_calls = self._text(least=1), self._count()
            columns[name] = np.frombuffer(self._take(4 * self._count()), "<f4") / np.float32(max(n_calls, 1))
        n_chunks, dataset = (self._count(), self._text()) if self._left else (0, "")
        return Importance(self._path, columns, dataset, n_chunks)

    def _refusal(self) -> ModelFileError:
        return ModelFileError(
            f"'{self._path}' is not an importance matrix, or is cut short: it is no GGUF, and from byte "
            f"{self._file.tell():,} on it does not fit the older .dat format. llama-imatrix makes one."
        )

    def _take(self, n_bytes: int) -> bytes:
        if n_bytes > self._left:
            raise self._refusal()
        self._left -= n_bytes
        return self._file.read(n_bytes)

    def _count(self, least: int = 0, most: int = 2**31) -> int:
        count = int.from_bytes(self._take(4), "little", signed=True)
        if not least <= count <= most:
            raise self._refusal()
        return count

    def _text(self, least: int = 0) -> str:
        return self._take(self._count(least, _MAX_TEXT_BYTES)).decode(errors="surrogateescape")
