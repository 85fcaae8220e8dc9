"""Quantizes a GGUF file into one file, or into as many parts as it has."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..errors import FileAccessError, ModelFileError
from ..gguf_file import GGUFFile
from ..gguf_names import part_names
from ..safe_files import check_output, expanded, explained
from .header import ALIGNMENT_KEY, DEFAULT_ALIGNMENT, encoded, stored_keys, type_keys
from .importance import KEY_PREFIX, read_importance
from .params import ModelQuantizeParams
from .progress import Progress
from .recoding import part_paths, plan_tensors
from .writer import Part, write_model

_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


def quantize_file(
    source: Path, output: Path, params: ModelQuantizeParams, progress: Progress | None
) -> list[Path]:
    """Gives the names of the files that it wrote."""
    file = GGUFFile(source)
    if not file.tensors:
        raise ModelFileError(f"'{source}' has no tensors to quantize.")
    importance = None
    if params.imatrix is not None and not params.only_copy:
        importance = read_importance(Path(expanded(params.imatrix)))
    groups = plan_tensors(file, params, importance)

    keys = {key: value for key, value in stored_keys(file).items() if key not in _SPLIT_KEYS}
    if not params.only_copy:
        keys |= type_keys(int(params.ftype))
    if importance:
        keys = {
            key: value for key, value in keys.items() if not key.startswith(KEY_PREFIX)
        } | importance.keys()

    if params.keep_split and len(groups) > 1:
        names = [output.parent / name for name in part_names(output.name, len(groups))]
        all_keys = [_part_keys(keys, index, len(groups), len(file.tensors)) for index in range(len(groups))]
    else:
        names, all_keys, groups = [output], [keys], [[tensor for group in groups for tensor in group]]
    inputs = part_paths(file) + ([importance.path] if importance else [])
    alignment = file.metadata.get(ALIGNMENT_KEY, DEFAULT_ALIGNMENT)
    parts = [
        Part(*fields, alignment) for fields in zip(_targets(names, inputs), all_keys, groups, strict=True)
    ]
    # Waiting for the disk can take longer than the work, and the input outlives any crash.
    write_model(parts, n_threads=params.n_thread, durable=False, progress=progress)
    return names


def _part_keys(keys: dict[str, bytes], index: int, n_parts: int, n_tensors: int) -> dict[str, bytes]:
    own = {key: value for key, value in keys.items() if index == 0 or key == ALIGNMENT_KEY}
    numbers = np.uint16(index), np.uint16(n_parts), np.int32(n_tensors)
    return own | dict(zip(_SPLIT_KEYS, map(encoded, numbers), strict=True))


def _targets(names: Iterable[Path], inputs: Iterable[Path]) -> list[Path]:
    def identity(path: Path) -> tuple[int, int]:
        with explained("read", path):
            status = path.stat()
        return status.st_dev, status.st_ino

    taken, targets = set(map(identity, inputs)), []
    for name in names:
        targets.append(target := check_output(name))
        if target.exists() and identity(target) in taken:
            raise FileAccessError(
                f"Cannot write '{name}': it is one of the input files, which would be lost."
            )
    return targets
