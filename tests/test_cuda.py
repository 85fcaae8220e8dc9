"""The CUDA back end: compiled by nvcc, run on the emulator, and run on this machine's GPU if it has one."""

import re
import shutil
import sys

import numpy as np
import pytest

from build_support import run
from conftest import GPU_ENVIRONMENT
from gpu_support import ENGINE, PYTEST, ROOT, assert_mutants_fail, real_machine
from llama_cpp import Model, gpus
from tiny_models import exact_logits, write_llama

pytestmark = pytest.mark.cuda
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


@pytest.fixture(scope="module")
def hardware(tmp_path_factory):
    code = "import llama_cpp; print(llama_cpp.supports_gpu_offload())"
    if run(sys.executable, "-c", code, **GPU_ENVIRONMENT).stdout.strip() != "True":
        pytest.skip("this machine has no GPU")
    options = ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"]
    return real_machine(tmp_path_factory.mktemp("hardware"), "cuda", GPU_ENVIRONMENT, *options)


@pytest.fixture(params=["emulator", "hardware"])
def machine(request):
    return request.getfixturevalue(request.param)


@needs_nvcc
def test_the_installed_module_has_cuda_and_runs_without_a_gpu(tiny_gguf):
    (reason,) = gpus.survey()
    assert reason in ("No NVIDIA driver is installed.", "The NVIDIA driver shows no GPU.")
    np.testing.assert_allclose(Model(tiny_gguf).eval([5, 6]), exact_logits(tiny_gguf, [5, 6])[-1], atol=0.01)


@needs_nvcc
def test_products_and_attention_spill_no_registers_on_sm_90(tmp_path):
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-O3", "-arch=sm_90", "-cubin", "-Xptxas=-v"]
    includes = [f"-I{ENGINE / name}" for name in ("src", "include")]
    report = run("nvcc", *flags, *includes, ENGINE / "src/cuda/ggml-cuda.cu", "-o", tmp_path / "out").stderr
    kernels = re.findall(
        r"properties for (\w*(?:multiply|attend)\w*)\s.*?(\d+) bytes spill stores", report, re.S
    )
    assert len(kernels) == 10
    assert [name for name, n_bytes in kernels if n_bytes != "0"] == []


def test_every_op_and_format_agrees_with_the_cpu(machine):
    report = run(machine.programs / "ggml_cuda_conformance", **GPU_ENVIRONMENT).stdout
    assert int(re.search(r"(\d+) passed, 0 failed", report)[1]) > 900


def test_models_from_end_to_end(machine, gpu_models):
    report = machine.python(*PYTEST, ROOT / "tests/gpu_cases.py", GPU_CASES_MODELS=gpu_models).stdout
    assert int(re.search(r"(\d+) passed", report)[1]) > 20


@pytest.mark.parametrize(
    ("environment", "reason"),
    [
        ({"GGML_EMULATED_DRIVER": 0}, "No NVIDIA driver"),
        ({"GGML_EMULATED_DRIVER": 12040}, "serves CUDA 12.4.*driver 580"),
        ({"GGML_EMULATED_GPUS": ""}, "shows no GPU"),
        ({"GGML_EMULATED_GPUS": "70:1024"}, "is sm_70.*need sm_75"),
        ({"GGML_EMULATED_FAULT": "no-code"}, "no code for that"),
    ],
)
def test_an_unusable_gpu_means_the_cpu_with_the_reason(emulator, tiny_gguf, environment, reason):
    code = """
        import sys, warnings
        import llama_cpp
        from llama_cpp.cli import main
        assert not llama_cpp.supports_gpu_offload()
        assert list(llama_cpp.Model(sys.argv[1]).devices) == ["cpu (scalar)"]  # with no warning
        with warnings.catch_warnings(record=True, action="always") as caught:
            llama_cpp.Model(sys.argv[1], n_gpu_layers=-1).eval([1])
        print(*(each.message for each in caught))
        main(["doctor"])
    """
    warning, doctor = emulator.script(code, tiny_gguf, **environment).split("\n", 1)
    assert re.search(f"runs on the CPU.*{reason}", warning) and re.search(f"not used.*{reason}", doctor)


def test_the_command_says_that_an_old_driver_leaves_the_gpu_unused(emulator, tiny_gguf):
    command = ["-m", "llama_cpp", "generate", tiny_gguf, "a", "-n", "1"]
    assert "driver 580" in emulator.python(*command, GGML_EMULATED_DRIVER=12040).stderr
    assert "driver" not in emulator.python(*command, GGML_EMULATED_DRIVER=0).stderr


def test_as_many_layers_as_fit_and_a_cache_that_stays_in_bounds(emulator, tmp_path):
    code = """
        import sys, pytest
        from llama_cpp import Context, ContextParams, Model, OutOfMemoryError
        small = {"n_ubatch": 8}
        for fields in ({}, {"n_ctx": 64}, {"offload_kqv": False}, {"n_ctx": 10**6}):
            with Model(sys.argv[1], **small, **fields) as model:
                print(model.devices.get("cuda:1 (Emulated GPU)", 0))
                model.eval([1, 2])
        with Model(sys.argv[1], **small) as model, Context(model, ContextParams(**small)) as context:
            print(context.n_ctx)
        with pytest.raises(OutOfMemoryError, match="Offload fewer layers"):
            Model(sys.argv[1], n_gpu_layers=-1)
    """
    # A layer has 1.7 MB of weights, and 1.2 MB of cache for 8,192 positions. The first card is too old.
    path = write_llama(tmp_path / "model.gguf", n_layer=8, n_ff=2048, n_head_kv=2, n_ctx_train=10**6)
    *n_layers, n_ctx = map(int, emulator.script(code, path, GGML_EMULATED_GPUS="61:1024 90:12").split())
    assert n_layers == [3, 6, 6, 0]
    assert 8192 <= n_ctx < 16384


def test_a_wrong_kernel_gives_way_and_a_fault_is_an_exception(emulator, tmp_path):
    code = """
        import os, sys, numpy as np, pytest
        from llama_cpp import EngineError, Model
        expected = Model(sys.argv[1], n_gpu_layers=0).eval([5, 6])
        os.environ["GGML_EMULATED_FAULT"] = "dp4a"
        with pytest.warns(RuntimeWarning, match="mul_mat of Q8_0 differs from the CPU's"):
            model = Model(sys.argv[1], split_mode="none")
        np.testing.assert_allclose(model.eval([5, 6]), expected, atol=0.05)

        if (child := os.fork()) == 0:
            with pytest.raises(EngineError, match="spawn"):
                model.eval([7])
            model.close()
            os._exit(list(Model(sys.argv[1]).devices) != ["cpu (scalar)"])
        assert os.waitpid(child, 0)[1] == 0

        os.environ["GGML_EMULATED_FAULT"] = "trap"
        with pytest.raises(EngineError, match="a kernel trapped"):
            model.eval([7])
        model.close()
        np.testing.assert_array_equal(Model(sys.argv[1]).eval([5, 6]), expected)
        print("went on")
    """
    assert emulator.script(code, write_llama(tmp_path / "model.gguf", types=("Q8_0",))) == "went on\n"


def test_a_gpu_that_breaks_in_its_check_gives_way_whole(emulator, tmp_path):
    code = """
        import sys, numpy as np, pytest
        from llama_cpp import Model
        with pytest.warns(RuntimeWarning, match="does not run.*a kernel trapped"):
            model = Model(sys.argv[1])
        np.testing.assert_array_equal(model.eval([5, 6]), Model(sys.argv[1], n_gpu_layers=0).eval([5, 6]))
        print(*model.devices)
    """
    path = write_llama(tmp_path / "model.gguf", types=("Q8_0",))
    assert emulator.script(code, path, GGML_EMULATED_FAULT="late-trap") == "cpu (scalar)\n"


def test_the_report_times_its_models(emulator, tmp_path):
    code = """
        import sys, pathlib
        sys.path.append(sys.argv[1])
        from gpu_report import Cases, Shape, time_ours
        time_ours(pathlib.Path(sys.argv[2]), Shape(272, 256, 256, 1, 2, 1), Cases(17, 2, 1))
    """
    report = emulator.script(code, ROOT / "tools", tmp_path, GGML_EMULATED_GPUS="90:16")
    assert re.findall(r"(\w+) on cuda:0.*\n  prompt .*\n  decode .*% of", report) == ["Q4_K_M", "Q8_0"]


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q8_0"])
def test_the_reports_models_run(monkeypatch, tmp_path, mix):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from gpu_report import Shape, write_model

    write_model(path := tmp_path / "m.gguf", Shape(272, 256, 512, 2, 2, 1), mix)
    with Model(path) as model:
        assert model.desc.endswith(mix)
        assert np.isfinite(model.eval([5, 6])).all()


def test_the_report_times_pytorch(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    from gpu_report import Cases, Shape, time_torch

    assert min(time_torch(Shape(64, 64, 64, 1, 2, 1), Cases(4, 2), "cpu")) > 0


MUTANTS = [
    ("unpackers", "c / 4 * 8 + 4 * s + c % 4", "c / 4 * 8 + 4 * s + c % 2", "formats"),
    ("vector_products", "first + lane_index() % 2", "first + lane_index() % 2 * 2", "formats"),
    ("tensor_products", "lane_index() % 4 * 2 + j % 2", "lane_index() % 4 * 2 + 1 - j % 2", "products"),
    ("token_attention", "first_page + page", "page", "attention"),
    ("tile_attention", "lane_column + at % 2", "lane_column", "attention"),
    ("plain", "p.n_past + row % p.out.ne[1]", "p.n_past + row", "ops"),
]


def test_a_broken_index_makes_a_test_fail(emulator):
    assert_mutants_fail(emulator, "cuda", "cuda/kernels/{}.cuh", MUTANTS)
