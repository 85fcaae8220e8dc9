"""Quantizing of GGUF files. The work is imported only when there is some to do."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .. import arguments
from ..safe_files import output_file, path_text
from .params import ModelQuantizeParams

__all__ = ["ModelQuantizeParams", "model_quantize"]


def model_quantize(
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    params: ModelQuantizeParams | None = None,
    *,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Write the GGUF `input_path` to `output_path` in the type `params.ftype`.

    `progress(done, total)` is called on this thread with bytes of tensors. If it raises, nothing is written.
    """
    from ..sources import local_gguf
    from .files import quantize_file

    if not isinstance(params, ModelQuantizeParams | None):
        raise arguments.wrong_type("params", params, "a ModelQuantizeParams")
    if progress is not None and not callable(progress):
        raise arguments.wrong_type("progress", progress, "a function of the bytes done and the bytes in all")
    source = local_gguf(Path(path_text(input_path, "input_path")))
    output = output_file(output_path, "output_path")
    quantize_file(source, output, replace(params) if params else ModelQuantizeParams(), progress)
