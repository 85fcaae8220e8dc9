"""Swaps the engine's folder, and keeps what it replaces, so that a kill at any moment loses nothing.

Each upgrade has a numbered folder, with a `tree` and a record of the checksums before and after. One
exchange of that tree with the engine is the whole upgrade, and a second is the whole rollback. `settle`
looks at which side the tree holds and does the rest, whether the exchange was just now or before a kill.
"""

import ctypes
import errno
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from . import Refusal, changelog
from .folders import move_strays, read_own
from .git import ENGINE
from .snapshot import Checksums, Snapshot, write_files

FORMAT_VERSION = 1


class Record(NamedTuple):
    old_version: str
    old: Checksums
    new: Checksums
    changelog: str


def _exchange_at_once(a: Path, b: Path) -> bool:
    """False where the system or the file system has no such call."""
    if sys.platform == "win32":
        return False
    libc, first, second = ctypes.CDLL(None), os.fsencode(a), os.fsencode(b)
    swap, current_folder = 2, -100  # RENAME_EXCHANGE and RENAME_SWAP; AT_FDCWD
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(current_folder, first, current_folder, second, swap)
    return hasattr(libc, "renamex_np") and not libc.renamex_np(first, second, swap)


def _refresh_times(incoming: Path, outgoing: Path) -> None:
    """Builds go by file times, so a file that differs must look new, and one that does not need not."""
    before = read_own(outgoing).files
    for name, data in read_own(incoming).files.items():
        if before.get(name) == data:
            status = (outgoing / name).stat()
            os.utime(incoming / name, ns=(status.st_atime_ns, status.st_mtime_ns))
        else:
            os.utime(incoming / name)


class History:
    def __init__(self, checkout: Path) -> None:
        self.engine = checkout / ENGINE
        self.changelog = checkout / "CHANGELOG.md"
        self.folder = checkout / "vendor/.upgrades"  # on the engine's file system, as a rename needs
        self._scratch = self.folder / "scratch"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps other runs out, and first finishes what a killed one left."""
        self.folder.mkdir(exist_ok=True)
        (self.folder / ".gitignore").write_text("*\n")
        # SQLite's is the standard library's one lock that every system has, and frees after a kill.
        with closing(sqlite3.connect(self.folder / "lock", timeout=0)) as lock:
            try:
                lock.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                raise Refusal("Another vendor.py is at work in this checkout. Wait for it to end.") from None
            self._settle()
            try:
                yield
            finally:
                self._settle()

    def last(self) -> Record | None:
        return self._record(self._step(0)) if self._count() else None

    def new_folder(self) -> Path:
        """An empty folder that lasts while the history is held."""
        self._scratch.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def replace(self, old: Snapshot, new: Snapshot, changelog_line: str) -> None:
        record = Record(
            old.version, old.checksums, new.checksums, changelog.insertion(self.changelog, changelog_line)
        )
        staged = self.new_folder()
        write_files(new.files, staged / "tree")
        (staged / "record.json").write_text(json.dumps({"format": FORMAT_VERSION, **record._asdict()}))
        staged.rename(self._step(1))
        self.exchange()

    def exchange(self) -> None:
        """Swaps the engine with the last upgrade's tree."""
        step = self._step(0)
        _refresh_times(step / "tree", self.engine)
        if not _exchange_at_once(step / "tree", self.engine):
            self._set_aside(step / "aside")
            (step / "tree").rename(self.engine)
            (step / "aside").rename(step / "tree")

    def forget_last(self) -> None:
        self._step(0).rename(self.new_folder() / "dropped")

    def _set_aside(self, aside: Path) -> None:
        try:
            self.engine.rename(aside)
        except OSError as error:
            if error.errno != errno.EXDEV:  # a folder of a container's image cannot be renamed
                raise
            shutil.copytree(self.engine, self.new_folder() / "copy", symlinks=True).rename(aside)
            shutil.rmtree(self.engine)

    def _end_renames(self, step: Path) -> None:
        aside = step / "aside"
        if not (step / "tree").exists():
            aside.rename(step / "tree")
            return
        # The engine is gone, partly gone, or put back by git.
        if not read_own(self.engine).files.items() <= read_own(aside).files.items():
            raise Refusal(f"A killed run left the engine in '{aside}', and {ENGINE} differs. Delete one.")
        if self.engine.exists():
            move_strays(self.engine, aside)
            shutil.rmtree(self.engine)
        aside.rename(self.engine)

    def _count(self) -> int:
        return max((int(path.name) for path in self.folder.glob("*") if path.name.isdigit()), default=0)

    def _step(self, past_last: int) -> Path:
        return self.folder / str(self._count() + past_last)

    def _record(self, step: Path) -> Record:
        try:
            fields = json.loads((step / "record.json").read_text())
            if fields.pop("format") != FORMAT_VERSION:
                raise Refusal(f"A newer vendor.py wrote '{step}'. Use that one, or delete the folder.")
            return Record(**fields)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise Refusal(f"The record in '{step}' is damaged. Delete that folder to go on.") from None

    def _settle(self) -> None:
        if record := self.last():
            step = self._step(0)
            if (step / "aside").exists():
                self._end_renames(step)
            move_strays(step / "tree", self.engine)
            if read_own(step / "tree").checksums == record.new:  # not swapped in, or swapped back
                if (step / "logged").exists():
                    changelog.remove(self.changelog, record.changelog, self.new_folder())
                self.forget_last()
            elif not (step / "logged").exists():
                changelog.add(self.changelog, record.changelog, self.new_folder())
                (step / "logged").touch()
        with suppress(OSError):  # a killed run's compiler may still be writing there
            shutil.rmtree(self._scratch)
