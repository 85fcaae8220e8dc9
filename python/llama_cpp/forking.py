"""A child of `fork` has only the forking thread, so what the other threads held must be made anew."""

import os
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: WeakSet[ForkAware] = WeakSet()


def watch(owner: ForkAware) -> None:
    _watched.add(owner)


def in_child(renew: Callable[[], None]) -> Callable[[], None]:
    """Have every child call `renew`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=renew)
    return renew


@in_child
def _renew_all() -> None:
    for owner in list(_watched):
        owner._after_fork()
