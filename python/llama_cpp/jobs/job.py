"""A job's files: what may be resumed or replaced, and the order of writes that survives a crash.

A finished job's journal shrinks to its header and the output's digest, by which a later run knows it.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from ..errors import ArgumentError, FileAccessError
from ..protocol import Json
from ..safe_files import check_output, explained, locked, replacing
from .doubts import settled
from .input_file import InputFile
from .journal import Journal, has_results, read_header, write_header
from .worker import Pool


class Summary(NamedTuple):
    n_lines: int
    n_earlier: int  # that earlier runs did
    n_failed: int
    first_failed: int | None


def _differing(old: Json, new: Json) -> list[str]:
    """By their JSON, in which a tuple is a list and a key is a string."""
    return [name for name in old | new if json.dumps(old.get(name)) != json.dumps(new.get(name))]


def _recalled(settings: Json) -> str:
    listed = ", ".join(f"{name}={value!r:.40}" for name, value in settings.items())
    return f", with {listed}" if listed else ""


class Job:
    """`settings` are the flags that change results. Those at their defaults are left out."""

    def __init__(self, lines: InputFile, output: Path, settings: Json, *, overwrite: bool) -> None:
        self._lines, self._output, self._overwrite = lines, output, overwrite
        self._journal_path = output.with_name(f"{output.name}.journal")
        self._header: Json = {"input": lines.digest, "settings": settings}
        self._saved = read_header(self._journal_path)
        self._can_resume()  # so that a refusal need not wait for the model

    @classmethod
    @contextmanager
    def open(cls, source: Path, output: Path, settings: Json, *, overwrite: bool = False) -> Iterator[Self]:
        output = check_output(output)
        with ExitStack() as stack:
            with explained("read", source):
                if source.exists() and not source.is_file():
                    raise FileAccessError(f"'{source}' is not a regular file, and a job must read it again.")
                file = stack.enter_context(source.open("rb"))
                if output.exists() and output.samefile(source):
                    raise ArgumentError(f"'{source}' is both the input and the output. Name another output.")
            with explained("write", output):
                try:
                    stack.enter_context(locked(output.with_name(f".{output.name}.lock"), wait=False))
                except TimeoutError:
                    raise FileAccessError(
                        f"Another run is writing '{output}'. Wait for it, or name another output."
                    ) from None
            yield cls(InputFile(source, file), output, settings, overwrite=overwrite)

    def __len__(self) -> int:
        return len(self._lines)

    def _output_digest(self) -> str | None:
        """`None` where there is nothing to lose."""
        with explained("read", self._output):
            if not self._output.exists() or not self._output.stat().st_size:
                return None
            with self._output.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

    def _exists_error(self, why: str = "") -> FileAccessError:
        return FileAccessError(
            f"'{self._output}' exists{why}. Name another output, or pass --overwrite to replace it."
        )

    def _changes(self, saved: Json) -> str:
        changes = ["input"] if saved["input"] != self._header["input"] else []
        for part in self._header.keys() & {"model", "settings"}:
            changes += _differing(saved[part], self._header[part])
        return ", ".join(sorted(changes))

    def _can_resume(self) -> bool:
        """Whether the journal is this job's. It raises where a new start would cost earlier work."""
        saved = self._saved
        is_finished = saved is not None and "finished" in saved
        changes = self._changes(saved) if saved else ""
        if saved and not is_finished and not changes:
            return True
        if self._overwrite:
            return False
        if saved and not is_finished and has_results(self._journal_path):
            raise ArgumentError(
                f"'{self._journal_path}' holds the results of a job that differs in: {changes}. To go on, "
                f"run it as it was{_recalled(saved['settings'])}. "
                "To drop them and start again, pass --overwrite."
            )
        if (digest := self._output_digest()) is None:
            return False
        if not (saved and is_finished):
            raise self._exists_error()
        if changes:
            raise self._exists_error(f", from a job that differs in: {changes}")
        if digest != saved["finished"]["output"]:
            raise self._exists_error(", and was edited since its job finished")
        return True

    def run(self, pool: Pool, on_progress: Callable[[int, int], None]) -> Summary:
        """`on_progress` gets how many lines are done and how many of them failed, first before any work."""
        self._header["model"] = pool.identity()
        if not self._can_resume():
            write_header(self._journal_path, self._header)
        elif self._saved and (finished := self._saved.get("finished")):
            return Summary(len(self), len(self), finished["n_failed"], finished["first_failed"])
        with closing(Journal(self._journal_path, len(self))) as journal:
            n_earlier = journal.n_done
            if n_earlier < len(self) and not self._overwrite and self._output_digest():
                raise self._exists_error()
            on_progress(journal.n_done, journal.n_failed)
            left = (line for line in self._lines if not journal.has(line.number))
            for results in settled(pool.run(left, len(self) - n_earlier), len(self) - n_earlier):
                journal.append(results)
                on_progress(journal.n_done, journal.n_failed)
        return Summary(len(self), n_earlier, journal.n_failed, self._finish(journal))

    def _finish(self, journal: Journal) -> int | None:
        """Write the output, and give the number of the first line that failed."""
        digest, first_failed = hashlib.sha256(), None
        with replacing(self._output) as partial:
            with partial.open("wb") as file:
                for number, has_failed, record, _ in journal.in_order():
                    file.write(line := record + b"\n")
                    digest.update(line)
                    first_failed = first_failed or (number if has_failed else None)
            # The same bytes are there if a run was killed just after it renamed them.
            if not self._overwrite and self._output_digest() not in (None, digest.hexdigest()):
                raise self._exists_error()
        self._sync_folder()
        finished = {"output": digest.hexdigest(), "n_failed": journal.n_failed, "first_failed": first_failed}
        write_header(self._journal_path, self._header | {"finished": finished})
        return first_failed

    def _sync_folder(self) -> None:
        """The output's name must be on the disk before the journal gives up the results."""
        if os.name == "posix":
            with explained("write", self._output):
                folder = os.open(self._output.parent, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)
