"""How far a file has been written."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int], object]  # is given the tensors' bytes so far, and in all


@contextmanager
def progress_bar(title: str, *, shown: bool) -> Iterator[Progress | None]:
    """A bar on standard error. It appears with the first report, so an early error stands alone."""
    if not shown:
        yield None
        return
    from tqdm import tqdm

    bar = None

    def report(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            print(title, file=sys.stderr)
            bar = tqdm(total=total, unit="B", unit_scale=True)
        bar.update(done - bar.n)

    try:
        yield report
    finally:
        if bar is not None:
            bar.close()
