"""From the tensors of a GGUF file to those of its quantized copy. They are read, so no pages stay mapped."""

import math
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from .. import _native
from ..constants import GGML_TYPE_F32, GGML_TYPE_MXFP4
from ..errors import ArgumentError, ModelFileError
from ..gguf_file import OUTPUT, GGUFFile, has_small_super_blocks, stored_type
from ..safe_files import explained
from .file_types import NAMES_BY_NUMBER
from .header import ALIGNMENT_KEY, DEFAULT_ALIGNMENT
from .importance import Importance
from .mixes import choose_types
from .params import ModelQuantizeParams
from .tensors import Bytes, Floats, Job, Tensor, chunks, encode, size_of

_COPY_BYTES = 1 << 20


def part_paths(file: GGUFFile) -> list[Path]:
    return [Path(os.fsdecode(path)) for path in file.native.part_paths()]


def plan_tensors(
    file: GGUFFile, params: ModelQuantizeParams, importance: Importance | None
) -> list[list[Tensor]]:
    """The new tensors, by the part of `file` that they come from. All that can be checked early is."""
    types = {} if params.only_copy else _changed_types(file, params, importance is not None)
    small = [name for name, info in file.tensors.items() if has_small_super_blocks(info.type)]
    # A file has one size of super-block, and llama.cpp reads only 256. F32 holds the very same values.
    if not (params.only_copy and any(_shows_small_blocks(file, name) for name in small)):
        types = dict.fromkeys(small, GGML_TYPE_F32) | types
    quantized = dict.fromkeys(name for name, kind in types.items() if _is_quantized(kind))
    columns = importance.fitted(file, quantized) if importance else {}
    paths = part_paths(file)
    parts: list[list[Tensor]] = [[] for _ in paths]
    for name, info in file.tensors.items():
        part, offset = file.native.tensor_place(info.index)
        stored = _Stored(Tensor(name, info.shape, info.type, ()), paths[part], offset)
        jobs = stored.recoded(types[name], columns.get(name)) if name in types else stored.copied()
        parts[part].append(Tensor(name, info.shape, types.get(name, info.type), jobs))
    return parts


def _shows_small_blocks(file: GGUFFile, name: str) -> bool:
    """Whether a reader could tell from a copy of this tensor that its super-blocks hold 64 weights."""
    info, alignment = file.tensors[name], file.metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    usual = stored_type(info.type)
    if info.shape[-1] % _native.block_size(usual)[0]:
        return True
    usual_bytes = size_of(math.prod(info.shape), usual)
    return bool(info.n_bytes > usual_bytes + -usual_bytes % alignment)


def _is_quantized(kind: int) -> bool:
    return _native.block_size(kind)[0] > 1


def _changed_types(file: GGUFFile, params: ModelQuantizeParams, has_importance: bool) -> dict[str, int]:
    shapes = {name: info.shape for name, info in file.tensors.items()}
    types = choose_types(
        NAMES_BY_NUMBER[int(params.ftype)],
        shapes,
        file.metadata,
        pure=params.pure,
        has_importance=has_importance,
    )
    if not params.quantize_output_tensor:
        types.pop(OUTPUT, None)
    if not params.allow_requantize:  # gpt-oss's experts were trained as MXFP4, and have no finer source
        experts = [name for name, info in file.tensors.items() if len(info.shape) == 3]
        types |= {name: GGML_TYPE_MXFP4 for name in experts if file.tensors[name].type == GGML_TYPE_MXFP4}
    changed: dict[str, int] = {name: kind for name, kind in types.items() if kind != file.tensors[name].type}
    for name in changed:
        file.require_decoder(name)
        if _is_quantized(old := file.tensors[name].type) and not params.allow_requantize:
            raise ArgumentError(
                f"'{file.name}' is already quantized: its tensor '{name}' is {_native.type_name(old)}, "
                "and a second rounding adds to the first. Start from an F32, F16 or BF16 file, or set "
                "allow_requantize."
            )
    return changed


class _Stored:
    """A tensor where it lies in the input."""

    def __init__(self, tensor: Tensor, path: Path, offset: int) -> None:
        self._tensor, self._path, self._offset = tensor, path, offset

    def copied(self) -> Iterator[Job]:
        n_bytes = self._tensor.n_bytes
        for start in range(0, n_bytes, _COPY_BYTES):
            yield partial(self._read, start, min(start + _COPY_BYTES, n_bytes))

    def recoded(self, kind: int, importance: Floats | None) -> Iterator[Job]:
        if not self._tensor.n_bytes:
            return
        *outer, n_rows, length = 1, *self._tensor.shape
        if importance is None:
            outer, n_rows = [], math.prod(outer) * n_rows
        # Each expert's matrix has importances of its own, so no job spans two.
        for matrix in range(math.prod(outer)):
            columns = None if importance is None else importance[matrix]
            for rows in chunks(n_rows, length):
                yield partial(
                    self._recode, matrix * n_rows + rows.start, matrix * n_rows + rows.stop, kind, columns
                )

    def _recode(self, first_row: int, end_row: int, kind: int, importance: Floats | None) -> Bytes:
        row_bytes = size_of(self._tensor.shape[-1], self._tensor.type)
        stored = self._read(first_row * row_bytes, end_row * row_bytes).reshape(-1, row_bytes)
        return encode(
            _native.dequantize(stored, self._tensor.type), kind, self._tensor.name, self._path, importance
        )

    def _read(self, start: int, stop: int) -> Bytes:
        content = np.empty(stop - start, np.uint8)
        with explained("read", self._path), self._path.open("rb") as file:
            file.seek(self._offset + start)
            if file.readinto(content.data) != content.size:
                raise ModelFileError(f"'{self._path}' was cut short while it was being read.")
        return content
