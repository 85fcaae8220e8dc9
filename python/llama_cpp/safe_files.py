"""File access with clear errors, in which a crash or a second process never leaves a partial file."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import FileAccessError, LlamaError

_PARTIAL = ".llama_cpp-{}.partial"


def expanded(path: str | os.PathLike[str]) -> str:
    """With the home folder for `~`. `Path.expanduser` raises for an unknown user, and drops `./`."""
    return os.path.expanduser(path)  # noqa: PTH111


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


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock file `path` against other threads and processes.

    Without `wait`, a lock that is held raises `TimeoutError`. The system frees that of a killed process.
    """
    from filelock import FileLock

    with FileLock(path, timeout=-1 if wait else 0):
        yield


@contextmanager
def _owning(partial: Path) -> Iterator[None]:
    """Hold a temporary file's lock, and then remove both. No other writer ever uses that name."""
    lock = partial.with_suffix(".lock")
    with ExitStack() as removals, locked(lock, wait=False):
        for path in (lock, partial):
            removals.callback(path.unlink, missing_ok=True)  # after the release, as Windows needs
        yield


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary path to write, which becomes `path` if the block ends well."""
    partial = path.with_name(_PARTIAL.format(os.urandom(8).hex()))
    with explained("write", path), _owning(partial):
        for leftover in path.parent.glob(_PARTIAL.format("*")):
            with suppress(OSError), _owning(leftover):  # removes it, unless its writer is alive
                pass
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file)
        partial.replace(path)
