"""Results go to standard output, and all else to standard error."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from ..completion import Completion
from ..stream import Stream

PROGRAM = "llama-cpp"
_DIM = "\x1b[2m{}\x1b[0m"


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


class _Line:
    """Pieces of text on their way to a file, whose last line may need ending."""

    def __init__(self, file: TextIO, style: str = "{}") -> None:
        self._file, self._style = file, style
        self.last = ""

    def write(self, text: str) -> None:
        print(self._style.format(text), end="", file=self._file, flush=True)
        self.last = text

    def end(self) -> None:
        if self.last and not self.last.endswith("\n"):
            self.write("\n")


def print_stream(stream: Stream, keywords: Mapping[str, Any]) -> None:
    """Show each piece as it comes, end the line, and tell if the text was cut short. `keywords` made it."""
    can_dim = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    answer, thoughts = _Line(sys.stdout), _Line(sys.stderr, _DIM if can_dim else "{}")
    with stream:
        try:
            for piece in stream:
                if thought := getattr(piece, "reasoning", ""):
                    thoughts.write(thought)
                elif piece:
                    thoughts.end()
                    answer.write(piece)
        finally:
            thoughts.end()
            if stream.result is not None and not answer.last:
                answer.write("\n")
            answer.end()
    if stream.result is not None and stream.result.finish_reason == "length":
        _note_cut(stream.result, keywords)


def _note_cut(result: Completion, keywords: Mapping[str, Any]) -> None:
    form = "grammar" if keywords["grammar"] else "schema" if keywords["json_schema"] else None
    if len(result.tokens) != keywords["max_tokens"]:
        full = f"The text ends here because the context of {result.usage['total_tokens']} tokens is full"
        note(f"{full}, so it may not fit the {form}. Raise -c." if form else f"{full}.")
    elif result.reasoning and not result:
        note("The model was still thinking when its tokens ran out. Raise -n, or pass --reasoning off.")
    elif form:
        note(f"The text was cut at {len(result.tokens)} tokens, so it may not fit the {form}. Raise -n.")


def size_text(n_bytes: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if n_bytes >= size:
            return f"{n_bytes / size:.1f} {unit}"
    return f"{n_bytes} B"
