"""Models on GPUs. `test_cuda.py` and `test_metal.py` run this file in a process that has some."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import llama_cpp
from llama_cpp import Batch, Context, ContextParams, Model
from llama_cpp.gpus import USES_METAL
from llama_cpp.graph import Graph, backends
from lora_files import random_factors, write_lora
from tiny_models import exact_logits, write_llama

pytestmark = pytest.mark.filterwarnings("error")  # which a kernel that gives way to the CPU would raise

IDS = np.random.default_rng(0).integers(3, 270, 70).tolist()
two_gpus = pytest.mark.skipif(llama_cpp.max_devices() < 2, reason="needs two GPUs")
only_cuda = pytest.mark.skipif(USES_METAL, reason="is about CUDA")
FIRST, ONE = ("metal", {"n_gpu_layers": -1}) if USES_METAL else ("cuda:0", {"split_mode": "none"})
PLACEMENTS = [
    pytest.param(ONE, {FIRST: 4}, id="whole"),
    pytest.param(ONE | {"n_gpu_layers": 1}, {FIRST: 1, "cpu": 3}, id="part"),
    pytest.param(ONE | {"offload_kqv": False}, {FIRST: 4}, id="cache on the CPU"),
    pytest.param(ONE | {"main_gpu": 1}, {"cuda:1": 4}, id="second", marks=two_gpus),
    pytest.param({"tensor_split": [1, 3]}, {"cuda:0": 1, "cuda:1": 3}, id="layers", marks=two_gpus),
    pytest.param({"tensor_split": [1, 3], "split_mode": "row"}, {"cuda:0": 4}, id="rows", marks=two_gpus),
]


def assert_near(actual, expected, share=0.03):
    """Activations have 8 bits, which is about 0.5% in each of some twenty products."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() <= share


def layers_by_device(model):
    return {name.split()[0]: n for name, n in model.devices.items()}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    target = tmp_path_factory.mktemp("gpu") / "model.gguf"
    return write_llama(
        target, types=("Q8_0", "Q4_0", "Q5_1", "F16"), n_layer=4, n_head=2, n_head_kv=1, biases=True
    )


@pytest.fixture(scope="module")
def expected(path):
    return exact_logits(path, IDS)


def prompt_then_tokens(model, **fields):
    """The logits after all but the last seven tokens, and after each of those. They pass a page's end."""
    with Context(model, ContextParams(**fields)) as context:
        rows = []
        for first, end in [(0, 63), *((i, i + 1) for i in range(63, len(IDS)))]:
            context.eval(IDS[first:end], first)
            rows.append(context.logits.copy())
        return rows


@pytest.mark.parametrize(("fields", "devices"), PLACEMENTS)
def test_logits_are_numpys(path, expected, fields, devices):
    with Model(path, **fields) as model:
        assert layers_by_device(model) == devices
        assert_near(model.eval(IDS[:20], logits_all=True), expected[:20])
        assert_near(prompt_then_tokens(model, offload_kqv=fields.get("offload_kqv", True)), expected[62:])


@only_cuda
def test_the_default_is_a_gpu_and_the_log_says_which(path, caplog):
    with caplog.at_level(logging.INFO, "llama_cpp"), Model(path) as model:
        (name,) = model.devices  # it fits on one
        assert name.startswith("cuda:0") and name in caplog.text
    assert llama_cpp.supports_gpu_offload() and "GPU = 1" in llama_cpp.print_system_info()
    assert list(layers_by_device(Model(path, n_gpu_layers=0))) == ["cpu"]


def test_without_cublas_and_with_a_quantized_cache(path, expected, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_CUBLAS", "0")
    assert_near(prompt_then_tokens(Model(path, **ONE), type_k="q8_0", type_v="q8_0"), expected[62:])


@pytest.mark.parametrize("split_mode", ["none", pytest.param("row", marks=two_gpus)])
def test_k_formats_with_a_tied_output(tmp_path, split_mode):
    sizes = {"n_embd": 256, "n_ff": 256, "n_layer": 1, "tied": True}
    path = write_llama(tmp_path / "k.gguf", types=("Q6_K", "Q4_K", "Q4_K"), **sizes)
    with Model(path, n_gpu_layers=-1, split_mode=split_mode, use_mmap=False, use_mlock=False) as model:
        for n in (1, 20):
            assert_near(model.eval(IDS[:n]), exact_logits(path, IDS[:n])[-1])


def test_sequences_share_pages_and_batches(path, expected):
    with Context(Model(path, **ONE), ContextParams(n_seq_max=3)) as context:
        context.eval(IDS[:66], 0)
        context.kv_cache_seq_cp(0, 1, 0, 40)
        ends = {0: 66, 1: 40, 2: 0}
        # In tiles, then token by token, as launches and as replays.
        for counts in ([1, 20, 9], [1, 1, 1], [1, 1, 1], [1, 0, 2], [0, 2, 1]):
            batch, rows = Batch(64), []
            for sequence, n in enumerate(counts):
                for position in range(ends[sequence], ends[sequence] + n):
                    batch.add(IDS[position], position, [sequence], True)
                    rows.append(position)
                ends[sequence] += n
            context.decode(batch)
            assert_near([context.logits_ith(i) for i in range(len(rows))], expected[rows])


def test_cache_edits_and_sessions_cross_devices(path, tmp_path):
    cpu, part = (Context(Model(path, **ONE | {"n_gpu_layers": n})) for n in (0, 2))
    for context in (cpu, part):
        context.eval(IDS, 0)
        context.kv_cache_seq_rm(0, 5, 15)
        context.kv_cache_seq_add(0, 15, -1, -10)
        context.eval([7], 60)
    assert_near(part.logits, cpu.logits)
    for source, target in ((part, cpu), (cpu, part)):
        source.save_session_file(tmp_path / "session", [1])
        target.load_session_file(tmp_path / "session")
        for context in (source, target):
            context.eval([9], context.kv_cache_seq_pos_max(0) + 1)
        assert_near(target.logits, source.logits)


@pytest.mark.parametrize(
    "fields", [ONE | {"n_gpu_layers": 2}, pytest.param({"split_mode": "row"}, marks=two_gpus)]
)
def test_adapters_and_control_vectors_go_with_their_layers(path, tmp_path, fields):
    lora = write_lora(tmp_path / "lora.gguf", random_factors(path))
    vectors = np.random.default_rng(0).normal(0, 0.3, 3 * 64)
    contexts = [Context(Model(path, **each)) for each in ({"n_gpu_layers": 0}, fields)]
    for context in contexts:
        context.apply_lora_from_file(lora, 0.5)
        context.apply_control_vector(vectors, 64, 1, 3)
        context.eval(IDS[:3], 0)
    assert_near(contexts[1].logits, contexts[0].logits)


def test_threads_share_a_gpu(path):
    def generate(_):
        with Model(path, **ONE) as model:
            return model.generate(IDS[:3], max_tokens=4, temperature=0)

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(generate, range(3)))) == 1


@pytest.mark.parametrize(
    "file", sorted(Path(os.environ["GPU_CASES_MODELS"]).glob("*.gguf")), ids=lambda file: file.stem
)
def test_an_architecture_gives_the_logits_of_transformers(file):
    """The weights are F32, so only F16 keys and values are rounded."""
    wanted = np.load(file.with_suffix(".npz"))
    ids, logits = wanted["ids"].tolist(), wanted["logits"]
    with Context(Model(file, **ONE)) as context:
        for first, end in ((0, 18), (18, 19), (19, 20)):
            context.eval(ids[first:end], first)
            assert_near(context.logits, logits[end - 1], 0.01)


def test_a_shared_cache_serves_layers_on_two_devices():
    file = Path(os.environ["GPU_CASES_MODELS"]) / "gemma4-small.gguf"
    wanted = np.load(file.with_suffix(".npz"))
    model = Model(file, **ONE | {"n_gpu_layers": 1})
    assert_near(model.eval(wanted["ids"].tolist()), wanted["logits"][-1], 0.01)


@pytest.mark.parametrize("n_gpu_layers", [-1, 2])
def test_recurrent_states_in_one_batch_and_in_a_session(tmp_path, n_gpu_layers):
    file = Path(os.environ["GPU_CASES_MODELS"]) / "qwen35.gguf"
    on_gpu, on_cpu = (
        Context(Model(file, **ONE | {"n_gpu_layers": n}), ContextParams(n_seq_max=2))
        for n in (n_gpu_layers, 0)
    )
    ends, batch = [0, 0], Batch(3, 0, 1)
    # As many tokens, cut another way, are replayed from one recording.
    for step, seq_ids in enumerate([(0, 0, 1), (0, 1, 1), (1, 1, 1)]):
        batch.clear()
        for seq_id in seq_ids:
            batch.add(IDS[9 * seq_id + ends[seq_id]], ends[seq_id], [seq_id], True)
            ends[seq_id] += 1
        if step == 2:
            on_gpu.save_session_file(tmp_path / "s", [])
            on_cpu.load_session_file(tmp_path / "s")
        for context in (on_gpu, on_cpu):
            context.decode(batch)
        assert_near(on_gpu.logits, on_cpu.logits, 0.01)


def test_an_encoder():
    file = next(Path(os.environ["GPU_CASES_MODELS"]).glob("encoder/*.gguf"))
    texts = ["the cat sat on the mat " * 4, "a", "hello there"]
    assert_near(Model(file, **ONE).embed(texts), Model(file, n_gpu_layers=0).embed(texts), 0.01)


def test_a_graph_runs_on_a_gpu_and_leaves_the_cpu_what_it_cannot():
    assert FIRST in backends()
    g, x = Graph(FIRST), np.random.default_rng(0).standard_normal((3, 5000), np.float32)
    assert g.backend.startswith(FIRST)
    np.testing.assert_allclose(g.run(g.mul_mat(g.weight(x), g.tanh(x))), np.tanh(x) @ x.T, rtol=1e-4)
    with pytest.warns(RuntimeWarning, match="leaves work to the CPU.*top_k"):
        np.testing.assert_array_equal(g.run(g.top_k(g.sqr(x), 5000)), np.argsort(-(x * x), kind="stable"))


@only_cuda
def test_gpus_that_are_not_there_are_named(path):
    with pytest.raises(llama_cpp.ArgumentError, match="main_gpu is 99"):
        Model(path, main_gpu=99)
    with pytest.raises(llama_cpp.ArgumentError, match="share for GPU 99"):
        Model(path, tensor_split=[0] * 99 + [1])
    with pytest.raises(llama_cpp.ArgumentError, match="no GPU 99"):
        Graph("cuda:99")


def test_running_out_of_memory_is_an_exception(path, expected):
    g = Graph(FIRST.removesuffix(":0"))
    row, column = g.constant(np.ones((1, 1 << 15))), g.constant(np.ones((1 << 14, 1)))
    held = [row * column + float(i) for i in range(100)]  # 2 GiB each
    with pytest.raises(llama_cpp.OutOfMemoryError, match=r"GPU .* is out of memory"):
        g.run(g.sum_rows(sum(held[1:], held[0])))
    assert_near(Model(path, **ONE).eval(IDS[:2]), expected[1])


def test_the_command_says_where_it_runs(path):
    def command(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "llama_cpp", *arguments], capture_output=True, text=True, check=True
        )

    report = command("doctor").stdout
    assert "gpu 0" in report and "agree with the CPU" in report and "left to the CPU" not in report
    assert (
        f"1 of 4 layers on {FIRST}"
        in command("generate", path, "a", "-n", "2", "-ngl", "1", "-sm", "none").stderr
    )
