"""The start of a GGUF file: its keys and its list of tensors.

The `gguf` package packs a vocabulary item by item, which takes longer than quantizing a small model.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..gguf_file import VALUE_DTYPES, GGUFFile, stored_type
from .tensors import Tensor

ALIGNMENT_KEY, DEFAULT_ALIGNMENT = "general.alignment", 32
QUANTIZATION_VERSION = 2  # of the blocks' layouts
_GGUF_VERSION = 3
_STRING, _ARRAY = 8, 9
_TYPE_NUMBERS = {dtype: number for number, dtype in enumerate(VALUE_DTYPES) if dtype is not None}
# llama.cpp wants a plain integer unsigned, but those of an array signed.
_SCALARS = {bool: np.bool_, int: np.uint32, float: np.float32}
_ITEMS = _SCALARS | {int: np.int32}


def _string(content: bytes) -> bytes:
    return len(content).to_bytes(8, "little") + content


def _name(name: str) -> bytes:
    return _string(name.encode(errors="surrogateescape"))  # the bytes that it was read from


def _typed(kind: int, count: int | None, items: bytes) -> bytes:
    return (struct.pack("<I", kind) if count is None else struct.pack("<IIQ", _ARRAY, kind, count)) + items


def encoded(value: Any) -> bytes:
    """A string, a number or a list of either, as a key's value. NumPy's numbers keep their type."""
    items, count, dtypes = (
        (value, len(value), _ITEMS) if isinstance(value, list) else ([value], None, _SCALARS)
    )
    if not items or isinstance(items[0], str):
        return _typed(_STRING, count, b"".join(_string(item.encode()) for item in items))
    numbers = np.array(items, dtypes.get(type(items[0])))
    return _typed(_TYPE_NUMBERS[numbers.dtype], count, numbers.tobytes())


def stored_keys(file: GGUFFile) -> dict[str, bytes]:
    """Each key's value, byte for byte as the file has it."""
    values = {}
    for index, key in enumerate(file.native.keys()):
        kind, items = file.native.stored_items(index)
        values[key] = _typed(kind, file.native.length(index), items)
    return values


def type_keys(file_type: int) -> dict[str, bytes]:
    return {
        "general.file_type": encoded(int(file_type)),
        "general.quantization_version": encoded(QUANTIZATION_VERSION),
    }


def header(keys: Mapping[str, bytes], tensors: Sequence[Tensor], alignment: int) -> bytes:
    """All that comes before the padding before the first tensor."""
    pieces = [b"GGUF", struct.pack("<IQQ", _GGUF_VERSION, len(tensors), len(keys))]
    for key, value in keys.items():
        pieces += [_name(key), value]
    offset = 0
    for tensor in tensors:
        sizes = tensor.shape[::-1]
        pieces += [
            _name(tensor.name),
            struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, stored_type(tensor.type), offset),
        ]
        offset += tensor.n_bytes + -tensor.n_bytes % alignment
    return b"".join(pieces)
