#!/usr/bin/env python3
"""Quantize a GGUF with us and with llama-quantize, and print our size, error and time as ratios of its."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from llama_cpp import _native
from llama_cpp.gguf_file import GGUFFile
from llama_cpp.quantizing.file_types import FILE_TYPES, TYPE_NAMES, check_type
from llama_cpp.quantizing.importance import read_importance
from llama_cpp.quantizing.tensors import Floats, chunks

OUR_PROGRAM = """
import sys, time
from llama_cpp import ModelQuantizeParams, model_quantize
source, output, ftype, n_thread, imatrix = sys.argv[1:]
start = time.perf_counter()
model_quantize(source, output, ModelQuantizeParams(int(n_thread), int(ftype), imatrix=imatrix or None))
print(time.perf_counter() - start)
"""


class Times(NamedTuple):
    call: float  # ours: inside `model_quantize`, with the imports that it makes
    process: float
    cpu: float  # of the whole process


def timed(command: Sequence[str | Path], output: Path) -> Times:
    output.unlink(missing_ok=True)
    os.sync()  # so that neither pays for the other's writing
    start, before = time.perf_counter(), os.times()
    printed = subprocess.run(command, check=True, capture_output=True).stdout
    elapsed, after = time.perf_counter() - start, os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Times(float(printed) if OUR_PROGRAM in command else elapsed, elapsed, cpu)


def squared_error(source: GGUFFile, result: GGUFFile, name: str, importance: Floats | None) -> float:
    """As the `gguf` package decodes both. With `importance`, each column counts by its own."""
    *outer, length = source.tensors[name].shape
    n_rows, total = int(np.prod(outer)), 0.0
    for rows in chunks(n_rows, length):
        exact, rounded = (
            gguf.dequantize(
                file.tensor_bytes(name).reshape(n_rows, -1)[rows],
                gguf.GGMLQuantizationType(file.tensors[name].type),
            )
            for file in (source, result)
        )
        squares = np.square(rounded - exact)
        if importance is not None:
            squares *= importance[np.arange(rows.start, rows.stop) // outer[-1]]
        total += float(squares.sum(dtype=np.float64))
    return total


def ratio(ours: float, theirs: float) -> float:
    return 1.0 if ours == theirs else ours / theirs if theirs else float("inf")


def report(args: argparse.Namespace, type_name: str, folder: Path) -> str:
    outputs = folder / "ours.gguf", folder / "theirs.gguf"
    flags, threads = ["--imatrix", args.imatrix] if args.imatrix else [], str(args.threads)
    ftype = str(int(FILE_TYPES[type_name]))
    commands = (
        [sys.executable, "-c", OUR_PROGRAM, args.source, outputs[0], ftype, threads, args.imatrix or ""],
        [args.peer, *flags, args.source, outputs[1], type_name, threads],
    )
    rounds = [list(map(timed, commands, outputs)) for _ in range(args.rounds)]
    ours, theirs = (Times(*side) for side in np.median(rounds, axis=0))
    sizes = [path.stat().st_size for path in outputs]

    source, files = GGUFFile(args.source), [GGUFFile(path) for path in outputs]
    names = [name for name, tensor in source.tensors.items() if len(tensor.shape) > 1]
    columns = read_importance(args.imatrix).fitted(source, names) if args.imatrix else {}
    errors = np.array([[squared_error(source, f, name, columns.get(name)) for f in files] for name in names])
    n_other_types = sum(files[0].tensors[name].type != files[1].tensors[name].type for name in source.tensors)
    cells = [
        type_name,
        f"{sizes[0] / 2**20:.1f}",
        f"{ratio(*sizes):.4f}",
        n_other_types,
        f"{ratio(*errors.sum(axis=0)) ** 0.5:.4f}",
        f"{max(ratio(*pair) for pair in errors) ** 0.5:.4f}",
        f"{ours.call:.2f}",
        *(f"{ratio(*pair):.2f}" for pair in zip(ours, theirs, strict=True)),
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="an F16 GGUF")
    parser.add_argument("types", nargs="*", type=check_type, help="default: all")
    parser.add_argument("--imatrix", type=Path, help="both use it, and it weighs the errors")
    parser.add_argument("--peer", default=shutil.which("llama-quantize"), help="default: that on the PATH")
    parser.add_argument("--threads", type=int, default=_native.default_thread_count())
    parser.add_argument("--rounds", type=int, default=3, help="the two take turns; the median counts")
    args = parser.parse_intermixed_args()
    if not args.peer:
        parser.error("llama-quantize is not on the PATH. Give --peer")

    # llama-quantize refuses Q2_K_S without an importance matrix.
    types = args.types or [name for name in TYPE_NAMES if args.imatrix or name != "Q2_K_S"]
    print(f"{args.source.name} on {_native.cpu_name()}, {args.threads} threads\n")
    print("| Type | MiB | Size | Other types | RMS error | Worst tensor | Seconds | Call | Process | CPU |")
    print("|---" * 10 + "|")
    for type_name in types:
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(report(args, type_name, Path(folder)), flush=True)
            except subprocess.CalledProcessError as error:
                sys.exit(f"{type_name} failed:\n{error.stderr.decode(errors='replace')[-1000:]}")


if __name__ == "__main__":
    main()
