"""The `tokenizer.ggml.*` keys of a file, each checked for its type as it is read."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelFileError
from ..fields import Fields, is_integer
from ..gguf_file import GGUFFile

_PREFIX = "tokenizer.ggml."


class Keys(Fields):
    """Adds arrays, which are large, so they are decoded only when their items are wanted."""

    def __init__(self, file: GGUFFile) -> None:
        super().__init__(file.metadata, str(file.path), _PREFIX)
        self._metadata = file.metadata

    def __contains__(self, key: str) -> bool:
        return _PREFIX + key in self._metadata

    def damaged(self, key: str, problem: str) -> ModelFileError:
        way_out = self.suspects() or " Download or convert the model again."
        return ModelFileError(
            f"'{self.origin}' has a damaged vocabulary: '{_PREFIX}{key}' {problem}.{way_out}"
        )

    def suspects(self, key: str = "") -> str:
        """`Metadata.suspects` for one key, or for all of the tokenizer's."""
        return self._metadata.suspects(_PREFIX + key)

    def refuse(self, key: str, needed: str) -> NoReturn:
        self._metadata.refuse_override(_PREFIX + key, f"{needed} is needed")
        raise self.damaged(key, f"must be {needed}, but is {self._metadata.summary(_PREFIX + key):.60}")

    def integer(self, key: str) -> int:
        return int(self.checked(key, None, is_integer, "an integer"))

    def length(self, key: str) -> int:
        if key not in self:
            raise self.damaged(key, "is missing")
        length = self._metadata.length(_PREFIX + key)
        if length is None:
            self.refuse(key, "an array")
        return length

    def strings(self, key: str) -> list[str]:
        if self.length(key) == 0:
            return []
        values = self.get(key)
        if not isinstance(values, list) or not isinstance(values[0], str):
            self.refuse(key, "an array of strings")
        return values

    def integers(self, key: str) -> list[int]:
        """Empty if the key is missing."""
        return self.per_token(key, self.length(key), np.array(0)).tolist() if key in self else []

    def per_token(self, key: str, count: int, default: NDArray[Any]) -> NDArray[Any]:
        """A new array with a number for each of `count` tokens, of the kind that `default` has."""
        if key not in self:
            return np.full(count, default)
        if (length := self.length(key)) < count:
            raise self.damaged(key, f"has {length:,} items for {count:,} tokens")
        values = self.get(key)
        whole = default.dtype.kind == "i"
        if not isinstance(values, np.ndarray) or values.dtype.kind not in ("iu" if whole else "iuf"):
            self.refuse(key, "an array of integers" if whole else "an array of numbers")
        with np.errstate(over="ignore"):
            return values[:count].astype(default.dtype)
