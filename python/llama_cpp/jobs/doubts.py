"""Keeps failures that may be the machine's out of the journal, until another line shows that it works."""

import json
from collections.abc import Iterator

from ..errors import EngineError
from .records import Result

MAX_DOUBTFUL = 20  # with no success after them; then the cause is not in the lines


def settled(batches: Iterator[list[Result]], n_lines: int) -> Iterator[list[Result]]:
    held: list[Result] = []
    for results in batches:
        n_lines -= len(results)
        has_success = not all(result.has_failed for result in results)
        yield [result for result in results if not result.is_doubtful] + (held if has_success else [])
        held = ([] if has_success else held) + [result for result in results if result.is_doubtful]
        if n_lines and len(held) >= MAX_DOUBTFUL and not has_success:
            cause = json.loads(held[-1].record)["error"]["message"]
            raise EngineError(
                f"{len(held)} lines in a row failed: {cause} If memory is short, lower -np or --actors. "
                "Then run again, and the job goes on with these lines."
            )
    yield held
