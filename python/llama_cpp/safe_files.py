"""Writing files so that a crash, a full disk or a second process never leaves a partial one in place."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import FileAccessError, LlamaError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Raise the system's errors as ours. `action` is a verb, such as "read"."""
    try:
        yield
    except LlamaError:
        raise
    except OSError as error:
        failure = FileAccessError(f"Cannot {action} '{path}': {error.strerror or error}.")
        failure.errno = error.errno
        raise failure from error


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make `path`, hold it against other threads and processes, and then remove it.

    The system frees the lock of a process that is killed, and the next holder takes over its file.
    """
    while True:
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                # The holder that we waited for has removed or renamed the file that it locked.
                if _still_names(path, file.fileno()):
                    yield
                    return
            finally:
                if _still_names(path, file.fileno()):
                    path.unlink()
                fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a forked child has the file


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write, which becomes `path` if the block ends well."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with explained("write", path), locked(partial):
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file)
        partial.replace(path)
