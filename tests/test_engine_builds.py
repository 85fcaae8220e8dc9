"""The real engine, built again: alone, and through an upgrade. Only the scalar path is compiled."""

import shutil
import sys

import numpy as np
import pytest

import llama_cpp
from build_support import build, python_options, run
from tiny_models import exact_logits
from vendor_support import ROOT, Checkout, edit

pytestmark = [
    pytest.mark.builds,
    pytest.mark.skipif(not (shutil.which("git") and shutil.which("cc")), reason="needs git and a compiler"),
]

QUICK = ["-DGGML_CPU_PATHS=", "-DGGML_CUDA=OFF", "-DCMAKE_BUILD_TYPE=None"]
GO_ON = """
import sys, llama_cpp as l
context = l.Context(l.Model(sys.argv[1]), l.ContextParams(type_k=l.GGML_TYPE_Q8_0))
tokens = context.load_session_file(sys.argv[2])
context.eval([5], len(tokens))
print(l.GGML_VERSION, l._native.cpu_name().split()[0], *context.logits)
"""


def test_a_c_program_links_against_the_installed_engine(tmp_path):
    engine = shutil.copytree(ROOT / "vendor/ggml", tmp_path / "engine")
    build(engine, tmp_path / "build", *QUICK, "-DGGML_TESTS=OFF")
    run("cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    expected = f"Engine {llama_cpp.GGML_VERSION}: 32 64 96\n"

    build(engine / "examples", tmp_path / "example", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert run(tmp_path / "example/product").stdout == expected

    if shutil.which("pkg-config"):
        flags = run("pkg-config", "--cflags", "--libs", next(prefix.rglob("ggml.pc"))).stdout.split()
        strict = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror"]
        run("cc", *strict, engine / "examples/product.c", *flags, "-o", tmp_path / "product")
        assert run(tmp_path / "product").stdout == expected


def test_an_upgrade_reaches_the_package_and_rolls_back(tmp_path):
    ours = Checkout.of(tmp_path / "ours", ["vendor/ggml", "src", "python", "CMakeLists.txt", "CHANGELOG.md"])
    before = ours.state()
    theirs = ours.copy(tmp_path / "theirs")
    (theirs.engine / "VERSION").write_text("99.0.1\n")
    edit(theirs.engine / "src/cpu/isa.cpp", "cpu_name = find_name()", 'cpu_name = "Changed " + find_name()')
    theirs.output("pack", tmp_path / "engine.tar.gz")

    def rebuild_and_go_on():
        build(ours.root, tmp_path / "build", *QUICK, *python_options())
        run("cmake", "--install", tmp_path / "build", "--prefix", ours.root / "python")
        files = ROOT / "tests/released/model.gguf", ROOT / "tests/released/version-1.session"
        version, cpu, *logits = run(
            sys.executable, "-c", GO_ON, *files, PYTHONPATH=ours.root / "python"
        ).stdout.split()
        # The keys have 8 bits.
        expected = exact_logits(files[0], [*range(20, 90), 5])[-1]
        np.testing.assert_allclose(np.array(logits, float), expected, atol=0.05)
        return version, cpu == "Changed"

    ours.output("upgrade", tmp_path / "engine.tar.gz", CMAKE_ARGS=" ".join([*QUICK, "-DCMAKE_C_FLAGS=-O2"]))
    assert rebuild_and_go_on() == ("99.0.1", True)
    assert "to 99.0.1" in ours.changelog.read_text()

    ours.output("rollback")
    assert ours.state() == before
    assert rebuild_and_go_on() == (llama_cpp.GGML_VERSION, False)
