import os
import platform
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from tiny_models import write_llama

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Only the CPU gives the same bits every time. So GPUs are hidden, but from the processes of `test_cuda.py`.
GPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
if "GPU_CASES_MODELS" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A shell starts a background job with Ctrl-C ignored, and its children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public test files are not beside the checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def smol_gguf():
    from llama_cpp.sources import resolve

    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def peer():
    """Finds one of llama.cpp's programs on the PATH."""

    def find(program):
        return Path(shutil.which(program) or pytest.skip(f"{program} is not on the PATH"))

    return find


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A transformers folder, which no test may change."""
    from hf_models import make_llama  # loads torch

    return make_llama(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    from gpu_support import emulated_machine

    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the emulator needs GCC on Linux on x86-64")
    return emulated_machine(tmp_path_factory.mktemp("emulated"))


@pytest.fixture(scope="session")
def gpu_models(tmp_path_factory):
    """A file of each architecture, with the logits that transformers gives."""
    from hf_models import converted, make_llama
    from test_architectures import IDS, IN_BOTH, logits_of, reference
    from test_bert import make_bert

    folder = tmp_path_factory.mktemp("models")
    for style in IN_BOTH.keys() - {"phi3-long"}:
        source = make_llama(tmp_path_factory.mktemp("source") / "model", **IN_BOTH[style])
        shutil.move(converted(source), folder / f"{style}.gguf")
        np.savez(folder / style, ids=IDS[:20], logits=logits_of(reference(source), IDS[:20]))
    (folder / "encoder").mkdir()
    shutil.move(
        converted(make_bert(tmp_path_factory.mktemp("source") / "model")), folder / "encoder/bert.gguf"
    )
    return folder
