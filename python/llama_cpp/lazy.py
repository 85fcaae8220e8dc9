"""Attributes that are computed on first use, once, whichever threads ask."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import forking

_Value = TypeVar("_Value")
_lock = threading.RLock()


@forking.in_child
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


class lazy(Generic[_Value]):
    """`functools.cached_property`, which has no lock since Python 3.12, with one that survives `fork`."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        if instance is None:
            raise AttributeError(self._compute.__name__)
        name, values = self._compute.__name__, vars(instance)
        with _lock:
            if name not in values:
                values[name] = self._compute(instance)
        value: _Value = values[name]
        return value
