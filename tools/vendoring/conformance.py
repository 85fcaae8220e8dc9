"""Builds an engine alone, and runs its conformance program."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from . import Refusal

_SHOWN_LINES = 40


def check(source: Path, build: Path) -> None:
    """`CMAKE_ARGS` reaches the configure step, as it does when pip builds the package."""
    if not shutil.which("cmake"):
        raise Refusal("An upgrade builds the engine, and cmake is not on the PATH. Try `pip install cmake`.")
    options = shlex.split(os.environ.get("CMAKE_ARGS", "").replace(os.sep, "/"))
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
    steps = {
        "does not configure": ["cmake", str(source), *options, "-DGGML_TESTS=ON"],
        "does not build": ["cmake", "--build", ".", "--config", "Release", "--parallel", jobs],
        "fails its conformance program": [
            "ctest",
            "-C",
            "Release",
            "--no-tests=error",
            "--output-on-failure",
        ],
    }
    for failure, command in steps.items():
        process = subprocess.run(
            command, cwd=build, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
        if process.returncode:
            tail = "\n".join(process.stdout.decode(errors="replace").splitlines()[-_SHOWN_LINES:])
            raise Refusal(f"The new engine {failure}, so nothing was changed. The output ends:\n{tail}")
