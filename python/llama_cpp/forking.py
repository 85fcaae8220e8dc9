"""A child of `fork` has only the forking thread, so what the other threads held must be made anew."""

import os
from typing import Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: WeakSet[ForkAware] = WeakSet()


def watch(owner: ForkAware) -> None:
    _watched.add(owner)


def _renew_all() -> None:
    for owner in list(_watched):
        owner._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
