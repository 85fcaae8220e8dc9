"""Opens the CPU, and any back end by its name."""

import logging
import os
import re
import sys

from . import _native, gpus
from .arguments import shown
from .errors import ArgumentError

logger = logging.getLogger(__name__)

# A repacked model is private memory, which the system cannot page out as it can a mapped file.
REPACK_MEMORY_SHARE = 0.75
# What recoding may add unasked, so that memory stays within 1.1 times the file and 200 MB.
RECODE_SHARE, RECODE_BYTES = 0.1, 48 << 20


def open_backend(repack: bool = True, model_bytes: int = 0, *, may_recode: bool = True) -> _native.Backend:
    """The CPU, on its fastest path unless `LLAMA_CPP_CPU` names a slower one."""
    recodes = may_recode and _switch("LLAMA_CPP_RECODE")
    spare = int(RECODE_SHARE * model_bytes) + RECODE_BYTES if recodes is None else recodes << 62
    try:
        return _native.Backend(os.environ.get("LLAMA_CPP_CPU", "").strip() or None, repack, spare)
    except ArgumentError as error:
        raise ArgumentError(f"LLAMA_CPP_CPU is wrong. {error}") from None


def _cpu_names() -> list[str]:
    return ["cpu", *(f"cpu:{isa}" for isa in _native.supported_isas())]


def backends() -> list[str]:
    """The names that `Graph` takes here: the CPU as a model uses it, each of its paths, and each GPU."""
    return [*_cpu_names(), *("metal" if gpus.USES_METAL else f"cuda:{gpu.number}" for gpu in gpus.usable())]


def open_named(name: str) -> list[_native.Backend]:
    """That back end, and after a GPU the CPU, for what it cannot run."""
    if name in _cpu_names() and name != "cpu":
        return [_native.Backend(name.removeprefix("cpu:"))]
    # A recoded weight cannot give its rows, which a later run may ask for.
    cpu = open_backend(may_recode=False)
    if name == "cpu":
        return [cpu]
    if name == "metal":
        return [_native.Backend.metal(), cpu]
    if match := isinstance(name, str) and not gpus.USES_METAL and re.fullmatch(r"cuda(?::(\d{1,9}))?", name):
        return [gpus.open_gpus([int(match[1] or 0)]), cpu]
    raise ArgumentError(f"There is no back end {shown(name)} here. There are: {', '.join(backends())}.")


def _switch(variable: str) -> bool | None:
    setting = os.environ.get(variable, "").strip()
    if setting not in ("", "0", "1"):
        raise ArgumentError(f"{variable} is 0 or 1, not {setting!r}.")
    return setting == "1" if setting else None


def repacks(model_bytes: int) -> bool:
    if (setting := _switch("LLAMA_CPP_REPACK")) is not None:
        return setting
    # The file stays mapped beside the copy, which counts in a 32-bit address space.
    fits = model_bytes <= min(REPACK_MEMORY_SHARE * _native.memory_limit(), sys.maxsize // 2)
    if not fits:
        logger.info("The model is large for this machine's memory, so it runs from the mapped file.")
    return fits
