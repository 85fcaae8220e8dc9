"""The entry point of the `llama-cpp` command."""

import sys
from collections.abc import Sequence

EXIT_INTERRUPTED = 130  # what a shell reports for a program that SIGINT ended


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from .commands import run  # here, so that Ctrl-C during its imports is quiet too

        return run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
