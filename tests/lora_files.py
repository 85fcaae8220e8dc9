"""Random LoRA adapters in llama.cpp's format, written by the `gguf` package."""

import gguf
import numpy as np

from tiny_models import finish


def random_factors(model_path, rank=3, seed=0):
    """`(a, b)` for each matrix of the model, which gains `b @ a`."""
    rng = np.random.default_rng(seed)
    shapes = {
        t.name: t.shape[::-1].tolist() for t in gguf.GGUFReader(model_path).tensors if len(t.shape) == 2
    }
    return {
        name: (
            rng.normal(0, n_in**-0.5, (rank, n_in)).astype(np.float32),
            rng.normal(0, 0.2, (n_out, rank)).astype(np.float32),
        )
        for name, (n_out, n_in) in shapes.items()
    }


def write_lora(path, factors, *, alpha=0.0, architecture="llama", keys=(), tensors=()):
    """`keys` and `tensors` are added, or stand in for the usual ones. `None` leaves a tensor out."""
    writer = gguf.GGUFWriter(path, architecture)
    usual = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    for key, value in (usual | dict(keys)).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {}
    for name, (a, b) in factors.items():
        stored[f"{name}.lora_a"], stored[f"{name}.lora_b"] = (b, a.T) if "token_embd" in name else (a, b)
    for name, values in (stored | dict(tensors)).items():
        if values is not None:
            writer.add_tensor(name, np.ascontiguousarray(values))
    finish(writer)
    return path
