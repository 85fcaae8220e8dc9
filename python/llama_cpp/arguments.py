"""Checks of what callers pass. Each returns the value in its plain type, or raises an error that names it."""

import numbers
import operator
import os
import reprlib
from array import array
from collections.abc import Iterable, Mapping, Set
from enum import Enum, IntEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .errors import ArgumentError, ArgumentTypeError

INT32_MAX = 2**31 - 1
MAX_SEQ_ID = 65535
FLOAT_MAX = float(np.finfo(np.float32).max)
FLOAT_TINY = float(np.finfo(np.float32).tiny)

_Enum = TypeVar("_Enum", bound=IntEnum)


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80  # so a tool's name or a tensor's shape stays whole

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to write out a long integer, and its limit can be set as low as 640 digits.
        if x.bit_length() > 2048:
            return f"<{'a negative' if x < 0 else 'an'} integer of {x.bit_length():,} bits>"
        return super().repr_int(x, level)

    def repr_instance(self, x: object, level: int) -> str:
        return " ".join(super().repr_instance(x, level).split())


def shown(value: object) -> str:
    """A short line for a message. Unlike `repr`, it is safe for a value that has not been checked."""
    return _Brief().repr(value)


def wrong_type(name: str, value: object, needed: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} must be {needed}, not {shown(value)} ({type(value).__name__}).")


def unknown_name(name: str, owner: str, known: Iterable[str]) -> str:
    """The message for a keyword or field that `owner` does not have."""
    import difflib

    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean '{close[0]}'?" if close else f"It takes: {', '.join(known)}."
    return f"{owner} does not take '{name}'. {hint}"


def integer(name: str, value: Any, least: int = 0, most: int = INT32_MAX) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise wrong_type(name, value, "an integer") from None
    if not least <= whole <= most:
        raise ArgumentError(f"{name} must be from {least:,} to {most:,}, not {shown(whole)}.")
    return whole


def number(name: str, value: Any, least: float = -FLOAT_MAX, most: float = FLOAT_MAX) -> float:
    """A number that stays finite in 32 bits."""
    if not isinstance(value, numbers.Real):
        raise wrong_type(name, value, "a number")
    real: Any = value
    if not least <= real <= most:
        if most < FLOAT_MAX:
            needed = f"from {least:g} to {most:g}"
        elif least == FLOAT_TINY:
            needed = f"finite and at least {least:g}" if 0 < real < least else "finite and above 0"
        else:
            needed = "finite" if least == -FLOAT_MAX else f"finite and at least {least:g}"
        raise ArgumentError(f"{name} must be {needed}, not {shown(value)}.")
    try:
        return float(real)
    except OverflowError:  # within bounds that are infinite
        raise ArgumentError(f"{name} must fit in a float, unlike {shown(value)}.") from None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def text(name: str, value: Any) -> str:
    """A string that has a UTF-8 form."""
    if not isinstance(value, str):
        raise wrong_type(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{name} holds the lone surrogate U+{ord(value[error.start]):04X} at index {error.start}, which "
            "is not a character. It was probably decoded with the wrong encoding, or cut inside a pair."
        ) from None
    return value


def float_rows(name: str, value: Any, width: int) -> NDArray[np.float32]:
    """A copy of finite numbers, flat or in rows, as `(n, width)`."""
    try:
        given = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        given = None
    if given is None or given.dtype.kind not in "fiu" or given.ndim not in (1, 2):
        raise wrong_type(name, value, "numbers, flat or in rows of one length")
    if given.size % width or (given.ndim == 2 and given.shape[1] != width):
        raise ArgumentError(f"{name} has the shape {given.shape}, but must be whole rows of {width} numbers.")
    with np.errstate(over="ignore"):
        rows = given.astype(np.float32, order="C").reshape(-1, width)
    if not np.isfinite(rows).all():
        raise ArgumentError(f"{name} holds a value that is NaN, or infinite in 32 bits.")
    return rows


def _family(kind: type[IntEnum]) -> str:
    return os.path.commonprefix(list(kind.__members__))  # noqa: RUF071


def _short_name(constant: IntEnum) -> str:
    return constant.name.removeprefix(_family(type(constant))).removeprefix("MOSTLY_").removeprefix("ALL_")


def member(name: str, value: Any, kind: type[_Enum], offered: Iterable[_Enum] | None = None) -> _Enum:
    """A member of `kind`, its number, or its name in any letter case. An error lists those `offered`."""
    if isinstance(value, kind):
        return value
    if isinstance(value, str):
        matches = [each for each in kind if value.upper() in (each.name, _short_name(each))]
    elif isinstance(value, Enum):
        # Families give one number different meanings. The gguf package's members have our names' endings.
        matches = [each for each in kind if each == value and f"_{each.name}".endswith(f"_{value.name}")]
    else:
        whole = integer(name, value, -INT32_MAX)
        matches = [each for each in kind if each == whole]
    if matches:
        return matches[0]
    choices = ", ".join(map(_short_name, offered or kind))
    needed = f"{name} must be one of the constants {_family(kind)}*, or of the names {choices}"
    if isinstance(value, Enum):
        raise ArgumentTypeError(f"{needed}, not {value.name}, which is of another family.")
    raise ArgumentError(f"{needed}, not {shown(value)}.")


def seed(name: str, value: Any) -> int:
    return integer(name, value, -1, 2**64 - 1)


def is_sequence(value: object) -> bool:
    """Whether `value` yields items in an order that the caller chose, and is not text."""
    # An array's single number and a pydantic model both pass for `Iterable`.
    if getattr(value, "ndim", None) == 0 or hasattr(value, "model_dump"):
        return False
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | bytearray | Mapping | Set)


def is_chat(value: object) -> bool:
    """Whether `value` is a message, or a list that begins with one."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) or hasattr(first, "model_dump")


def is_many(prompt: Any) -> bool:
    """A list of integers is one prompt and a list of dicts is one chat; a list of texts or lists is many."""
    if not isinstance(prompt, list) or not prompt:
        return False
    return isinstance(prompt[0], str) or is_sequence(prompt[0])


def token_array(name: str, tokens: Any, n_vocab: int = INT32_MAX) -> NDArray[np.int32]:
    """A copy of any sequence of token ids."""
    if not is_sequence(tokens):
        raise wrong_type(name, tokens, "a sequence of token ids")
    items = tokens.tolist() if isinstance(tokens, np.ndarray) else list(tokens)
    try:
        ids = np.frombuffer(array("i", items), np.int32)
        if not ids.size or (ids.min() >= 0 and ids.max() < n_vocab):
            return ids
    except (TypeError, OverflowError):
        pass
    # The slow way names the item that is wrong.
    checked = [integer(f"The token id {name}[{i}]", item, 0, n_vocab - 1) for i, item in enumerate(items)]
    return np.array(checked, np.int32)
