"""What the params classes are made of: dataclasses whose fields are checked whenever they are set."""

from collections.abc import Callable
from dataclasses import field
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from . import arguments
from .errors import ArgumentTypeError

Check: TypeAlias = Callable[[str, Any], Any]
_Value = TypeVar("_Value")


class _UnknownFieldError(ArgumentTypeError, AttributeError):
    """Python raises `TypeError` for an unknown keyword and `AttributeError` for an unknown attribute."""


def setting(default: _Value, check: Check) -> _Value:
    return field(default=default, metadata={"check": check})


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


class Checked:
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        if len(args) > (most := len(cls.__dataclass_fields__)):
            raise ArgumentTypeError(f"{cls.__name__} has {most} fields, but {len(args)} values were given.")
        for name in fields:
            cls._find(name)
        return super().__new__(cls)

    @classmethod
    def _find(cls, name: str) -> Any:
        if name not in cls.__dataclass_fields__:
            raise _UnknownFieldError(arguments.unknown_name(name, cls.__name__, cls.__dataclass_fields__))
        return cls.__dataclass_fields__[name]

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._find(name).metadata.get("check")  # a subclass's own fields have none
        super().__setattr__(name, check(name, value) if check else value)
