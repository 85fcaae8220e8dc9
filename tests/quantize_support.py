"""What the tests of quantizing share. The files are written and read without our code."""

import struct

import gguf
import numpy as np

from llama_cpp import ModelQuantizeParams, model_quantize
from tiny_models import finish


def quantized(source, output, type_name, **fields):
    ftype = gguf.LlamaFileType["ALL_F32" if type_name == "F32" else f"MOSTLY_{type_name}"]
    model_quantize(source, output, ModelQuantizeParams(ftype=ftype, **fields))
    return output


def tensors(*paths):
    return {tensor.name: tensor for path in paths for tensor in gguf.GGUFReader(path).tensors}


def types(*paths):
    return {name: tensor.tensor_type.name for name, tensor in tensors(*paths).items()}


def contents(*paths):
    return {name: (t.tensor_type, t.data.shape, t.data.tobytes()) for name, t in tensors(*paths).items()}


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)


def write_tensors(path, arrays, architecture="unheard", keys=()):
    """`keys` are the arguments of `add_key_value`."""
    writer = gguf.GGUFWriter(path, architecture)
    for key in keys:
        writer.add_key_value(*key)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    finish(writer)
    return path


def write_older_imatrix(path, columns, n_calls=4):
    entries = (
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), n_calls, np.size(means))
        + (np.asarray(means) * n_calls).astype("<f4").tobytes()
        for name, means in columns.items()
    )
    path.write_bytes(struct.pack("<i", len(columns)) + b"".join(entries))
    return path
