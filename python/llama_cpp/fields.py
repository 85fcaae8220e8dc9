"""Checked reading of the settings in a model's files: GGUF keys and JSON objects alike."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from .arguments import FLOAT_MAX, FLOAT_TINY, INT32_MAX, shown
from .errors import ModelFileError

_SURROGATE = re.compile("[\ud800-\udfff]")


def is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return is_integer(value) or isinstance(value, float)


def is_utf8(text: str) -> bool:
    """A file's bytes that are not valid UTF-8 are read as surrogates."""
    return not _SURROGATE.search(text)


class Fields:
    """The keys of `values` under `prefix`. A null counts as absent; a key with no default is required."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self._values, self.prefix = values, prefix
        self.origin = origin

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self._values if key.startswith(self.prefix))

    def get(self, key: str, if_missing: Any = None) -> Any:
        """The value unchecked. Only here is a null told apart from a missing key."""
        return self._values.get(self.prefix + key, if_missing)

    def refuse(self, key: str, needed: str) -> NoReturn:
        found = shown(self.get(key))
        raise ModelFileError(f"'{self.origin}' has {self.prefix}{key} = {found}, but {needed} is needed.")

    def checked(self, key: str, default: Any, is_valid: Callable[[Any], bool], needed: str) -> Any:
        value = self.get(key)
        if value is None:
            if default is None:
                raise ModelFileError(f"'{self.origin}' lacks the key '{self.prefix}{key}'.")
            return default
        if not is_valid(value):
            self.refuse(key, needed)
        return value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = INT32_MAX) -> int:
        needed = f"a whole number from {least} to {most:,}"
        return int(self.checked(key, default, lambda v: is_integer(v) and least <= v <= most, needed))

    def positive(self, key: str, default: float | None = None) -> float:
        """A number that is still positive and finite in 32 bits."""
        needed = "a positive, finite number"
        return float(
            self.checked(key, default, lambda v: is_number(v) and FLOAT_TINY <= v <= FLOAT_MAX, needed)
        )

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self.checked(key, default, lambda v: isinstance(v, bool), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.checked(key, default, lambda v: isinstance(v, str), "a string"))

    def section(self, key: str) -> "Fields":
        """A nested object, which is empty if it is absent."""
        return Fields(self.checked(key, {}, lambda v: isinstance(v, dict), "an object"), self.origin)

    def sections(self, key: str) -> list["Fields"]:
        """A list of nested objects, which is empty if it is absent."""
        items = self.checked(
            key,
            [],
            lambda v: isinstance(v, list) and all(isinstance(i, dict) for i in v),
            "a list of objects",
        )
        return [Fields(item, self.origin) for item in items]
