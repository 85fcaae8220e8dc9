"""A file's tensors, as an architecture asks for them."""

import fnmatch
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .. import _native, arguments
from ..errors import ArgumentError, ModelFileError
from ..gguf_file import GGUFFile
from .model import ModelGraph
from .tensor import Tensor


class Weights:
    """The file's tensors by GGUF name, each asked for with the shape that it must have."""

    def __init__(
        self,
        graph: ModelGraph,
        file: GGUFFile,
        loaded: Mapping[str, _native.Weight],
        read: Callable[[str], NDArray[np.float32]] | None = None,
    ) -> None:
        self._graph, self._file, self._loaded, self._read = graph, file, loaded, read or file.tensor_values
        self._prefix = ""
        self._used: set[str] = set()
        self._arrays: set[str] = set()  # the architecture gives these their meaning

    def block(self, index: int) -> Self:
        block = copy(self)  # with the same sets
        block._prefix = f"blk.{index}."
        return block

    def __call__(self, name: str, *shape: int, default: Tensor | None = None) -> Tensor:
        tensor = self.optional(name, *shape)
        if tensor is None and default is not None:
            return replace(default, _name=f"{self._prefix}{name}.weight")  # a tied weight is adapted apart
        if tensor is None:
            raise self._lacks(f"{name}.weight", shape)
        return tensor

    def shape(self, name: str) -> tuple[int, ...] | None:
        """The shape of the weight `name`, if the file has it."""
        info = self._file.tensors.get(f"{self._stem(name)}.weight")
        return None if info is None else info.shape

    def optional(self, name: str, *shape: int) -> Tensor | None:
        stem = self._stem(name)
        tensor = self._find(f"{stem}.weight", shape)
        if tensor is None or len(shape) not in (2, 3):
            return tensor
        # NVFP4 files have both for each matrix. The inputs' serves kernels that round those to 4 bits too.
        n_matrices = shape[:-2] or (1,)
        self._take(f"{stem}.input_scale", n_matrices)
        if f"{stem}.scale" in self._arrays or not self._take(f"{stem}.scale", n_matrices):
            return tensor
        scales = self._read(f"{stem}.scale")
        if not np.isfinite(scales).all():
            raise ModelFileError(f"'{self._file.name}' is damaged: tensor '{stem}.scale' is not finite.")
        return replace(tensor, _scales=scales)

    def bias(self, name: str, *shape: int) -> Tensor | None:
        """The bias of the weight `name`, if the file has one."""
        return self._find(f"{self._stem(name)}.bias", shape)

    def values(self, name: str, *shape: int) -> NDArray[np.float32] | None:
        """A small tensor that sets up an op, if the file has it. `name` is whole, or lacks only `.weight`."""
        whole = self._prefixed(name)
        whole = whole if whole in self._file.tensors else f"{whole}.weight"
        if not self._take(whole, shape):
            return None
        self._arrays.add(whole)
        return self._read(whole)

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        """As `values`, for a tensor that the file must have."""
        if (values := self.values(name, *shape)) is None:
            raise self._lacks(name, shape)
        return values

    def ignore(self, *patterns: str) -> None:
        """Let the file have tensors that are not needed, if their names match these shell patterns."""
        for pattern in patterns:
            self._used.update(fnmatch.filter(self._file.tensors, self._prefix + pattern))

    def _lacks(self, name: str, shape: tuple[int, ...]) -> ModelFileError:
        return ModelFileError(
            f"'{self._file.name}' lacks the tensor '{self._prefix}{name}' of shape {shape}."
        )

    def _stem(self, name: str) -> str:
        """A name with too much in it would pass for a tensor that the file lacks."""
        bare, dot, suffix = arguments.text("A weight's name", name).rpartition(".")
        if dot and suffix in ("weight", "bias"):
            call = f"ask for {bare!r}" if suffix == "weight" else f"call bias({bare!r}, size)"
            raise ArgumentError(f"A weight is named without '.{suffix}', so for {name!r}, {call}.")
        return self._prefixed(name)

    def _prefixed(self, name: str) -> str:
        if arguments.text("A weight's name", name).startswith("blk.") and self._prefix:
            raise ArgumentError(
                f"This block adds {self._prefix!r} itself, so leave the block out of {name!r}."
            )
        return self._prefix + name

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        return self._graph._weight(self._loaded[name], name) if self._take(name, shape) else None

    def _take(self, name: str, shape: tuple[int, ...]) -> bool:
        info = self._file.tensors.get(name)
        if info is None:
            return False
        if info.shape != shape:
            raise self._file.wrong_shape(name, shape)
        self._used.add(name)
        return True
