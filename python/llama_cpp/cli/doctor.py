"""Report on this installation and this machine."""

import argparse
import os
import platform

from .. import GGML_VERSION, __version__, _native
from ..backends import open_backend
from ..errors import LlamaError
from ..plan import MEMORY_SHARE
from .output import note, print_table, size_text

_LIBRARIES = ["numpy", "tokenizers", "jinja2", "gguf", "huggingface-hub", "filelock", "tqdm"]
_VARIABLES = ["LLAMA_CPP_CPU", "LLAMA_CPP_REPACK"]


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
    print_table(
        [
            ("llama-cpp-native", __version__),
            ("engine", GGML_VERSION),
            ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
            *((name, version or "missing") for name, version in versions.items()),
            ("cpu", _native.cpu_name()),
            ("paths supported", ", ".join(_native.supported_isas())),
            ("path in use", in_use),
            ("threads", _native.default_thread_count()),
            ("memory", f"{size_text(memory)}; without -c, a cache may take {MEMORY_SHARE:.0%} of it"),
            ("gpu", "not used: this build has no GPU back end"),
            *((name, os.environ[name]) for name in _VARIABLES if name in os.environ),
        ]
    )
    for problem in problems:
        note(f"error: {problem}")
    return 1 if problems else 0


def _version(distribution: str) -> str | None:
    from importlib import metadata  # too slow to import for every other subcommand

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
