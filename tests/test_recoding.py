"""IQ3 matrices may be recoded at load: `LLAMA_CPP_RECODE`, and the memory that it takes unasked."""

from pathlib import Path

import numpy as np
import pytest

from api_support import run_python
from llama_cpp import ArgumentError, Model
from native_graphs import ISAS
from tiny_models import write_llama

LOADED_BYTES = """
import os, re, sys
from llama_cpp import Model, backends

def private_bytes():
    return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

backends.RECODE_BYTES = 0  # or it would take a model of 200 MB to reach the bound
models = [Model(sys.argv[1])]  # does the imports
for setting in ("0", "", "1"):
    os.environ["LLAMA_CPP_RECODE"] = setting
    before = private_bytes()
    models.append(Model(sys.argv[1]))
    print(private_bytes() - before)
"""


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("tied", [False, True])
def test_the_switch_changes_no_bit(tmp_path, monkeypatch, isa, tied):
    path = write_llama(tmp_path / "m.gguf", types=["IQ3_S", "IQ3_XXS"], n_embd=256, n_ff=512, tied=tied)
    monkeypatch.setenv("LLAMA_CPP_CPU", isa)
    results = []
    for setting in "01":
        monkeypatch.setenv("LLAMA_CPP_RECODE", setting)
        with Model(path) as model:
            results.append(np.vstack([model.eval([5]), model.eval(range(3, 24), logits_all=True)]))
    np.testing.assert_array_equal(*results)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads /proc")
@pytest.mark.skipif(len(ISAS) < 2, reason="the scalar path repacks nothing")
def test_unasked_it_adds_at_most_a_tenth_of_the_file(tmp_path):
    path = write_llama(tmp_path / "m.gguf", types=["IQ3_XXS"], n_embd=2048, n_ff=4096, n_layer=6, n_head=32)
    result = run_python(LOADED_BYTES, path)
    assert result.returncode == 0, result.stderr
    never, unasked, always = np.array(result.stdout.split(), float) / path.stat().st_size
    # The file has 80 MB. A huge page is 2.6% of that, and the largest matrix grows by 1.5%.
    assert never == pytest.approx(1, abs=0.04)
    assert unasked == pytest.approx(1.1, abs=0.04)
    assert always == pytest.approx(1.37, abs=0.04)


def test_a_wrong_setting_is_named(monkeypatch, tiny_gguf):
    monkeypatch.setenv("LLAMA_CPP_RECODE", "yes")
    with pytest.raises(ArgumentError, match="LLAMA_CPP_RECODE is 0 or 1"):
        Model(tiny_gguf)
