"""Runs CMake and other programs."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11


def run(*command, check=True, **environment):
    """`None` takes a variable away."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {
        name: str(value)
        for name, value in (os.environ | {"PATH": path} | environment).items()
        if value is not None
    }
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert not (check and process.returncode), process.stdout[-20000:] + process.stderr[-20000:]
    return process


def build(source, folder, *options, targets=()):
    run("cmake", "-S", source, "-B", folder, *options)
    run(
        "cmake",
        "--build",
        folder,
        "--parallel",
        str(os.cpu_count()),
        *(["--target", *targets] if targets else []),
    )


def python_options():
    return [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
