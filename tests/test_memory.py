"""Peak memory stays near the size of the file."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from api_support import run_python
from llama_cpp import Model
from tiny_models import write_llama

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads /proc")

PEAK = """
import re, sys, llama_cpp
model = llama_cpp.Model(sys.argv[1], use_mmap=sys.argv[2] == "True")
model.generate("in the water " * 60, max_tokens=4)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024)
"""


@pytest.fixture(scope="module")
def large_gguf(tmp_path_factory):
    """About 400 MB, so that a second copy of the weights would pass the allowance."""
    path = tmp_path_factory.mktemp("large") / "m.gguf"
    yield write_llama(
        path, types=["Q4_K", "Q6_K"], n_embd=2048, n_ff=8192, n_layer=10, n_head=32, n_ctx_train=131072
    )
    path.unlink()


@pytest.mark.parametrize(("use_mmap", "repack"), [(True, "1"), (False, "1"), (True, "0")])
def test_peak_memory(large_gguf, monkeypatch, use_mmap, repack):
    monkeypatch.setenv("LLAMA_CPP_REPACK", repack)
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK, large_gguf, str(use_mmap)]))
    cache = 512 * 10 * 2 * 128 * 2  # positions, layers, keys and values, their width, F16
    assert peak < 1.1 * large_gguf.stat().st_size + cache + 200e6


def test_use_mlock_locks_the_weights_until_they_are_freed(tiny_gguf):
    def locked():
        return int(re.search(r"VmLck:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    with Model(tiny_gguf, use_mlock=True) as model:
        assert locked() >= model.size
    assert locked() == 0


def test_memory_that_cannot_be_locked_is_a_warning(tiny_gguf):
    result = run_python(
        """
        import os, resource, shutil, sys, tempfile
        from llama_cpp import Model

        with tempfile.NamedTemporaryFile() as copy:
            shutil.copy(sys.argv[1], copy.name)
            Model(copy.name).eval([5])  # does the imports
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
            user = os.geteuid()
            os.seteuid(user or 65534)  # no limit binds root
            model = Model(copy.name, use_mlock=True)
            os.seteuid(user)
        print(len(model.eval([5])))
        """,
        tiny_gguf,
    )
    assert result.stdout == "272\n", result.stderr
    assert "RuntimeWarning: use_mlock=True" in result.stderr and "ulimit -l" in result.stderr


def test_memory_that_is_refused_is_named(tmp_path):
    result = run_python(
        """
        import resource, sys
        from pathlib import Path
        from llama_cpp import Batch, Model, OutOfMemoryError

        model, tokens = Model(sys.argv[1], n_threads=1), [5] * 2**20
        model.eval([5])
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (128 << 20),) * 2)
        for call in (
            lambda: Batch(2**20, 2**10),
            lambda: Batch(2**24),
            lambda: model.eval(tokens, logits_all=True),
        ):
            try:
                call()
            except OutOfMemoryError as error:
                print(error)
        """,
        write_llama(tmp_path / "m.gguf", n_ctx_train=2**20),
    )
    assert re.findall(r"refused [\d,]+ bytes for (.*?)\.", result.stdout) == [
        "a Batch of 1,048,576 tokens",
        "a Batch of 16,777,216 tokens",
        "1,048,576 rows of output",
    ], result.stderr
