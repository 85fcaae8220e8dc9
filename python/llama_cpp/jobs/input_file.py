"""The requests. They are read twice, so that memory holds only a few bytes for each."""

import codecs
import hashlib
import json
import re
import zlib
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import ArgumentError, FileAccessError
from ..protocol import MAX_BODY_BYTES
from ..safe_files import explained
from .records import Entry, Line

MAX_LINE_BYTES = MAX_BODY_BYTES
_READ_BYTES = MAX_LINE_BYTES + len(codecs.BOM_UTF8 + b"\r\n")
_SNIFFED_BYTES = 1 << 16
# Files in which every line would get an error record.
_OTHER_KINDS = [
    (rb"\xff\xfe|\xfe\xff", "is UTF-16, but JSON Lines are UTF-8. Save it as that."),
    (rb"\x1f\x8b", "is compressed with gzip. Unpack it first."),
    (
        rb"(\xef\xbb\xbf)?\s*\[\s*\{",
        "is one JSON array. Put each object on a line of its own, as 'jq -c .[]' does.",
    ),
    (rb"[^\n]*\}\r+\{", "ends its lines with CR alone. Save it with LF or CRLF."),
]


def _hash_of(custom_id: object) -> int:
    """0 stands for none."""
    if custom_id is None:
        return 0
    return int.from_bytes(hashlib.blake2b(json.dumps(custom_id).encode(), digest_size=8).digest()) or 1


class InputFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._checksums, hashes = array("I"), array("Q")
        self._is_openai: bool | None = None
        digest = hashlib.sha256()
        for line in self._read():
            digest.update(line.data + b"\n")
            self._checksums.append(zlib.crc32(line.data))
            entry = Entry(line)
            hashes.append(_hash_of(entry.labels.get("custom_id")))
            if self._is_openai is None and entry.is_recognised:
                self._is_openai = entry.is_openai
        self.digest = digest.hexdigest()  # journals store it, so it may not change
        ids = np.asarray(hashes)
        self._is_repeat = ids != 0
        self._is_repeat[np.unique(ids, return_index=True)[1]] = False

    def __len__(self) -> int:
        return len(self._checksums)

    def __iter__(self) -> Iterator[Line]:
        lines = self._read()
        for index, checksum in enumerate(self._checksums):
            line = next(lines, None)
            if line is None or zlib.crc32(line.data) != checksum:
                raise self._changed()
            if self._is_repeat[index]:
                line = line._replace(fault="An earlier line has this custom_id. Give each line its own.")
            yield line._replace(among_openai=bool(self._is_openai))
        if next(lines, None):
            raise self._changed()

    def _changed(self) -> FileAccessError:
        return FileAccessError(
            f"'{self._path}' changed while the job ran. To go on, put it back as it was and run again."
        )

    def _read(self) -> Iterator[Line]:
        file, number = self._file, 0
        with explained("read", self._path):
            file.seek(0)
            start = file.read(_SNIFFED_BYTES)
            for pattern, complaint in _OTHER_KINDS:
                if re.match(pattern, start):
                    raise ArgumentError(f"'{self._path}' {complaint}")
            file.seek(0)
            while part := file.readline(_READ_BYTES):
                # Files that were joined have a BOM in the middle.
                data, is_whole = part.removeprefix(codecs.BOM_UTF8).strip(), True
                while len(part) == _READ_BYTES and not part.endswith(b"\n"):
                    part, is_whole = file.readline(_READ_BYTES), False
                if not is_whole or len(data) > MAX_LINE_BYTES:
                    number += 1
                    yield Line(number, b"", f"The line is over the limit of {MAX_LINE_BYTES:,} bytes.")
                elif data:
                    number += 1
                    yield Line(number, data)
