"""Chooses each tensor's type and writes the GGUF."""

import math
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tqdm import tqdm

from .. import _native
from ..errors import ModelFileError, UnsupportedError
from ..safe_files import replacing
from .checkpoint import Checkpoint, Floats, PlannedTensor

_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}
_MAX_F16 = float(np.finfo(np.float16).max)
# A block's scale is an F16, so the block holds no more than that times its largest code.
_LARGEST = {Type.F16: _MAX_F16, Type.Q8_0: _MAX_F16 * 127, Type.Q4_0: _MAX_F16 * 8}


def write_gguf(
    path: Path, checkpoint: Checkpoint, keys: Mapping[str, Any], type_name: str, name: str, *, progress: bool
) -> None:
    """`keys` are written beside the checkpoint's own. Their values are as `_add_key` takes them."""
    has_output = any(tensor.name == "output.weight" for tensor in checkpoint.tensors)
    output_name = "output.weight" if has_output else "token_embd.weight"
    plan = [(t, _choose_type(t, Type[type_name], t.name == output_name)) for t in checkpoint.tensors]
    architecture = checkpoint.architecture.name
    all_keys = {
        "general.type": "model",
        "general.name": name.encode(errors="replace").decode(),  # a folder's name need not be UTF-8
        "general.file_type": int(_FILE_TYPES[type_name]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{architecture}.{key}": value for key, value in checkpoint.keys.items()},
        **keys,
    }
    with replacing(path) as partial:
        try:
            _write_header(partial, architecture, all_keys, plan)
        except UnicodeEncodeError as error:
            raise ModelFileError(
                f"The tokenizer of '{checkpoint.folder}' holds invalid text: {error}."
            ) from error
        if progress:
            print(f"Converting {name} to {type_name}: {path}", file=sys.stderr)
        total = sum(_n_bytes(tensor, kind) for tensor, kind in plan)
        with (
            partial.open("ab") as file,
            tqdm(total=total, unit="B", unit_scale=True, disable=not progress) as bar,
        ):
            for tensor, kind in plan:
                file.write(_padding(file.tell()))
                for rows in tensor.slices():
                    _check_range(rows, tensor, kind, checkpoint.folder)
                    bar.update(file.write(_native.quantize(np.ascontiguousarray(rows), kind).data))
            file.write(_padding(file.tell()))


def _choose_type(tensor: PlannedTensor, wanted: Type, is_output: bool) -> Type:
    if len(tensor.shape) == 1:
        return Type.F32
    if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0]:
        return Type.F16
    # The output matrix's errors go straight into the logits, so llama.cpp too keeps it above 4 bits.
    return Type.Q8_0 if is_output and wanted == Type.Q4_0 else wanted


def _n_bytes(tensor: PlannedTensor, kind: Type) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(tensor.shape) // block_size * block_bytes


def _padding(position: int) -> bytes:
    return bytes(-position % gguf.GGUF_DEFAULT_ALIGNMENT)


def _write_header(
    path: Path, architecture: str, keys: Mapping[str, Any], plan: list[tuple[PlannedTensor, Type]]
) -> None:
    """All but the tensors' data, which the library could only take whole."""
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in keys.items():
            _add_key(writer, key, value)
        for tensor, kind in plan:
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), _n_bytes(tensor, kind), kind
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """llama.cpp wants a plain integer unsigned, so the few signed ones come as `np.int32`."""
    if isinstance(value, np.int32):
        writer.add_int32(key, int(value))
    elif type(value) is int:
        writer.add_uint32(key, value)
    else:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def _check_range(rows: Floats, tensor: PlannedTensor, kind: Type, folder: Path) -> None:
    largest = float(np.abs(rows).max())
    if not math.isfinite(largest):
        raise ModelFileError(f"'{folder}' is damaged: the values for '{tensor.name}' include {largest}.")
    if largest > _LARGEST.get(kind, math.inf):
        raise UnsupportedError(
            f"'{folder}' has the value {largest:g} in '{tensor.name}', which {kind.name} cannot hold. "
            "Convert it to BF16 or F32."
        )
