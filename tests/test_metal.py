"""The Metal back end: run on the emulator, and on this machine's GPU if it is a Mac."""

import re
import sys

import pytest

from build_support import run
from gpu_support import ENGINE, PYTEST, ROOT, Machine, assert_mutants_fail, can_emulate_metal, real_machine
from llama_cpp import EngineError, UnsupportedError
from llama_cpp.graph import Graph
from tiny_models import write_llama

pytestmark = pytest.mark.metal
PROGRAM = "ggml_metal_conformance"
OLD_FAMILY = "5:8388608:6291456"


@pytest.fixture(scope="module")
def mac(emulator, tmp_path_factory):
    """Its Python takes itself for a Mac's."""
    if not can_emulate_metal():
        pytest.skip("needs Clang and GCC's Objective-C runtime")
    folder = tmp_path_factory.mktemp("mac")
    (folder / "sitecustomize.py").write_text("import llama_cpp.gpus\nllama_cpp.gpus.USES_METAL = True\n")
    paths = f"{folder}:{emulator.environment['PYTHONPATH']}"
    return Machine(emulator.programs, emulator.environment | {"PYTHONPATH": paths})


@pytest.fixture(scope="module")
def hardware(tmp_path_factory):
    if sys.platform != "darwin":
        pytest.skip("this machine is not a Mac")
    return real_machine(tmp_path_factory.mktemp("hardware"), "metal", {})


@pytest.fixture(params=["mac", "hardware"], ids=["emulator", "hardware"])
def machine(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("metal") / "model.gguf", n_layer=4)


def n_passed(report):
    return int(re.search(r"(\d+) passed, 0 failed", report)[1])


def test_every_op_and_format_agrees_with_the_cpu(machine):
    assert n_passed(run(machine.programs / PROGRAM).stdout) > 1000


def test_so_they_do_without_simdgroup_reductions_and_matrices(mac):
    parts = ["formats", "ops", "attention", "products"]
    assert n_passed(run(mac.programs / PROGRAM, *parts, GGML_EMULATED_METAL=OLD_FAMILY).stdout) > 400


def test_models_from_end_to_end(machine, gpu_models):
    report = machine.python(*PYTEST, ROOT / "tests/gpu_cases.py", GPU_CASES_MODELS=gpu_models).stdout
    assert int(re.search(r"(\d+) passed", report)[1]) > 20


def test_no_pointer_of_the_shader_changes_its_address_space(mac, tmp_path):
    def errors(shader):
        shader = re.sub(r"\[\[.*?\]\]", "", re.sub(r"\[\[function_constant\(\d\)\]\]", "= 0", shader))
        shader = shader.replace("using namespace", "namespace own { using namespace") + "}"
        (tmp_path / "shader.cpp").write_text(shader)
        flags = "-std=c++14 -fsyntax-only -Wall -Wno-unused -D__METAL_VERSION__ -DEMULATOR_ADDRESS_SPACES"
        headers = f"-I{ENGINE}/tests/emulator/metal"
        return run("clang++", *flags.split(), headers, tmp_path / "shader.cpp", check=False).stderr

    source = (mac.programs.parent / "metal/whole.metal").read_text()
    assert errors(source) == ""
    assert "address" in errors(source.replace("threadgroup float4 *queries", "device float4 *queries"))
    code = re.sub(r"#ifndef __METAL_VERSION__.*?#endif|/\*.*?\*/|//[^\n]*", "", source, flags=re.S)
    assert re.findall(r"\bdouble\b|\blong long\b|\bauto\b|\b\d+\.\d+(?:e-?\d+)?\b", code) == []


def test_the_default_is_the_cpu_and_says_how_to_turn_metal_on(machine, path):
    code = """
        import logging, sys
        from llama_cpp import Model
        from llama_cpp.cli import main
        logging.basicConfig(level=logging.INFO, stream=sys.stdout)
        print("on", *Model(sys.argv[1]).devices)
        main(["doctor"])
    """
    log, doctor = machine.script(code, path).split("\non cpu")
    assert "n_gpu_layers=-1" in log and "n_gpu_layers=-1" in doctor and "agree with the CPU" in doctor


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac's build has Metal")
def test_another_system_says_that_it_has_no_metal():
    with pytest.raises((EngineError, UnsupportedError), match="This build has no Metal"):
        Graph("metal")


@pytest.mark.parametrize(
    ("environment", "reason", "device"),
    [
        ({"GGML_EMULATED_METAL": "none"}, "runs on the CPU.*Metal shows no GPU", "cpu"),
        ({"GGML_EMULATED_FAULT": "discrete"}, "runs on the CPU.*does not share the CPU's memory", "cpu"),
        ({"GGML_EMULATED_FAULT": "library"}, "shader does not compile.*unknown type name", "cpu"),
        ({"GGML_EMULATED_FAULT": "command"}, "does not run.*the GPU hung", "cpu"),
        ({"GGML_EMULATED_FAULT": "attend"}, "kernel attend does not compile", "metal"),
        ({"GGML_EMULATED_FAULT": "multiply_tiles"}, "kernel multiply_tiles does not compile", "cpu"),
        ({"GGML_EMULATED_FAULT": "simd_sum"}, "mul_mat of F32 differs from the CPU's", "cpu"),
        ({"GGML_EMULATED_FAULT": "few-threads"}, "threadgroups are too small", "cpu"),
    ],
)
def test_what_does_not_work_gives_way_with_one_warning(mac, path, environment, reason, device):
    code = """
        import sys, warnings, numpy as np
        from llama_cpp import Model
        with warnings.catch_warnings(record=True, action="always") as caught:
            model = Model(sys.argv[1], n_gpu_layers=-1)
            logits = model.eval([5, 6])
        np.testing.assert_allclose(logits, Model(sys.argv[1]).eval([5, 6]), atol=0.01)
        print(*model.devices, *(each.message for each in caught), sep="\\n")
    """
    devices, warning = mac.script(code, path, **environment).splitlines()
    assert devices.startswith(device) and re.search(reason, warning)


def test_a_failed_command_buffer_is_an_exception_and_a_fork_is_safe(mac, path):
    code = """
        import os, sys, numpy as np, pytest
        from llama_cpp import EngineError, Model, OutOfMemoryError
        model = Model(sys.argv[1], n_gpu_layers=-1)
        expected = model.eval([5, 6])
        for fault, kind in (("command", EngineError), ("command-memory", OutOfMemoryError)):
            os.environ["GGML_EMULATED_FAULT"] = fault
            with pytest.raises(kind, match="The GPU failed"):
                model.eval([7])
        del os.environ["GGML_EMULATED_FAULT"]
        np.testing.assert_array_equal(model.eval([5, 6]), expected)

        if (child := os.fork()) == 0:
            with pytest.raises(EngineError, match="spawn"):
                model.eval([7])
            model.close()
            with pytest.warns(match="spawn"):
                Model(sys.argv[1], n_gpu_layers=-1).eval([7])
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert mac.script(code, path) == "0\n"


def test_a_file_that_the_gpu_misreads_is_copied(mac, path):
    code = """
        import os, sys, numpy as np
        from llama_cpp import Model
        expected = Model(sys.argv[1], n_gpu_layers=-1).eval([5, 6])
        os.environ["GGML_EMULATED_FAULT"] = "no-copy"
        model = Model(sys.argv[1], n_gpu_layers=-1)
        del os.environ["GGML_EMULATED_FAULT"]
        print(np.array_equal(model.eval([5, 6]), expected))
    """
    assert mac.script(code, path) == "True\n"


def test_a_file_larger_than_any_buffer_is_read_where_it_lies(mac, tmp_path):
    """Bytes that change in the file change the logits, so no copy was made."""
    code = """
        import sys, gguf, numpy as np, pytest
        from llama_cpp import Model, OutOfMemoryError
        from tiny_models import exact_logits
        model = Model(sys.argv[1], n_gpu_layers=-1, n_ubatch=4)
        before = model.eval([5, 6])
        np.testing.assert_allclose(before, exact_logits(sys.argv[1], [5, 6])[-1], atol=0.02)
        for tensor in gguf.GGUFReader(sys.argv[1], "r+").tensors:
            if tensor.name.endswith(("0.ffn_down.weight", "5.ffn_down.weight")):
                tensor.data[:] = 0
        after = model.eval([7, 6])
        np.testing.assert_allclose(after, exact_logits(sys.argv[1], [7, 6])[-1], atol=0.02)
        with pytest.raises(OutOfMemoryError, match="Offload fewer layers"):
            Model(sys.argv[1], n_gpu_layers=-1)
        print(*model.devices)
    """
    path = write_llama(tmp_path / "model.gguf", n_layer=6, n_ff=2048)
    assert path.stat().st_size > 9 << 20
    paths = f"{mac.environment['PYTHONPATH']}:{ROOT}/tests"
    assert mac.script(code, path, GGML_EMULATED_METAL="7:16384:2560", PYTHONPATH=paths).startswith("metal")


MUTANTS = [
    ("spans", "index / 4 % 4 * 32", "index / 4 % 2 * 32", "formats"),
    ("products", "team / 2 * 16", "team / 2 * 8", "products"),
    ("attention", "places[pack.token].first_page + page", "places[pack.token].first_page", "attention"),
    ("heads", "i / apart % 2", "i % 2", "ops"),
    ("rows", "group[0] * p.out.ne[0] + k", "group[0] * p.out.ne[0]", "ops"),
    ("values", "index % (p.out.ne[0] / 4)", "index % 2", "ops"),
]


def test_a_broken_index_makes_a_test_fail(mac):
    assert_mutants_fail(mac, "metal", "metal/kernels/{}.metal", MUTANTS)
