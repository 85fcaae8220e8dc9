"""The arguments that several subcommands share."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any, TextIO

from .. import arguments
from ..errors import ArgumentError
from ..model import Model
from ..safe_files import expanded, explained
from ..sampling import SamplingOptions

# The flag, its keyword in the API, its type and its help.
_SAMPLING_FLAGS = [
    ("--temp", "temperature", float, "0 always takes the likeliest token (default 0.8)"),
    ("--top-k", "top_k", int, "keep this many tokens; 0 keeps all (default 40)"),
    ("--top-p", "top_p", float, "keep this much of the probability (default 0.95)"),
    ("--min-p", "min_p", float, "drop tokens below this share of the likeliest (default 0)"),
    ("--repeat-penalty", "repeat_penalty", float, "1 is no penalty (default 1)"),
    ("--repeat-last-n", "repeat_last_n", int, "tokens that the penalties look at; -1 is all (default 64)"),
    ("--frequency-penalty", "frequency_penalty", float, "taken from a logit for each use (default 0)"),
    ("--presence-penalty", "presence_penalty", float, "taken from a logit once (default 0)"),
]

_FLAGS = {keyword: flag for flag, keyword, _, _ in _SAMPLING_FLAGS} | {
    "seed": "--seed",
    "n_ctx": "-c",
    "n_threads": "-t",
    "n_gpu_layers": "-ngl",
    "revision": "--revision",
    "cache_dir": "--cache-dir",
}
_PHRASES = {
    "pass token=..., set": "set",
    "a Jinja template's text as Model(..., chat_template=)": "a Jinja template with --chat-template-file",
    "open it with vocab_only=True": "run 'llama-cpp tokenize'",
}
# Only where a message names a setting: the same word in a path or a quoted value must stay.
_KEYWORD = re.compile(r"^\w+(?= must | cannot |=)|(?:(?<=, or raise )|(?<=, or set )|(?<=\. Pass ))\w+")


def in_flags(message: str) -> str:
    """A message of the library's, with the command's flags in place of Python's keywords."""
    for phrase, ours in _PHRASES.items():
        message = message.replace(phrase, ours)
    message = _KEYWORD.sub(lambda word: _FLAGS.get(word[0], word[0]), message)
    return re.sub(r"^(-[\w-]+)=", r"\1 ", message)


def add_source(parser: argparse.ArgumentParser, meaning: str | None = None) -> None:
    meaning = meaning or "a GGUF file, a folder, or a hub id owner/name[:TYPE]"
    parser.add_argument("source", metavar="SOURCE", help=meaning)
    hub = parser.add_argument_group("hub", "A gated repository needs HF_TOKEN in the environment.")
    hub.add_argument("--revision", help="a branch, tag or commit")
    hub.add_argument("--cache-dir", metavar="FOLDER", help="where downloads and conversions are kept")


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.revision, "cache_dir": args.cache_dir}


def add_engine(parser: argparse.ArgumentParser) -> None:
    engine = parser.add_argument_group("engine")
    engine.add_argument(
        "-c", "--ctx-size", type=int, default=0, metavar="N", help="positions (default: the trained length)"
    )
    engine.add_argument("-t", "--threads", type=int, metavar="N", help="default: the cores that may be used")
    engine.add_argument("-ngl", "--n-gpu-layers", type=int, metavar="N", help="this build runs on the CPU")
    engine.add_argument("--no-mmap", action="store_true", help="read the file into memory")


def open_model(args: argparse.Namespace, **fields: Any) -> Model:
    return Model(
        args.source,
        n_ctx=args.ctx_size,
        n_threads=args.threads,
        n_gpu_layers=args.n_gpu_layers,
        use_mmap=not args.no_mmap,
        **source_options(args),
        **fields,
    )


def add_sampling(parser: argparse.ArgumentParser, n_predict: int) -> None:
    sampling = parser.add_argument_group("sampling", "A model's own settings replace these defaults.")
    sampling.add_argument(
        "-n",
        "--n-predict",
        type=int,
        default=n_predict,
        metavar="N",
        help="the most tokens to generate; -1 is no limit but the context's (default %(default)s)",
    )
    sampling.add_argument("-s", "--seed", type=int, metavar="N", help="default: a random one")
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="end before this; may be repeated")
    for flag, keyword, kind, meaning in _SAMPLING_FLAGS:
        sampling.add_argument(flag, dest=keyword, type=kind, metavar="N", help=meaning)


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {keyword: getattr(args, keyword) for keyword in SamplingOptions.__annotations__}
    n_predict = arguments.integer("-n", args.n_predict, -1)
    return options | {"max_tokens": None if n_predict == -1 else n_predict}


def add_text(parser: argparse.ArgumentParser, name: str, meaning: str) -> None:
    parser.add_argument("text", metavar=name, nargs="?", help=f"{meaning}; - is standard input")
    parser.add_argument("-f", "--file", type=Path, help=f"read {name} from this file")


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise ArgumentError("Standard input is closed. Give a text after the model, or --file.")
    return sys.stdin


def read_text(args: argparse.Namespace) -> str | None:
    """The text that the arguments name, if any."""
    text: str | None = args.text
    if args.file is None:
        return standard_input().read() if text == "-" else text
    if text is not None:
        raise ArgumentError("Give the text or --file, not both.")
    return read_file(args.file)


def require_text(args: argparse.Namespace) -> str:
    """As `read_text`, but a pipe needs no `-`."""
    if (text := read_text(args)) is not None:
        return text
    if sys.stdin is None or sys.stdin.isatty():
        raise ArgumentError("Give a text after the model, or --file, or pipe it in.")
    return sys.stdin.read()


def read_file(path: Path) -> str:
    with explained("read", path):
        return Path(expanded(path)).read_text(encoding="utf-8-sig")
