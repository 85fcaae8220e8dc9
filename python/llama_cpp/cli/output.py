"""Results go to standard output, and all else to standard error."""

import sys
from collections.abc import Iterable

from ..stream import Stream

PROGRAM = "llama-cpp"


def note(message: str) -> None:
    print(f"{PROGRAM}: {' '.join(message.splitlines())}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """`text` on one line. What a model file holds must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def print_table(rows: Iterable[tuple[str, object]]) -> None:
    cells = [(printable(name), printable(str(value))) for name, value in rows]
    width = max((len(name) for name, _ in cells), default=0)
    for name, value in cells:
        print(f"{name:<{width}}  {value}")


def print_stream(stream: Stream, max_tokens: int | None) -> None:
    """Show each piece as it comes, end the line, and tell if the context cut the text short."""
    piece = ""
    with stream:
        try:
            for piece in stream:
                print(piece, end="", flush=True)
        finally:
            if (piece or stream.result is not None) and not piece.endswith("\n"):
                print(flush=True)
    result = stream.result
    if result is not None and result.finish_reason == "length" and len(result.tokens) != max_tokens:
        note(f"The text ends here because the context of {result.usage['total_tokens']} tokens is full.")


def size_text(n_bytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if n_bytes >= size:
            return f"{n_bytes / size:.1f} {unit}"
    return f"{n_bytes} B"
