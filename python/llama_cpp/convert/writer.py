"""Writes a checkpoint as a GGUF."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..constants import GGML_TYPE_F32
from ..errors import ModelFileError
from ..quantizing.file_types import FILE_TYPES
from ..quantizing.header import encoded, type_keys
from ..quantizing.mixes import choose_types
from ..quantizing.progress import progress_bar
from ..quantizing.tensors import Job, Tensor, chunks, encode
from ..quantizing.writer import Part, write_model
from .checkpoint import Checkpoint
from .tensor_plan import PackedTensor, PlannedTensor

# Conversions to these keep their bytes from version to version: plain rounding, and an output of 8 bits.
_PLAIN_TYPES = ("Q4_0", "Q8_0")


def write_gguf(
    path: Path, checkpoint: Checkpoint, keys: Mapping[str, Any], type_name: str, name: str, *, progress: bool
) -> None:
    """`keys` are written beside the checkpoint's own. Their values are as `encoded` takes them."""
    architecture = checkpoint.architecture.name
    general = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": name.encode(errors="replace").decode(),  # a folder's name need not be UTF-8
    }
    own = {f"{architecture}.{key}": value for key, value in checkpoint.keys.items()}
    try:
        all_keys = _encoded(general) | type_keys(FILE_TYPES[type_name]) | _encoded(own) | _encoded(keys)
    except UnicodeEncodeError as error:
        raise ModelFileError(
            f"The tokenizer of '{checkpoint.folder}' holds invalid text: {error}."
        ) from error

    is_plain = type_name in _PLAIN_TYPES
    shapes = {tensor.name: tensor.shape for tensor in checkpoint.tensors}
    types = choose_types(type_name, shapes, general | own, output_type="Q8_0" if is_plain else None)
    tensors = []
    for tensor in checkpoint.tensors:
        if isinstance(tensor, PackedTensor):
            kind, jobs = tensor.type, _copies(tensor)
        else:
            kind = types.get(tensor.name, GGML_TYPE_F32)
            jobs = _jobs(tensor, kind, checkpoint.folder, always_search=not is_plain)
        tensors.append(Tensor(tensor.name, tensor.shape, kind, jobs))
    with progress_bar(f"Converting {name} to {type_name}: {path}", shown=progress) as report:
        # The cache trusts any file that has its name, even after a power cut.
        write_model([Part(path, all_keys, tensors)], durable=True, progress=report)


def _encoded(keys: Mapping[str, Any]) -> dict[str, bytes]:
    return {key: encoded(value) for key, value in keys.items()}


def _copies(tensor: PackedTensor) -> Iterator[Job]:
    return (blocks.ravel for blocks in tensor.blocks())


def _jobs(tensor: PlannedTensor, kind: int, folder: Path, *, always_search: bool) -> Iterator[Job]:
    for values in tensor.slices():
        matrix = values.reshape(-1, values.shape[-1])
        for rows in chunks(*matrix.shape):
            yield partial(encode, matrix[rows], kind, tensor.name, folder, always_search=always_search)
