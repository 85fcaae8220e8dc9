"""The settings of `model_quantize`. A field is checked whenever it is set."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import _native, constants
from ..arguments import INT32_MAX, flag, integer, member
from ..constants import FileType
from ..errors import UnsupportedError
from ..safe_files import path_text
from ..settings import Checked, optional, setting
from .file_types import ALIASES, FILE_TYPES, NAMES_BY_NUMBER, what_is_written


def _file_type(name: str, value: Any) -> FileType:
    value = ALIASES.get(value.upper(), value) if isinstance(value, str) else value
    kind = member(name, value, FileType, FILE_TYPES.values())
    if kind not in NAMES_BY_NUMBER:
        short = kind.name.removeprefix("LLAMA_FTYPE_MOSTLY_")
        raise UnsupportedError(f"{name}={kind.name} is not supported. {what_is_written(short)}")
    return kind


def _path(name: str, value: Any) -> Any:
    path_text(value, name)
    return value


@dataclass
class ModelQuantizeParams(Checked):
    """How a model is quantized."""

    n_thread: int = setting(
        0, partial(integer, least=-INT32_MAX, most=_native.MAX_THREADS)
    )  # below 1: all cores
    ftype: int | str = setting(constants.LLAMA_FTYPE_MOSTLY_Q5_1, _file_type)
    allow_requantize: bool = setting(False, flag)
    quantize_output_tensor: bool = setting(True, flag)
    only_copy: bool = setting(False, flag)
    pure: bool = setting(False, flag)
    keep_split: bool = setting(False, flag)
    imatrix: str | os.PathLike[str] | None = setting(None, optional(_path))
