"""Print a vector for each text, as JSON."""

import argparse
import json
from pathlib import Path

from ..errors import ArgumentError
from . import engine, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument(
        "texts", metavar="TEXT", nargs="*", help="with none, or -, each line of the input is one"
    )
    parser.add_argument("-f", "--file", type=Path, help="each line of this file is a text")
    parser.add_argument(
        "--pooling",
        type=str.lower,
        choices=["mean", "cls", "last"],
        help="default: the model's own, else mean",
    )
    parser.add_argument("--no-normalize", action="store_true", help="do not scale each vector to length 1")
    parser.add_argument("--truncate", action="store_true", help="cut a text that the context cannot hold")
    engine.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    texts = _read_texts(args)
    with engine.open_model(args, pooling_type=args.pooling or "unspecified") as model:
        vectors = model.embed(texts, normalize=not args.no_normalize, truncate=args.truncate)
    print("[")
    for n_left, vector in zip(reversed(range(len(vectors))), vectors, strict=True):
        # By way of text, a value keeps only the digits that 32 bits hold.
        print(json.dumps([float(str(value)) for value in vector]) + ("," if n_left else ""))
    print("]")


def _read_texts(args: argparse.Namespace) -> list[str]:
    texts: list[str] = args.texts
    if "-" in texts and len(texts) > 1:
        raise ArgumentError("Give texts or -, not both.")
    if texts and texts != ["-"] and args.file is None:
        return texts
    content = options.require_text(argparse.Namespace(text=next(iter(texts), None), file=args.file))
    return [line for line in content.split("\n") if line.strip()]
