"""Write a GGUF in another type, such as Q4_K_M."""

import argparse

from .. import sources
from ..quantizing import ModelQuantizeParams
from ..quantizing.file_types import TYPE_NAMES, check_type
from ..quantizing.progress import progress_bar
from ..safe_files import check_output, output_file
from . import options

_COPY = "COPY"
_SOURCE_TYPE = "F16"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(
        parser, f"a GGUF file, a folder, or a hub id owner/name[:TYPE] (default {_SOURCE_TYPE})"
    )
    parser.add_argument("output", metavar="OUTPUT", help="the file to write")
    parser.add_argument(
        "type", metavar="TYPE", help=f"one of {', '.join(TYPE_NAMES)}; {_COPY} changes no tensor"
    )
    parser.add_argument("--imatrix", metavar="FILE", help="an importance matrix from llama-imatrix")
    parser.add_argument("--allow-requantize", action="store_true", help="take a source that is quantized")
    parser.add_argument("--leave-output-tensor", action="store_true", help="copy output.weight as it is")
    parser.add_argument("--pure", action="store_true", help="give all matrices one type, not a mix")
    parser.add_argument("--keep-split", action="store_true", help="write as many parts as the source has")
    parser.add_argument(
        "-t", "--threads", type=int, default=0, metavar="N", help="default: the cores that may be used"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> None:
    from ..quantizing.files import quantize_file

    params = ModelQuantizeParams(
        n_thread=args.threads,
        allow_requantize=args.allow_requantize,
        quantize_output_tensor=not args.leave_output_tensor,
        only_copy=args.type.upper() == _COPY,
        pure=args.pure,
        keep_split=args.keep_split,
        imatrix=args.imatrix,
    )
    if not params.only_copy:
        params.ftype = check_type(args.type)
    output = output_file(args.output, "OUTPUT")
    check_output(output)  # before a download
    source = sources.resolve(args.source, default_type=_SOURCE_TYPE, **options.source_options(args))
    title = (
        f"Copying {source.name}"
        if params.only_copy
        else f"Quantizing {source.name} to {check_type(args.type)}"
    )
    with progress_bar(title, shown=not args.quiet) as report:
        written = quantize_file(source, output, params, report)
    print(*written, sep="\n")
