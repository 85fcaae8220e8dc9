"""Report on this installation and this machine."""

import argparse
import ctypes
import os
import platform
import sys
from collections.abc import Iterator

import numpy as np

from .. import GGML_VERSION, __version__, _native, gpus
from ..backends import open_backend
from ..errors import LlamaError
from ..placement import MEMORY_SHARE
from .output import note, print_table, size_text

_LIBRARIES = ["numpy", "tokenizers", "jinja2", "gguf", "huggingface-hub", "filelock", "tqdm"]
_VARIABLES = ["LLAMA_CPP_CPU", "LLAMA_CPP_REPACK", "LLAMA_CPP_CUBLAS", "CUDA_VISIBLE_DEVICES"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    versions = {name: _version(name) for name in _LIBRARIES}
    problems = [f"{name} is missing. Run: pip install {name}" for name in versions if not versions[name]]
    if other := _version("llama-cpp-python"):
        problems.append(
            f"llama-cpp-python {other} is installed too, and the two packages overwrite each other's files. "
            "Run: pip uninstall llama-cpp-python llama-cpp-native, and then install this package again."
        )
    try:
        in_use = open_backend().name
    except LlamaError as error:
        in_use = "none"
        problems.append(str(error))

    memory = _native.memory_limit()
    rows = [
        ("llama-cpp-native", __version__),
        ("engine", GGML_VERSION),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((name, version or "missing") for name, version in versions.items()),
        ("cpu", _native.cpu_name()),
        ("paths supported", ", ".join(_native.supported_isas())),
        ("path in use", in_use),
        ("threads", _native.default_thread_count()),
        ("memory", f"{size_text(memory)}; without -c, a cache may take {MEMORY_SHARE:.0%} of it"),
        *((name, os.environ[name]) for name in _VARIABLES if name in os.environ),
        *([("metal", gpus.METAL_IS_OFF)] if gpus.USES_METAL else []),
    ]
    print_table(rows)
    sys.stdout.flush()  # so that all this is seen even if a driver ends the process
    print_table((name.ljust(max(len(each) for each, _ in rows)), value) for name, value in _gpu_rows())
    for problem in problems:
        note(f"error: {problem}")
    return 1 if problems else 0


def _gpu_rows() -> Iterator[tuple[str, str]]:
    surveyed = list(gpus.survey())
    for gpu in surveyed:
        if isinstance(gpu, str):
            yield "gpu", f"not used. {gpu}"
            continue
        memory = f"{size_text(gpu.free_bytes)} free of {size_text(gpu.total_bytes)}"
        yield f"gpu {gpu.number}", f"{gpu.name}, {memory}"
        yield "  kernels", _check_kernels(gpu.number)
    if not gpus.USES_METAL and any(isinstance(gpu, gpus.Gpu) for gpu in surveyed):
        yield "cublas", _find_cublas()


def _check_kernels(number: int) -> str:
    """A back end checks the kernels that a graph needs, so this one has attention and every format."""
    graph, backend = _native.Graph(), gpus.open_gpus([number])
    x = graph.embeddings(256)
    heads = graph.reshape(x, (-1, 2, 128))
    output = graph.reshape(graph.attention(heads, heads, heads, 1, False), (-1, 256))
    for kind in _native.supported_types():
        row = np.zeros((1, _native.row_bytes(kind, 256)), np.uint8)
        output = graph.add(output, graph.mul_mat(graph.weight(backend.adopt("check", row, kind)), x))
    backends = [backend, _native.Backend()]
    try:
        graph.load_weights(1, backends[-1])
        _native.Context(
            graph, output, backends, n_ubatch=1, n_threads=1, n_threads_batch=1, type_k=1, type_v=1
        )
    except LlamaError as error:
        return f"not checked. {error}"
    if backend.refusals:
        return f"work is left to the CPU. {' '.join(backend.refusals)}"
    return "attention and the products of all formats agree with the CPU"


def _find_cublas() -> str:
    library = gpus.cublas()
    if library == "":
        return "turned off"
    try:
        ctypes.CDLL(library or gpus.CUBLAS_NAME)
    except OSError:
        return "not found, so prompts use our own kernel. For cuBLAS, install the extra 'cuda'."
    return library or gpus.CUBLAS_NAME


def _version(distribution: str) -> str | None:
    from importlib import metadata  # too slow to import for every other subcommand

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
