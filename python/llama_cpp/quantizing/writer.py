"""Writes GGUF files: many threads encode, and the caller's thread writes their work in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .. import _native
from ..errors import EngineError
from ..safe_files import replacing
from .header import DEFAULT_ALIGNMENT, header
from .progress import Progress
from .tensors import Bytes, Job, Tensor

_JOBS_AHEAD = 4  # for each thread
_SYNC_BYTES = 32 << 20  # Ctrl-C is not heard during a sync, so none may have much to do


@dataclass(frozen=True)
class Part:
    """One file of a model."""

    path: Path
    keys: Mapping[str, bytes]  # encoded
    tensors: Sequence[Tensor]
    alignment: int = DEFAULT_ALIGNMENT


def write_model(
    parts: Sequence[Part], *, n_threads: int = 0, durable: bool, progress: Progress | None
) -> None:
    """No part takes its name until all are whole. `durable` also waits until they are on the disk."""
    n_threads = n_threads if n_threads > 0 else _native.default_thread_count()
    done, total = 0, sum(tensor.n_bytes for part in parts for tensor in part.tensors)

    def advance(n_bytes: int) -> None:
        nonlocal done
        done += n_bytes
        if progress:
            progress(done, total)

    # Once it has freed a block this large, glibc reuses the jobs' buffers. Else their pages fault in anew.
    np.empty(8 << 20, np.uint8)
    with ExitStack() as renames:
        for part in parts:
            partial = renames.enter_context(replacing(part.path, durable=durable))
            _write_part(partial, part, n_threads, durable, advance)


def _write_part(
    path: Path, part: Part, n_threads: int, durable: bool, advance: Callable[[int], None]
) -> None:
    with path.open("wb") as file, ExitStack() as stack:
        pool = ThreadPoolExecutor(n_threads, "llama_cpp-quantize")
        stack.callback(pool.shutdown, cancel_futures=True)
        jobs = (job for tensor in part.tensors for job in tensor.jobs)
        results = _in_order(pool, jobs, _JOBS_AHEAD * n_threads)

        def pad() -> None:
            file.seek(-file.tell() % part.alignment, os.SEEK_CUR)

        file.write(header(part.keys, part.tensors, part.alignment))
        advance(0)
        synced = 0
        for tensor in part.tensors:
            pad()
            end = file.tell() + tensor.n_bytes
            while file.tell() < end:
                advance(file.write(next(results).data))
                if durable and file.tell() - synced > _SYNC_BYTES:
                    os.fsync(file)
                    synced = file.tell()
        pad()
        file.truncate()


def _in_order(pool: Executor, jobs: Iterable[Job], most_ahead: int) -> Iterator[Bytes]:
    """Unlike `pool.map`, this starts a job only when its result will soon be wanted."""
    started: deque[Future[Bytes]] = deque()
    for job in jobs:
        try:
            started.append(pool.submit(job))
        except RuntimeError as error:
            raise EngineError(f"A thread could not be started to quantize: {error}.") from error
        if len(started) >= most_ahead:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()
