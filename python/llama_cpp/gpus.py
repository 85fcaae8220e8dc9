"""The machine's GPUs: Apple's on a Mac, and NVIDIA's elsewhere."""

import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import _native
from .errors import LlamaError, UnsupportedError

CUBLAS_NAME = "libcublas.so.13"
USES_METAL = sys.platform == "darwin"
# No self-check catches a crash in host code, so this holds until the tests have passed on a Mac.
METAL_IS_OFF = (
    "Metal is off unless asked for, as it has only run on an emulator. "
    "To turn it on, give n_gpu_layers=-1, or -ngl -1 to the command."
)


class Gpu(NamedTuple):
    number: int
    name: str
    free_bytes: int
    total_bytes: int
    most_cache_bytes: int


def _count_or_raise() -> int:
    return 1 if USES_METAL else _native.cuda_count()


def count() -> int:
    """Usable or not. It opens none of them."""
    try:
        return _count_or_raise()
    except LlamaError:
        return 0


def may_be_there() -> bool:
    """Also when a driver is there but cannot serve, so that a GPU may be sitting unused."""
    try:
        return _count_or_raise() > 0
    except LlamaError as error:
        return not isinstance(error, UnsupportedError)


def describe(number: int) -> Gpu:
    return Gpu(number, *(_native.metal_describe() if USES_METAL else _native.cuda_describe(number)))


def survey(numbers: Sequence[int] | None = None) -> Iterator[Gpu | str]:
    """Each of these GPUs, or of all, or the reason why it cannot be used. Opening one takes memory on it."""
    try:
        n_gpus = _count_or_raise()
    except LlamaError as error:
        yield str(error)
        return
    for number in range(n_gpus) if numbers is None else numbers:
        try:
            yield describe(number)
        except LlamaError as error:
            yield str(error) if USES_METAL else f"GPU {number}: {error}"


def usable() -> Iterator[Gpu]:
    return (found for found in survey() if isinstance(found, Gpu))


def cublas() -> str | None:
    """`LLAMA_CPP_CUBLAS`, or the library that pip installed. "" means none, and `None` the system's."""
    if setting := os.environ.get("LLAMA_CPP_CUBLAS", "").strip():
        return "" if setting == "0" else setting
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or []
    paths = (Path(folder, "cu13", "lib", CUBLAS_NAME) for folder in folders)
    return next((str(path) for path in paths if path.is_file()), None)


def open_gpus(numbers: Sequence[int], shares: Sequence[float] | None = None) -> _native.Backend:
    """The first runs the ops. With more, each multiplies its share of every matrix's rows."""
    if USES_METAL:
        return _native.Backend.metal()
    return _native.Backend.cuda(numbers, shares or [1] * len(numbers), cublas())


class Refusals:
    """Warns once of each op that a GPU has left to the CPU."""

    def __init__(self, backends: Sequence[_native.Backend]) -> None:
        self._backends = backends
        self._told: set[tuple[str, str]] = set()

    @property
    def has_warned(self) -> bool:
        return bool(self._told)

    def warn(self) -> None:
        for backend in self._backends:
            if new := [each for each in backend.refusals if (backend.name, each) not in self._told]:
                self._told.update((backend.name, each) for each in new)
                message = f"{backend.name} leaves work to the CPU, which is slower. {' '.join(new)}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
