"""Print a text's token ids."""

import argparse

from ..model import Model
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_text(parser, "TEXT", "the text to split")
    parser.add_argument("--pieces", action="store_true", help="print a line for each token, with its text")
    parser.add_argument("--no-bos", action="store_true", help="add no BOS, even if the model asks for it")
    parser.add_argument("--no-parse-special", action="store_true", help="read control tokens as plain text")


def run(args: argparse.Namespace) -> None:
    text = options.require_text(args)
    with Model(args.source, vocab_only=True, **options.source_options(args)) as model:
        vocabulary = model._loaded().vocabulary
        tokens = vocabulary.encode(text, special=not args.no_parse_special)
        if not args.no_bos:
            tokens = vocabulary.with_bos(tokens)
        if not args.pieces:
            print(tokens)
            return
        for token in tokens:
            data = vocabulary.token_bytes(token, special=True)
            piece = data.decode(errors="replace")
            print(f"{token}\t{piece if piece.encode() == data else data!r}")
