"""The user's side of a conversation, from a terminal or a pipe."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TextIO

from .output import note


def read_turns(source: TextIO) -> Iterator[str]:
    """Each line that is not blank is a turn. One that ends in a backslash goes on in the next."""
    at_terminal = source.isatty()
    if at_terminal:
        _set_up_editing()
        note("End a line with \\ to continue it. Ctrl-C clears a message or stops a reply. Ctrl-D leaves.")

    def piped_line(prompt: str) -> str:
        if line := source.readline():
            return line.removesuffix("\n")
        raise EOFError

    has_ended = False
    while not has_ended:
        try:
            turn, has_ended = _read_turn(_typed_line if at_terminal else piped_line)
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            print(file=sys.stderr)
            continue
        if has_ended and at_terminal:
            print(file=sys.stderr)
        if turn.strip():
            yield turn


def _read_turn(read_line: Callable[[str], str]) -> tuple[str, bool]:
    """The turn, and whether the input ended with it."""
    lines: list[str] = []
    try:
        while (line := read_line(". " if lines else "> ")).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines), True
    return "\n".join([*lines, line]), False


def _set_up_editing() -> None:
    with suppress(ImportError):
        import readline  # gives `input` editing and recall

        if "libedit" not in (readline.__doc__ or ""):
            # A paste then joins the line being typed, with its line ends. Python turns this off.
            readline.parse_and_bind("set enable-bracketed-paste on")


def _typed_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # the prompt is no result
    return input()
