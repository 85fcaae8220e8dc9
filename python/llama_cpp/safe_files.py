"""File access with clear errors, in which a crash or a second process never leaves a partial file."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .errors import ArgumentError, ArgumentTypeError, FileAccessError, LlamaError

_PARTIAL = ".llama_cpp-{}.partial"


def expanded(path: str | os.PathLike[str]) -> str:
    """With the home folder for `~`. `Path.expanduser` raises for an unknown user, and drops `./`."""
    return os.path.expanduser(path)  # noqa: PTH111


def path_text(value: object, what: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"{what} must be a string or a path, not {type(value).__name__}.")
    text = os.fsdecode(value)
    if not text or "\0" in text:
        raise ArgumentError(f"{what} cannot be {text!r}.")
    return expanded(text)


def output_file(value: object, what: str) -> Path:
    """A file to write. `Path` drops a last separator, and would turn a folder's name into a file's."""
    text = path_text(value, what)
    if os.path.basename(text) in ("", os.curdir):  # noqa: PTH119
        raise FileAccessError(f"Cannot write '{text}': it names a folder. Add the name of the file.")
    return Path(text)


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


def check_output(output: Path) -> Path:
    """The file that writing to `output` would replace, past any links."""
    with explained("write", output):
        target = Path(expanded(output)).resolve()
        if target.exists() and not target.is_file():
            raise FileAccessError(f"Cannot write '{output}': it is not a regular file.")
        if not target.parent.is_dir():
            raise FileAccessError(f"Cannot write '{output}': the folder '{target.parent}' does not exist.")
    return target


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
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Give a temporary path to write, which becomes `path` if the block ends well.

    With `durable`, it is on the disk by then, so that not even a power cut leaves a partial file.
    """
    partial = path.with_name(_PARTIAL.format(os.urandom(8).hex()))
    with explained("write", path), _owning(partial):
        for leftover in path.parent.glob(_PARTIAL.format("*")):
            with suppress(OSError), _owning(leftover):  # removes it, unless its writer is alive
                pass
        yield partial
        if durable:
            with partial.open("r+b") as file:
                os.fsync(file)
        partial.replace(path)
