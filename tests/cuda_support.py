"""Processes that have GPUs: emulated ones, or this machine's own."""

import shutil
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from build_support import build, python_options, run

ROOT = Path(__file__).resolve().parents[1]
ENGINE = ROOT / "vendor/ggml"
SANITIZE = "-fsanitize=address,alignment -fno-sanitize-recover=all"


@dataclass
class Machine:
    conformance: Path
    environment: dict

    def python(self, *arguments, **environment):
        return run(sys.executable, *arguments, **self.environment | environment)

    def script(self, code, *arguments, **environment):
        return self.python("-W", "error", "-c", textwrap.dedent(code), *arguments, **environment).stdout


def emulated_machine(folder):
    """The whole package under AddressSanitizer, built from a copy of the sources in `folder`."""
    for name in ("vendor/ggml", "src", "python"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "build"))
    shutil.copy(ROOT / "CMakeLists.txt", folder)
    options = ["-DGGML_CUDA=EMULATED", "-DGGML_TESTS=ON", "-DGGML_CPU_PATHS=", "-DCMAKE_BUILD_TYPE=None"]
    options += [f"-DCMAKE_{language}_FLAGS={SANITIZE}" for language in ("C", "CXX")]
    options += ["-DCMAKE_C_COMPILER=gcc", "-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"]
    build(folder, folder / "build", *options, *python_options(), targets=["_native", "ggml_gpu_conformance"])
    run("cmake", "--install", folder / "build", "--prefix", folder / "python")
    # The sanitizer must come first, and must find the C++ runtime to follow exceptions.
    libraries = [
        run("g++", f"-print-file-name={name}").stdout.strip() for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "PYTHONPATH": folder / "python",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python's own
        "GGML_EMULATED_GPUS": "90:1024 75:1024",
        "LLAMA_CPP_CUBLAS": folder / "build/vendor/ggml/libemulated_cublas.so",
    }
    return Machine(folder / "build/vendor/ggml/tests/ggml_gpu_conformance", environment)


def real_machine(folder, environment):
    options = ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native", "-DGGML_CPU_PATHS="]
    build(ENGINE, folder, *options, targets=["ggml_gpu_conformance"])
    return Machine(folder / "tests/ggml_gpu_conformance", environment)
