"""The arguments that name a model and a text."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..errors import ArgumentError
from ..safe_files import expanded, explained


def add_source(parser: argparse.ArgumentParser, meaning: str | None = None) -> None:
    meaning = meaning or "a GGUF file, a folder, or a hub id owner/name[:TYPE]"
    parser.add_argument("source", metavar="SOURCE", help=meaning)
    hub = parser.add_argument_group("hub", "A gated repository needs HF_TOKEN in the environment.")
    hub.add_argument("--revision", help="a branch, tag or commit")
    hub.add_argument("--cache-dir", metavar="FOLDER", help="where downloads and conversions are kept")


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.revision, "cache_dir": args.cache_dir}


def is_local(source: str) -> bool:
    """Whether it is a path that exists, with or without a `:TYPE`."""
    return any(Path(expanded(text)).exists() for text in (source, source.rpartition(":")[0]) if text)


def source_name(source: str) -> str:
    """What to call the model before others, who need not learn where its file is."""
    return Path(expanded(source)).absolute().name.removesuffix(".gguf") if is_local(source) else source


def add_text(parser: argparse.ArgumentParser, name: str, meaning: str) -> None:
    parser.add_argument("text", metavar=name, nargs="?", help=f"{meaning}; - is standard input")
    parser.add_argument("-f", "--file", type=Path, help=f"read {name} from this file")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("it is not a JSON object")
    return value


@contextmanager
def _decoding(subject: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        # The error's position counts from the last block that was read, so it would mislead.
        raise ArgumentError(
            f"{subject} is not UTF-8 text: the byte 0x{error.object[error.start]:02X} begins no whole "
            "character. Convert it to UTF-8."
        ) from None


@contextmanager
def standard_input() -> Iterator[TextIO]:
    if sys.stdin is None:
        raise ArgumentError("Standard input is closed. Give a text after the model, or --file.")
    with _decoding("Standard input"):
        yield sys.stdin


def _read_standard_input() -> str:
    with standard_input() as source:
        return source.read()


def read_text(args: argparse.Namespace) -> str | None:
    """The text that the arguments name, if any."""
    text: str | None = args.text
    if args.file is None:
        return _read_standard_input() if text == "-" else text
    if text is not None:
        raise ArgumentError("Give the text or --file, not both.")
    return read_file(args.file)


def require_text(args: argparse.Namespace) -> str:
    """As `read_text`, but a pipe needs no `-`."""
    if (text := read_text(args)) is not None:
        return text
    if sys.stdin is None or sys.stdin.isatty():
        raise ArgumentError("Give a text after the model, or --file, or pipe it in.")
    return _read_standard_input()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with explained("read", path):
        file = Path(expanded(path)).open(encoding="utf-8-sig")  # noqa: SIM115
    with file, _decoding(f"'{path}'"):
        yield file


def read_file(path: Path) -> str:
    with open_text(path) as file, explained("read", path):
        return file.read()
