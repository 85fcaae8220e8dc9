"""A session file's bytes: a preamble, a JSON header, a body, and a CRC-32 of all that came before it."""

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...errors import ModelNotFoundError, SessionFileError
from ...safe_files import explained, replacing

VERSION = 1
MAX_HEADER_BYTES = 16 << 20
PIECE_BYTES = 4 << 20

_MAGIC = b"LCPPSESS"
_PREAMBLE = struct.Struct("<8sIIQ")  # the magic, the version, and the sizes of the header and the body
_CHECKSUM = struct.Struct("<I")
_LLAMA_CPP_MAGIC = b"nsgg"


def write(path: Path, header: dict[str, Any], n_body_bytes: int, body: Iterable[NDArray[Any]]) -> None:
    text = json.dumps(header).encode()
    opening = _PREAMBLE.pack(_MAGIC, VERSION, len(text), n_body_bytes) + text
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(opening)
        checksum = zlib.crc32(opening)
        for piece in map(np.ascontiguousarray, body):
            file.write(piece.data)
            checksum = zlib.crc32(piece.data, checksum)
        file.write(_CHECKSUM.pack(checksum))


class Reader:
    """Checks the whole file first, so that damage is never taken for anything else."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name = file, name
        n_header_bytes, self.n_left = self._read_preamble()
        self._verify(_PREAMBLE.size + n_header_bytes + self.n_left)
        file.seek(_PREAMBLE.size)
        try:
            self.header: Any = json.loads(file.read(n_header_bytes))
        except (ValueError, RecursionError):
            raise self.damaged("its header is not JSON") from None

    def damaged(self, reason: str) -> SessionFileError:
        return SessionFileError(f"'{self.name}' is damaged: {reason}.")

    def _read_preamble(self) -> tuple[int, int]:
        preamble, size = self._file.read(_PREAMBLE.size), os.fstat(self._file.fileno()).st_size
        if preamble.startswith(_LLAMA_CPP_MAGIC):
            raise SessionFileError(f"'{self.name}' is a session of llama.cpp, whose format is not ours.")
        if not _MAGIC.startswith(preamble[: len(_MAGIC)]):
            raise SessionFileError(f"'{self.name}' is not a session file.")
        if len(preamble) < _PREAMBLE.size:
            raise SessionFileError(f"'{self.name}' is cut short: it has only {size} bytes.")
        _, version, n_header_bytes, n_body_bytes = _PREAMBLE.unpack(preamble)
        if version != VERSION:
            raise SessionFileError(
                f"'{self.name}' is a session of version {version}, and this release reads up to "
                f"{VERSION}. Upgrade llama-cpp-native."
            )
        needed = _PREAMBLE.size + n_header_bytes + n_body_bytes + _CHECKSUM.size
        if size < needed:
            raise SessionFileError(f"'{self.name}' is cut short: it has {size:,} bytes of {needed:,}.")
        if size > needed or n_header_bytes > MAX_HEADER_BYTES:
            raise self.damaged("its parts do not add up to its size")
        return n_header_bytes, n_body_bytes

    def _verify(self, n_bytes: int) -> None:
        self._file.seek(0)
        checksum = 0
        for start in range(0, n_bytes, PIECE_BYTES):
            checksum = zlib.crc32(self._file.read(min(PIECE_BYTES, n_bytes - start)), checksum)
        if self._file.read() != _CHECKSUM.pack(checksum):
            raise self.damaged("its checksum does not match")

    def read(self, dtype: str, n_items: int) -> NDArray[Any]:
        """The body's next items."""
        self.n_left -= n_items * np.dtype(dtype).itemsize
        if self.n_left >= 0:
            items = np.fromfile(self._file, dtype, n_items)
            if len(items) == n_items:
                return items
        raise self.damaged("its header describes more than its body holds")


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    with explained("read", path):
        if not path.is_file():
            raise ModelNotFoundError(f"There is no session file '{path}'.")
        with path.open("rb") as file:
            yield Reader(file, path.name)
