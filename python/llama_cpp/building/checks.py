"""What `Graph` checks of its weights and inputs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native, arguments
from ..constants import GGMLType
from ..errors import ArgumentError, UnsupportedError
from .ops import Ops
from .tensor import Tensor


def weight_bytes(array: NDArray[Any], type: int | str | None) -> tuple[NDArray[np.uint8], int]:
    """The rows as their format stores them, and that format."""
    is_encoded = array.dtype == np.uint8
    if is_encoded and type is None:
        raise ArgumentError(
            "A uint8 array holds a format's own bytes, so name the format with `type`. "
            "If it holds numbers, convert it to floats."
        )
    kind = int(arguments.member("type", "F32" if type is None else type, GGMLType))
    name, (n_weights, n_bytes) = _native.type_name(kind), _native.block_size(kind)
    block, unit = (n_bytes, "bytes") if is_encoded else (n_weights, "values")
    if array.shape[-1] % block:
        raise ArgumentError(
            f"The rows have {array.shape[-1]} {unit}, but {name} needs whole blocks of {block} {unit}."
        )
    if is_encoded:
        return array, kind
    with np.errstate(over="ignore"):
        floats = np.ascontiguousarray(array, np.float32)
    try:
        blocks = _native.quantize(floats, kind)
    except UnsupportedError:
        raise UnsupportedError(
            f"{name} can be run, but not encoded. Give its bytes as a uint8 array, or choose another type."
        ) from None
    # Block formats saturate, so only the float types can overflow.
    if (
        n_weights == 1
        and (lost := array[np.isinf(_native.dequantize(blocks, kind)) & np.isfinite(array)]).size
    ):
        raise ArgumentError(f"The weight holds {lost[0]:g}, which is too large for {name}.")
    return blocks, kind


@contextmanager
def naming_inputs(graph: Ops, inputs: Mapping[int, bytes | None]) -> Iterator[None]:
    """Only the engine knows which inputs an output needs, but it counts constants among them."""
    try:
        yield
    except ArgumentError as error:
        if not (missing := re.fullmatch(r"A run lacks its graph's input (\d+)\.", str(error))):
            raise
        own_id = list(inputs)[int(missing[1])]
        number = [each for each, constant in inputs.items() if constant is None].index(own_id) + 1
        raise ArgumentError(
            f"The output needs {Tensor(graph, own_id)}, from call {number} of `input`. "
            "Give its values as run(output, {tensor: array})."
        ) from None
