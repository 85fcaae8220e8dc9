"""Reads and writes the things that hold a snapshot: folders, archives and git refs."""

import gzip
import io
import lzma
import re
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from . import Refusal
from .folders import walk
from .git import ENGINE, git
from .snapshot import MAIN_HEADER, MANIFEST, OWN_HEADER, Snapshot, write_files

MAX_FILES = 20_000
MAX_BYTES = 256 << 20

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError)


class Entry(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes] | None  # None for a link or a device


def _folder_entries(folder: Path) -> Iterator[Entry]:
    for path, is_stray in walk(folder):
        if not is_stray:
            status = path.lstat()
            read = path.read_bytes if stat.S_ISREG(status.st_mode) else None
            yield Entry(path.relative_to(folder).as_posix(), status.st_size, read)


def _tar_entries(archive: tarfile.TarFile) -> Iterator[Entry]:
    with archive:
        for member in archive:
            if not member.isdir():
                stream = archive.extractfile(member) if member.isfile() else None
                yield Entry(member.name, member.size, stream.read if stream else None)
        # A compressed stream's own checksum is at its very end.
        archive.fileobj.read(1 << 20)


def _zip_entries(path: Path) -> Iterator[Entry]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                is_link = stat.S_ISLNK(member.external_attr >> 16)
                yield Entry(
                    member.filename, member.file_size, None if is_link else partial(archive.read, member)
                )


def _gather(origin: str, entries: Iterator[Entry]) -> dict[str, bytes | None]:
    files: dict[str, bytes | None] = {}
    total = 0
    for count, entry in enumerate(entries, 1):
        total += entry.size
        if count > MAX_FILES or total > MAX_BYTES:
            raise Refusal(
                f"{origin} is too large for a snapshot: over {MAX_FILES:,} files or {MAX_BYTES >> 20} MiB."
            )
        files[entry.name.removeprefix("./")] = entry.read() if entry.read else None
    return files


def _engine_root(origin: str, files: dict[str, bytes | None]) -> str:
    """An archive may keep the engine in a folder."""
    if roots := [name.removesuffix(OWN_HEADER) for name in files if f"/{name}".endswith(f"/{OWN_HEADER}")]:
        return min(roots, key=len)
    if any(
        re.search(r"(^|/)ggml\.[ch]$", name) and b"GGML_ABI" not in (files[name] or b"") for name in files
    ):
        raise Refusal(
            f"{origin} is upstream ggml, which is another engine. Ours reads the same formats, but has its "
            "own code and interface, so upstream's tree cannot replace it."
        )
    raise Refusal(f"{origin} is no snapshot of this engine: it needs {MAIN_HEADER} and {OWN_HEADER}.")


def _snapshot(origin: str, entries: Iterator[Entry], *, needs_manifest: bool = False) -> Snapshot:
    found = _gather(origin, entries)
    root = _engine_root(origin, found)
    if needs_manifest and root + MANIFEST not in found:
        raise Refusal(f"{origin} has no {MANIFEST}, and so no checksums. Make it with `pack`, or unpack it.")
    files = {}
    for name, data in found.items():
        if not name.startswith(root) or re.search(r"(^|/)(\.{0,2}|\.git)(/|$)|[\\:\0]", name):
            raise Refusal(f"{origin} holds {name!r}, which is a path outside the engine's folder.")
        if data is None:
            raise Refusal(
                f"{origin} holds {name!r}, which is not a plain file and may lead outside the folder."
            )
        files[name.removeprefix(root)] = data
    manifest = files.pop(MANIFEST, None)
    snapshot = Snapshot(origin, files)
    if manifest is not None:
        snapshot.verify(manifest)
    return snapshot


def read_any(source: str, checkout: Path) -> Snapshot:
    """A path, or else a git ref of the checkout."""
    path = Path(source)
    if path.is_dir():
        folder = next(each for each in (path / ENGINE, path / "ggml", path) if each.is_dir())
        return _snapshot(f"'{folder}'", _folder_entries(folder))
    if path.is_file():
        try:
            entries = _zip_entries(path) if zipfile.is_zipfile(path) else _tar_entries(tarfile.open(path))  # noqa: SIM115
            return _snapshot(f"'{path}'", entries, needs_manifest=True)
        except _DAMAGE as error:
            reason = str(error).splitlines()[0].rstrip(":.")
            raise Refusal(f"'{path}' is cut short, damaged, or no tar or zip archive: {reason}.") from None
    tree = git(checkout, "rev-parse", "--verify", "--end-of-options", f"{source}^{{tree}}")
    packed = git(checkout, "archive", tree.decode().strip(), ENGINE) if tree else None
    if packed is None:
        raise Refusal(f"{source!r} is not a file, a folder, or a git ref that has {ENGINE}.")
    return _snapshot(f"git ref {source!r}", _tar_entries(tarfile.TarFile(fileobj=io.BytesIO(packed))))


def _tar_bytes(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _zip_bytes(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


# None holds a date, so one tree always packs to the same bytes.
_PACKERS: dict[str, Callable[[dict[str, bytes]], bytes]] = {
    ".tar": _tar_bytes,
    ".gz": lambda files: gzip.compress(_tar_bytes(files), mtime=0),
    ".tgz": lambda files: gzip.compress(_tar_bytes(files), mtime=0),
    ".xz": lambda files: lzma.compress(_tar_bytes(files)),
    ".zip": _zip_bytes,
}


def write(snapshot: Snapshot, output: Path) -> None:
    """An archive if the name ends like one, and else a folder."""
    pack = _PACKERS.get(output.suffix.lower())
    if not pack and ".tar." in output.name.lower():
        raise Refusal(f"Cannot write '{output}'. The archives are .tar, .tar.gz, .tgz, .tar.xz and .zip.")
    if not pack and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Refusal(f"'{output}' exists. Name a new folder, or an archive such as engine.tar.gz.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".partial-") as scratch:
        written = Path(scratch) / "snapshot"
        if pack:
            written.write_bytes(pack(snapshot.with_manifest()))
        else:
            write_files(snapshot.with_manifest(), written)
        written.replace(output)
