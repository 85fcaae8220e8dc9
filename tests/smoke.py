"""Checks an installed wheel in a second, with no network and no test extra: `python tests/smoke.py`.

It goes on from a stored session on every CPU path. `test_sessions.py` holds the stored logits to NumPy's.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

import llama_cpp
from llama_cpp import Context, ContextParams, Model, ModelQuantizeParams, _native

RELEASED = Path(__file__).parent / "released"

for isa in _native.supported_isas():
    os.environ["LLAMA_CPP_CPU"] = isa
    model = Model(RELEASED / "model.gguf", n_gpu_layers=0)
    context = Context(model, ContextParams(type_k=llama_cpp.GGML_TYPE_Q8_0))
    tokens = [*context.load_session_file(RELEASED / "version-1.session")[:66], 200, 201]
    # The session's keys had 8 bits.
    np.testing.assert_allclose(model.eval(tokens), context.logits, atol=0.05)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "модель.gguf"
        params = ModelQuantizeParams(ftype=llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, allow_requantize=True)
        llama_cpp.model_quantize(RELEASED / "model.gguf", path, params)
        with Model(path, n_gpu_layers=0) as quantized:
            np.testing.assert_allclose(quantized.eval(tokens), context.logits, atol=0.2)
    print(isa, "is right")
