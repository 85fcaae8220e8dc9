"""The results so far, in the order in which they came. Later releases must read this format.

The first line is a JSON header. Each other one is `CRC NUMBER FAILED RECORD`, where the CRC-32 is of the
rest, in eight hex digits. A line that fails its check was torn by a crash, and counts as never written.
"""

import json
import os
import time
import zlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import ArgumentError, UnsupportedError
from ..protocol import Json
from ..safe_files import explained, replacing
from .records import Result

FORMAT, VERSION = "llama-cpp batch journal", 1
SYNC_SECONDS = 1  # what a power cut may cost; a killed process loses nothing that it wrote

_HEADER_FIELDS = {"input": str, "settings": dict, "model": dict}


def _framed(result: Result) -> bytes:
    rest = b"%d %d %s\n" % (result.number, result.has_failed, result.record)
    return b"%08x %s" % (zlib.crc32(rest), rest)


def _unframed(line: bytes) -> Result | None:
    checksum, _, rest = line.partition(b" ")
    if not rest.endswith(b"\n") or checksum != b"%08x" % zlib.crc32(rest):
        return None
    number, has_failed, record = rest[:-1].split(b" ", 2)
    return Result(int(number), has_failed == b"1", record)


def read_header(path: Path) -> Json | None:
    with explained("read", path):
        if not path.exists():
            return None
        with path.open("rb") as file:
            first = file.readline()
    try:
        header = json.loads(first)
    except ValueError:
        header = None
    if isinstance(header, dict) and header.get("format") == FORMAT:
        if header.get("version") != VERSION:
            raise UnsupportedError(
                f"'{path}' is a journal of version {header.get('version')!r:.20}, but this release reads "
                f"version {VERSION}. Upgrade the package, or delete that file to start again."
            )
        if first.endswith(b"\n") and all(isinstance(header.get(k), t) for k, t in _HEADER_FIELDS.items()):
            return header
    raise ArgumentError(f"'{path}' is not the journal of a batch job. Move it away, or name another output.")


def write_header(path: Path, fields: Json) -> None:
    """Replace the journal with one that has no results."""
    with replacing(path) as partial:
        partial.write_bytes(json.dumps({"format": FORMAT, "version": VERSION} | fields).encode() + b"\n")


def has_results(path: Path) -> bool:
    with explained("read", path), path.open("rb") as file:
        file.readline()
        return any(map(_unframed, file))


class Journal:
    """Of a job of `n_lines`. The file has its header, and the caller holds the job's lock."""

    def __init__(self, path: Path, n_lines: int) -> None:
        self._path = path
        self._offsets = array("Q", [0]) * n_lines  # of each line's result, or 0
        self.n_done = self.n_failed = 0
        with explained("write", path):
            with path.open("rb") as file:
                offset = self._end = len(file.readline())
                for line in file:
                    if (result := _unframed(line)) and 0 < result.number <= n_lines:
                        self._count(result, offset)
                        self._end = offset + len(line)
                    offset += len(line)
            os.truncate(path, self._end)
            self._file = path.open("ab", buffering=0)
        self._synced_end, self._synced_at = self._end, time.monotonic()

    def _count(self, result: Result, offset: int) -> None:
        if not self.has(result.number):
            self._offsets[result.number - 1] = offset
            self.n_done += 1
            self.n_failed += result.has_failed

    def has(self, number: int) -> bool:
        return self._offsets[number - 1] != 0

    def append(self, results: Sequence[Result]) -> None:
        """With none, it still sees to it that the earlier ones reach the disk."""
        with explained("write", self._path):
            for result in results:
                line = unwritten = _framed(result)
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
                self._count(result, self._end)
                self._end += len(line)
            if self._end > self._synced_end and time.monotonic() > self._synced_at + SYNC_SECONDS:
                os.fsync(self._file)
                self._synced_end, self._synced_at = self._end, time.monotonic()

    def in_order(self) -> Iterator[Result]:
        """Once it has them all."""
        with explained("read", self._path), self._path.open("rb") as file:
            for number, offset in enumerate(self._offsets, 1):
                file.seek(offset)
                result = _unframed(file.readline())
                if result is None or result.number != number:
                    raise ArgumentError(f"'{self._path}' changed while the job ran. Run it again.")
                yield result

    def close(self) -> None:
        if not self._file.closed:
            with explained("write", self._path), self._file:
                os.fsync(self._file)
