"""A graph that runs on NumPy arrays."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from .. import _native, arguments, forking
from ..backends import open_named
from ..errors import ArgumentError, ArgumentTypeError
from ..gpus import Refusals
from .checks import naming_inputs, weight_bytes
from .ops import Ops, as_array, type_of
from .tensor import Tensor, sizes_of


def _bytes_for(tensor: Tensor, values: ArrayLike) -> bytes:
    array = as_array("An input", values)
    if array.shape != tensor.shape:
        raise ArgumentError(f"The input {tensor} cannot take an array of shape {array.shape}.")
    if tensor.dtype.kind == "i" and array.dtype.kind not in "iu":
        raise ArgumentTypeError(f"Indices must be integers, not {array.dtype}.")
    converted = array.astype(tensor.dtype, copy=False)
    if tensor.dtype.kind == "i" and not np.array_equal(converted, array):
        raise ArgumentError("An index does not fit in 32 bits.")
    return converted.tobytes()


class Graph(Ops):
    """Ops only describe. `run` computes, and plans each output once."""

    def __init__(self, backend: str = "cpu", *, n_threads: int | None = None) -> None:
        super().__init__()
        self._backends = open_named(backend)
        self._backend, self._refusals = self._backends[0], Refusals(self._backends)
        self._n_threads = arguments.integer(
            "n_threads", n_threads or _native.default_thread_count(), 1, _native.MAX_THREADS
        )
        self._inputs: dict[int, bytes | None] = {}  # by id, in the engine's order; a constant's bytes
        self._programs: dict[int, _native.Program] = {}
        self._lock = threading.RLock()
        forking.watch(self)

    def _after_fork(self) -> None:
        self._lock, self._programs = threading.RLock(), {}

    @property
    def backend(self) -> str:
        return self._backend.name

    def input(self, shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        """A tensor whose values each `run` is given."""
        with self._lock:
            tensor = Tensor(self, self._native.input(type_of(dtype), sizes_of(shape)))
            self._inputs[tensor._id] = None
        return tensor

    def constant(self, values: ArrayLike) -> Tensor:
        """A copy of an array: int32 if it holds integers, float16 if it holds those, and else float32."""
        array = as_array("values", values)
        return self._constant(array, are_indices=array.dtype.kind in "iu")

    def _constant(self, values: NDArray[Any], *, are_indices: bool) -> Tensor:
        dtype = np.int32 if are_indices else np.float16 if values.dtype == np.float16 else np.float32
        tensor = self.input(values.shape, dtype)
        self._inputs[tensor._id] = _bytes_for(tensor, values)
        return tensor

    def weight(self, values: ArrayLike, type: int | str | None = None) -> Tensor:
        """Matrices to multiply or take rows from, laid out once for the back end.

        Floats are encoded as `type`, or F32. A uint8 array holds `type`'s bytes, a row of them for each row.
        """
        array, kind = weight_bytes(as_array("values", values), type)
        return Tensor(
            self, self._native.weight(self._backend.adopt("weight", np.ascontiguousarray(array), kind))
        )

    def run(self, output: Tensor, inputs: Mapping[Tensor, ArrayLike] | None = None) -> NDArray[Any]:
        """The values of `output`, as a new array."""
        if not isinstance(output, Tensor):
            raise arguments.wrong_type("output", output, "a Tensor")
        if not isinstance(inputs, Mapping | None):
            raise arguments.wrong_type("inputs", inputs, "a dict from tensors to arrays")
        with self._lock, naming_inputs(self, self._inputs):
            data = dict(self._inputs)
            for tensor, values in (inputs or {}).items():
                if (
                    not isinstance(tensor, Tensor)
                    or self._inputs.get(self._operand(tensor)._id, b"") is not None
                ):
                    raise ArgumentError(f"{arguments.shown(tensor)} is not an input. Make one with `input`.")
                data[tensor._id] = _bytes_for(tensor, values)
            if self._operand(output)._id not in self._programs:
                self._native.load_weights(self._n_threads, self._backends[-1])
                self._programs[output._id] = _native.Program(
                    self._native, output._id, self._backends, self._n_threads
                )
                self._refusals.warn()
            return self._programs[output._id].run(list(data.values()))
