"""`kv_overrides`: values that stand in for a file's own keys."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from . import arguments, constants
from .constants import OverrideType
from .errors import ArgumentError, ArgumentTypeError
from .settings import Checked, setting

Scalar: TypeAlias = bool | int | float | str

_any_integer = partial(arguments.integer, least=-(2**63), most=2**64 - 1)


@dataclass
class ModelKVOverride(Checked):
    """One key's new value. `tag` says which of the three values counts."""

    key: str = setting("", arguments.text)
    tag: int | str = setting(
        constants.LLAMA_KV_OVERRIDE_TYPE_INT, partial(arguments.member, kind=OverrideType)
    )
    int_value: int = setting(0, _any_integer)
    float_value: float = setting(0.0, arguments.number)
    bool_value: bool = setting(False, arguments.flag)


Overrides: TypeAlias = Mapping[str, Scalar] | Sequence[ModelKVOverride]

_TAGGED_FIELDS: dict[int, str] = {
    constants.LLAMA_KV_OVERRIDE_TYPE_INT: "int_value",
    constants.LLAMA_KV_OVERRIDE_TYPE_FLOAT: "float_value",
    constants.LLAMA_KV_OVERRIDE_TYPE_BOOL: "bool_value",
}
# By NumPy's letter for the kind of value that a file stores.
_FITTING: dict[str, tuple[str, list[type]]] = {
    "b": ("a bool", [bool]),
    "f": ("a float", [float, int]),
    "U": ("a string", [str]),
}


def checked(name: str, value: Any) -> Overrides:
    """A copy of a dict or of a list of `ModelKVOverride`s."""
    values = by_key(name, value)
    return values if isinstance(value, Mapping) else [replace(item) for item in value]


def by_key(name: str, overrides: Any) -> dict[str, Scalar]:
    if isinstance(overrides, Mapping):
        pairs = list(overrides.items())
    elif isinstance(overrides, list | tuple):
        pairs = [_pair(f"{name}[{i}]", item) for i, item in enumerate(overrides)]
    else:
        raise arguments.wrong_type(name, overrides, "a dict or a list of ModelKVOverride")
    values: dict[str, Scalar] = {}
    for key, value in pairs:
        if not arguments.text(f"A key of {name}", key):
            raise ArgumentError(f"{name} has an empty key.")
        if key in values:
            raise ArgumentError(f"{name} has the key '{key}' twice.")
        if key == "general.alignment" or key.startswith("split."):
            raise ArgumentError(f"{name} cannot change '{key}', which says where the file's tensors lie.")
        values[key] = _scalar(f"{name}['{key}']", value)
    return values


def _pair(name: str, item: Any) -> tuple[str, Scalar]:
    if not isinstance(item, ModelKVOverride):
        raise arguments.wrong_type(name, item, "a ModelKVOverride")
    used = _TAGGED_FIELDS[int(item.tag)]
    # A forgotten tag would otherwise set the key to 0.
    if not getattr(item, used) and (others := [f for f in _TAGGED_FIELDS.values() if getattr(item, f)]):
        raise ArgumentError(
            f"{name} sets {others[0]} for '{item.key}', but its tag is {OverrideType(int(item.tag)).name}."
        )
    return item.key, getattr(item, used)


def _scalar(name: str, value: Any) -> Scalar:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Integral):
        return _any_integer(name, value)
    if isinstance(value, numbers.Real):
        return arguments.number(name, value)
    if isinstance(value, str):
        return arguments.text(name, value)
    raise arguments.wrong_type(name, value, "an integer, a float, a bool or a string")


def stated(values: Mapping[str, Scalar]) -> str:
    """The start of a message about these overrides."""
    each = (f"'{key}' the value {arguments.shown(value)}" for key, value in values.items())
    return f"kv_overrides gives {' and '.join(each)}"


def fitted(key: str, value: Scalar, stored: "np.dtype[Any] | None", origin: str) -> Scalar:
    """`value` as the type that the file `origin` stores `key` in. `stored` is `None` for an array."""
    subject = f"{stated({key: value})}, but '{origin}' has"
    if stored is None:
        raise ArgumentTypeError(f"{subject} an array there, which cannot be overridden.")
    needed, kinds = _FITTING.get(stored.kind, ("an integer", [int]))
    if type(value) not in kinds:
        raise ArgumentTypeError(f"{subject} {needed} there.")
    if stored.kind in "iu" and not (limits := np.iinfo(stored)).min <= int(value) <= limits.max:
        raise ArgumentError(f"{subject} an integer from {limits.min:,} to {limits.max:,} there.")
    return float(value) if stored.kind == "f" else value
