"""A GGUF file's metadata and tensors, read natively."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from . import _native
from .constants import GGMLType
from .errors import ArgumentError, ModelFileError, UnsupportedError
from .fields import Fields
from .lazy import lazy
from .overrides import Overrides, Scalar, by_key, fitted, stated

# By GGUF's number for a value's type. An array has none.
VALUE_DTYPES: list["np.dtype[Any] | None"] = [
    np.dtype(code) if code else None
    for code in ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "?", "U", "", "u8", "i8", "f8")
]
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
CHAT_TEMPLATE_KEY = "tokenizer.chat_template"  # a named template's key adds a dot and the name


def stored_type(kind: int) -> int:
    """The number that a file gives a type. Q2_K64 to Q6_K64 have those of Q2_K to Q6_K there."""
    name = _native.type_name(kind)
    return int(GGMLType[f"GGML_TYPE_{name.removesuffix('64')}"]) if name.endswith("_K64") else kind


def has_small_super_blocks(kind: int) -> bool:
    return stored_type(kind) != kind


class Metadata(Mapping[str, Any]):
    """The file's keys. A value is decoded when it is asked for, as a vocabulary is large."""

    def __init__(self, file: _native.File, overrides: Mapping[str, Scalar], origin: str) -> None:
        self._file = file
        self._indices = {key: index for index, key in enumerate(file.keys())}
        self._overrides = dict(overrides)
        for key, value in overrides.items():
            if key in self._indices:
                stored = VALUE_DTYPES[file.value_type(self._indices[key])]
                self._overrides[key] = fitted(key, value, stored, origin)
            elif f"{key}.".startswith(f"{CHAT_TEMPLATE_KEY}.") and not isinstance(value, str):
                self.refuse_override(key, "a string is needed")
        self._keys = dict.fromkeys([*self._indices, *overrides])

    def __getitem__(self, key: str) -> Any:
        return self._overrides[key] if key in self._overrides else self._file.value(self._indices[key])

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key!r}: {self.summary(key)}" for key in self) + "}"

    def length(self, key: str) -> int | None:
        """The number of items of an array, without decoding them; `None` for a scalar."""
        return None if key in self._overrides else self._file.length(self._indices[key])

    def summary(self, key: str) -> str:
        length = self.length(key)
        return repr(self[key]) if length is None else f"<{length:,} items>"

    def refuse_override(self, key: str, problem: str) -> None:
        """For a key whose value is bad: raise if that value is the caller's, and not the file's."""
        if key in self._overrides:
            raise ArgumentError(f"{stated({key: self._overrides[key]})}, but {problem}.") from None

    def suspects(self, *prefixes: str) -> str:
        """For an error that no one key explains: a sentence to add on the overrides under these, if any."""
        found = {key: value for key, value in self._overrides.items() if key.startswith(prefixes)}
        return f" {stated(found)}, which may be the cause." if found else ""


class ModelKeys(Fields):
    """A model's keys, of which a bad one may be an override."""

    def __init__(self, file: "GGUFFile", prefix: str = "") -> None:
        super().__init__(file.metadata, file.name, prefix)
        self._metadata = file.metadata

    def refuse(self, key: str, needed: str) -> NoReturn:
        self._metadata.refuse_override(self.prefix + key, f"{needed} is needed")
        super().refuse(key, needed)


def _display_name(path: Path, file: _native.File) -> str:
    """What messages call a file. A cached conversion is stored under a hash, which says nothing to a user."""
    if hashed := re.fullmatch(r"[0-9a-f]{16}-([A-Z0-9_]+)\.gguf", path.name):
        name = Metadata(file, {}, path.name).get("general.name")
        if isinstance(name, str) and name and name.isprintable():
            return f"{name[:100]}:{hashed[1]}"
    return path.name


@dataclass(frozen=True)
class TensorInfo:
    index: int
    type: int
    shape: tuple[int, ...]
    n_bytes: int


class GGUFFile:
    """Opens `path`, and the other parts if it is one part of a split model."""

    def __init__(self, path: Path, *, use_mmap: bool = True, overrides: Overrides | None = None) -> None:
        self.path = path
        self.native = _native.File(os.fsencode(path), use_mmap)
        self.use_mmap = use_mmap
        self.is_loaded = False  # set by whoever loads the weights
        values = {} if overrides is None else by_key("kv_overrides", overrides)
        self.name = _display_name(path, self.native)
        self.metadata = Metadata(self.native, values, self.name)
        self.tensors = {
            name: TensorInfo(index, kind, shape, n_bytes)
            for index, (name, kind, shape, n_bytes) in enumerate(self.native.tensors())
        }

    @property
    def n_bytes(self) -> int:
        return sum(tensor.n_bytes for tensor in self.tensors.values())

    @property
    def n_params(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @lazy
    def _remapped(self) -> _native.File:
        """Loading a model gives its file's pages back, and only a mapping can read them again."""
        mapped = _native.File(os.fsencode(self.path), True)
        if mapped.tensors() != self.native.tensors():
            raise ModelFileError(f"'{self.path}' has changed since it was opened.")
        return mapped

    def tensor_bytes(self, name: str) -> NDArray[np.uint8]:
        """A flat, read-only view of a tensor as it is stored. It keeps the file open.

        Without `use_mmap`, loading the weights spoils the views that were taken before.
        """
        if name not in self.tensors:
            raise ModelFileError(f"'{self.name}' lacks the tensor '{name}'.")
        file = self._remapped if self.is_loaded and not self.use_mmap else self.native
        return file.tensor_bytes(self.tensors[name].index)

    def tensor_values(self, name: str) -> NDArray[np.float32]:
        """A tensor decoded into a new array of its shape."""
        stored = self.tensor_bytes(name)
        self.require_decoder(name)
        return _native.dequantize(stored, self.tensors[name].type).reshape(self.tensors[name].shape)

    def wrong_shape(self, name: str, needed: tuple[int, ...]) -> ModelFileError:
        return ModelFileError(
            f"'{self.name}' does not fit its own hyperparameters: tensor '{name}' has "
            f"shape {self.tensors[name].shape}, but {needed} is needed."
        )

    def require_decoder(self, name: str) -> None:
        if (kind := self.tensors[name].type) not in (known := _native.supported_types()):
            raise UnsupportedError(
                f"'{self.name}' stores the tensor '{name}' as {_native.type_name(kind)}, "
                f"which this version cannot decode. It decodes {', '.join(map(_native.type_name, known))}."
            )
