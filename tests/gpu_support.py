"""Processes that have GPUs: emulated ones, or this machine's own."""

import shutil
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from build_support import build, python_options, run

ROOT = Path(__file__).resolve().parents[1]
ENGINE = ROOT / "vendor/ggml"
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
SANITIZE = "-fsanitize=address,alignment -fno-sanitize-recover=all"


@dataclass
class Machine:
    programs: Path  # the folder of the conformance programs
    environment: dict

    def python(self, *arguments, **environment):
        return run(sys.executable, *arguments, **self.environment | environment)

    def script(self, code, *arguments, **environment):
        return self.python("-W", "error", "-c", textwrap.dedent(code), *arguments, **environment).stdout


def can_emulate_metal():
    return bool(shutil.which("clang")) and "/" in run("gcc", "-print-file-name=libobjc.so").stdout


def emulated_machine(folder):
    """The whole package under AddressSanitizer, built from a copy of the sources in `folder`."""
    for name in ("vendor/ggml", "src", "python"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "build"))
    shutil.copy(ROOT / "CMakeLists.txt", folder)
    options = ["-DGGML_CUDA=EMULATED", "-DGGML_TESTS=ON", "-DGGML_CPU_PATHS=", "-DCMAKE_BUILD_TYPE=None"]
    targets = ["_native", "ggml_cuda_conformance"]
    if can_emulate_metal():
        options.append("-DGGML_METAL=EMULATED")
        targets.append("ggml_metal_conformance")
    options += [f"-DCMAKE_{language}_FLAGS={SANITIZE}" for language in ("C", "CXX")]
    options += ["-DCMAKE_C_COMPILER=gcc", "-DCMAKE_CXX_COMPILER=g++", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"]
    build(folder, folder / "build", *options, *python_options(), targets=targets)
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
    return Machine(folder / "build/vendor/ggml/tests", environment)


def real_machine(folder, kind, environment, *options):
    build(ENGINE, folder, "-DGGML_CPU_PATHS=", *options, targets=[f"ggml_{kind}_conformance"])
    return Machine(folder / "tests", environment)


def assert_mutants_fail(emulator, kind, files, mutants):
    """Each is a file, an index in it, a wrong one, and the part of the conformance program that must notice.

    One build holds them all, and a variable picks. That program cannot be used afterwards.
    """
    source = emulator.programs.parents[3]
    for index, (name, right, wrong, _) in enumerate(mutants):
        file = source / "vendor/ggml/src" / files.format(name)
        assert right in file.read_text()
        chosen = f'[] {{ static const int mutant = atoi(getenv("MUTANT")); return mutant == {index}; }}()'
        file.write_text(file.read_text().replace(right, f"({chosen} ? {wrong} : {right})", 1))
    program = emulator.programs / f"ggml_{kind}_conformance"
    build(source, source / "build", targets=[program.name])
    run(program, "formats", "ops", MUTANT=-1)
    for index, (name, _, _, part) in enumerate(mutants):
        process = run(program, part, check=False, MUTANT=index)
        assert process.returncode and ("FAILED" in process.stdout or "Sanitizer" in process.stderr), name
