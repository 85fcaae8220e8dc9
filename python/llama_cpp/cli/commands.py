"""Parses the arguments, runs a subcommand, and turns its failure into a line and a status.

A subcommand is a module here with `add_arguments(parser)` and `run(args)`, listed in `COMMANDS`. Its
docstring is its help.
"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import LlamaError
from . import (
    batch,
    bench,
    chat,
    convert,
    doctor,
    embed,
    generate,
    info,
    perplexity,
    quantize,
    serve,
    tokenize,
)
from .output import PROGRAM, note
from .wording import in_flags

COMMANDS = [generate, chat, embed, batch, serve, tokenize, info, convert, quantize, perplexity, bench, doctor]

EXIT_ERROR, EXIT_USAGE = 1, 2
EXIT_BROKEN_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"error: {message}. See '{self.prog} --help'.")
        sys.exit(EXIT_USAGE)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog=PROGRAM, description="Run GGUF language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    by_name = {}
    for command in COMMANDS:
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        by_name[name] = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        by_name[name].set_defaults(run=command.run)
        command.add_arguments(by_name[name])
    if argv and argv[0] in by_name:
        # Only this way may a flag stand between the source and a prompt that is optional.
        return by_name[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)


def _set_up_streams() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def _discard_output() -> None:
    """Python flushes again at exit, and would complain of the same failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run(argv: Sequence[str]) -> int:
    if sys.stderr is None:  # it was closed, and `print` would put the notes among the results
        sys.stderr = io.StringIO()
    if sys.stdout is None:
        note("error: Standard output is closed. To discard it, send it to /dev/null.")
        return EXIT_ERROR
    try:
        args = _parse(argv)
        _set_up_streams()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {in_flags(str(message))}")
            status: int | None = args.run(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        _discard_output()
        return EXIT_BROKEN_PIPE
    except (LlamaError, MemoryError) as error:
        note(f"error: {in_flags(str(error)) or 'Out of memory.'}")
    except OSError as error:  # such as a full disk under standard output
        note(f"error: {error}")
        _discard_output()
    return EXIT_ERROR
