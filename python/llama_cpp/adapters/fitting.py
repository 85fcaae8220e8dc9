"""Checks that an adapter's tensors fit a model's. They need no values until the shapes agree."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .. import _native
from ..errors import ModelFileError, UnsupportedError
from ..gguf_file import EMBEDDING, OUTPUT, GGUFFile
from .lora import Floats

_UNADAPTABLE = tuple(
    f"{name}.weight"
    for name in ("_exps", "position_embd", "token_types", "per_layer_token_embd", "ssm_conv1d")
)
_SLICE_VALUES = 1 << 20
_BF16_ERROR = 2.0**-8  # relative; a copy is often saved in the type that training used
_FLUSHED = 1e-4  # a block of smaller values may lose its F16 scale


class Fitting:
    """In each call `stored` is the adapter's name for a tensor, and `target` is the model's."""

    def __init__(self, adapter: Path, model: GGUFFile) -> None:
        self._adapter, self._model = adapter, model

    def misfit(self, reason: str) -> ModelFileError:
        return ModelFileError(
            f"The adapter '{self._adapter}' does not fit '{self._model.name}': {reason}. "
            "Use the model that it was trained on."
        )

    def lacks(self, stored: str) -> ModelFileError:
        return self.misfit(f"the model has no tensor for '{stored}'")

    def _holder(self, stored: str, target: str) -> str:
        name = EMBEDDING if target == OUTPUT and OUTPUT not in self._model.tensors else target
        if name not in self._model.tensors:
            raise self.lacks(stored)
        return name

    def require_adaptable(self, stored: str, target: str) -> None:
        """An update joins `embed` and `linear`, and these tensors pass through neither."""
        if target.endswith(_UNADAPTABLE):
            raise UnsupportedError(
                f"The adapter '{self._adapter}' updates '{stored}', but experts, convolutions and the "
                "tables of positions, token types and layers' inputs cannot be adapted. "
                "Merge the adapter into its model, and convert that."
            )

    def rank(self, stored: str, target: str, a: tuple[int, ...], b: tuple[int, ...]) -> int:
        """The rank of factors of these shapes, if `b @ a` has the target's."""
        shape = self._model.tensors[self._holder(stored, target)].shape
        if len(a) != 2 or len(b) != 2 or not a[0] == b[1] > 0:
            raise ModelFileError(
                f"'{self._adapter}' is damaged: the factors of '{stored}' have shapes {b} and {a}, "
                "which are not matrices of one rank."
            )
        if (b[0], a[1]) != shape:
            raise self.misfit(
                f"'{stored}' updates a matrix of shape {(b[0], a[1])}, but '{target}' has {shape}"
            )
        return a[0]

    def require_unchanged(
        self, stored: str, target: str, shape: tuple[int, ...], read_rows: Callable[[int, int], Floats]
    ) -> None:
        """Adapters often carry copies of whole weights. One may be left out only if it is the model's."""
        name = self._holder(stored, target)
        info = self._model.tensors[name]
        if shape != info.shape:
            raise self.misfit(f"'{stored}' has shape {shape}, but '{target}' has {info.shape}")
        self._model.require_decoder(name)
        width = shape[-1]
        blocks = self._model.tensor_bytes(name).reshape(math.prod(shape[:-1]), -1)
        # Each bit of a format halves its error. This is two to four times what the formats reach.
        tolerance = 8 * 2 ** (-8 * blocks.shape[1] / width) + _BF16_ERROR
        step = max(1, _SLICE_VALUES // width)
        for start in range(0, len(blocks), step):
            ours = _native.dequantize(blocks[start : start + step], info.type).reshape(-1, width)
            error = _rms(read_rows(start, start + len(ours)).reshape(ours.shape) - ours)
            if not (error <= tolerance * _rms(ours) + _FLUSHED).all():
                raise UnsupportedError(
                    f"The adapter '{self._adapter}' replaces all of '{target}' with '{stored}', which "
                    "differs from the model's. Use the model that it was trained on, or merge the two and "
                    "convert that."
                )


def _rms(rows: Floats) -> Floats:
    return np.asarray(np.sqrt(np.square(rows, dtype=np.float64).mean(axis=1)), np.float32)
