"""Convert safetensors to a GGUF file."""

import argparse

from .. import sources
from ..convert import DEFAULT_TYPE
from ..quantizing.file_types import TYPE_NAMES
from ..safe_files import output_file
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser, "a folder or a hub id owner/name, either with an optional :TYPE")
    parser.add_argument("output", metavar="OUTPUT", help="the file to write")
    parser.add_argument("--type", help=f"one of {', '.join(TYPE_NAMES)} (default {DEFAULT_TYPE})")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> None:
    output = output_file(args.output, "OUTPUT")
    sources.convert_source(
        args.source, output, args.type, progress=not args.quiet, **options.source_options(args)
    )
    print(output)
