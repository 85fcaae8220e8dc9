"""The `tokenizer.ggml.*` keys of a file, each checked for its type as it is read."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelFileError
from ..gguf_file import GGUFFile

_PREFIX = "tokenizer.ggml."
_Scalar = TypeVar("_Scalar", bool, int, str)
_KINDS = {bool: "a boolean", int: "an integer", str: "a string"}


class Keys:
    def __init__(self, file: GGUFFile) -> None:
        self.path = file.path
        self._metadata = file.metadata

    def __contains__(self, name: str) -> bool:
        return _PREFIX + name in self._metadata

    def damaged(self, name: str, problem: str) -> ModelFileError:
        return ModelFileError(
            f"'{self.path}' has a damaged vocabulary: '{_PREFIX}{name}' {problem}. "
            "Download or convert the model again."
        )

    def scalar(self, name: str, default: _Scalar) -> _Scalar:
        """The key's value, which must have the type of `default`."""
        value = self._metadata.get(_PREFIX + name, default)
        if type(value) is not type(default):
            raise self._wrong_type(name, _KINDS[type(default)])
        return value

    def length(self, name: str) -> int:
        if name not in self:
            raise self.damaged(name, "is missing")
        length = self._metadata.length(_PREFIX + name)
        if length is None:
            raise self._wrong_type(name, "an array")
        return length

    def strings(self, name: str) -> list[str]:
        if self.length(name) == 0:
            return []
        values = self._metadata[_PREFIX + name]
        if not isinstance(values, list) or not isinstance(values[0], str):
            raise self._wrong_type(name, "an array of strings")
        return values

    def integers(self, name: str) -> list[int]:
        """Empty if the key is missing."""
        return self.per_token(name, self.length(name), np.array(0)).tolist() if name in self else []

    def per_token(self, name: str, count: int, default: NDArray[Any]) -> NDArray[Any]:
        """A new array with a number for each of `count` tokens, of the kind that `default` has."""
        if name not in self:
            return np.full(count, default)
        if (length := self.length(name)) < count:
            raise self.damaged(name, f"has {length:,} items for {count:,} tokens")
        values = self._metadata[_PREFIX + name]
        whole = default.dtype.kind == "i"
        if not isinstance(values, np.ndarray) or values.dtype.kind not in ("iu" if whole else "iuf"):
            raise self._wrong_type(name, "an array of integers" if whole else "an array of numbers")
        with np.errstate(over="ignore"):
            return values[:count].astype(default.dtype)

    def _wrong_type(self, name: str, expected: str) -> ModelFileError:
        return self.damaged(name, f"must be {expected}, but is {self._metadata.summary(_PREFIX + name):.60}")
