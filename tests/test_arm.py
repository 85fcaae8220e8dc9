"""The ARM paths: cross-compiled, run under qemu, and put through llvm-mca."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from build_support import build, run
from gpu_support import ENGINE, ROOT

WIDE, NARROW = "aarch64-linux-gnu", "arm-linux-gnueabihf"
PROGRAMS = [f"{WIDE}-g++", f"{NARROW}-g++", "qemu-aarch64", "qemu-arm"]
pytestmark = [
    pytest.mark.arm,
    pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason=f"needs {', '.join(PROGRAMS)}"),
]
CPUS = {
    "cortex-a15": (NARROW, "neon"),
    "cortex-a53": (WIDE, "neon"),
    "neoverse-n1": (WIDE, "dotprod"),
    "max": (WIDE, "i8mm"),
}


def emulate(triple, cpu, *command):
    return run(f"qemu-{triple.split('-')[0]}", "-L", f"/usr/{triple}", "-cpu", cpu, *command).stdout


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folders = {triple: tmp_path_factory.mktemp(triple) for triple in (WIDE, NARROW)}
    for triple, folder in folders.items():
        toolchain = f"-DCMAKE_TOOLCHAIN_FILE={ENGINE}/cmake/arm-linux.cmake"
        build(ENGINE, folder, toolchain, f"-DTRIPLE={triple}", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON")
    return folders


@pytest.fixture(scope="module")
def reports(builds):
    with ThreadPoolExecutor() as pool:
        yield {
            cpu: pool.submit(emulate, triple, cpu, builds[triple] / "tests/ggml_conformance", "--best")
            for cpu, (triple, _) in CPUS.items()
        }


@pytest.mark.parametrize("cpu", CPUS)
def test_a_cpu_picks_its_path_and_equals_the_reference(reports, cpu):
    report = reports[cpu].result()
    assert report.splitlines()[0] == CPUS[cpu][1]
    assert int(re.search(r"(\d+) passed, 0 failed", report)[1]) > 2000


@pytest.mark.parametrize(
    ("triple", "cpu", "path"),
    [(NARROW, "cortex-a9", "scalar"), (NARROW, "cortex-a7", "neon"), (WIDE, "a64fx", "neon")],
)
def test_other_cpus_pick_a_path_that_they_have(builds, tmp_path, triple, cpu, path):
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "ggml.h"\n'
        "int main() { for (int i = 0; ggml_cpu_isa(i); i++) puts(ggml_cpu_isa(i)); }"
    )
    run(
        f"{triple}-gcc",
        f"-I{ENGINE}/include",
        tmp_path / "main.c",
        builds[triple] / "libggml.a",
        "-lstdc++",
        "-lm",
        "-o",
        tmp_path / "main",
    )
    assert emulate(triple, cpu, tmp_path / "main").split()[-1] == path


def intrinsics(folder, triple, *flags):
    strict = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Wconversion", "-Werror", f"-I{ENGINE}/src"]
    run(f"{triple}-gcc", *strict, *flags, ENGINE / "tests/neon.c", "-o", folder / "neon")
    return emulate(triple, "max", folder / "neon").splitlines()


@pytest.mark.parametrize(
    ("triple", "flags"),
    [(NARROW, "-mfpu=neon"), (NARROW, "-mfpu=neon-vfpv4 -mfp16-format=ieee"), (WIDE, "-march=armv8-a")],
)
def test_each_shim_gives_the_bits_of_the_instruction(tmp_path, triple, flags):
    expected = intrinsics(tmp_path, WIDE, "-march=armv8.2-a+dotprod")
    actual = intrinsics(tmp_path, triple, *flags.split())
    assert len({line.split()[0] for line in expected}) == 20
    assert [pair for pair in zip(actual, expected, strict=True) if pair[0] != pair[1]][:5] == []


@pytest.mark.skipif(not shutil.which("llvm-mca-19"), reason="needs llvm-mca-19")
def test_modelled_loops_come_near_the_roof(builds, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from arm_model import figures

    found = list(figures(builds[WIDE], "-19"))
    assert len(found) == 14 and not any(each.n_spills for each in found)
    goals = {"sdot": 0.7, "smmla": 0.5}
    misses = [each for each in found if not goals[each.instruction] <= each.share < 1]
    assert [(each.formats, each.core) for each in misses] in ([], [("Q4_K", "n1")])  # see docs/arm.md
    assert all(0.68 < each.share < 1 for each in misses)


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_clang_assembles_the_matrix_products(tmp_path):
    """A Mac's compiler is a Clang, which has an assembler of its own."""
    source = (ENGINE / "src/cpu/arm/kernels.cpp").read_text().split("\nnamespace")[0]
    source += "auto bytes = ggml::cpu::own::MatrixCells::step;"
    source += "auto halves = ggml::cpu::own::bf16::multiply_direct;"
    (tmp_path / "tile.cpp").write_text(source)
    flags = f"--target={WIDE} -march=armv8.2-a+dotprod -std=c++17 -O2 -DGGML_ISA=own -DGGML_DOTPROD".split()
    headers = [f"-I{ENGINE}/src", f"-I{ENGINE}/include"]
    run("clang++", *flags, *headers, "-c", tmp_path / "tile.cpp", "-o", tmp_path / "tile.o")
    listing = run(f"{WIDE}-objdump", "-d", tmp_path / "tile.o").stdout
    assert listing.count("\tsmmla") == 8 and "\tbfmmla" in listing
