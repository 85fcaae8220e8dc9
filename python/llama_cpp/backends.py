"""Chooses where a model runs."""

import logging
import os

from . import _native
from .errors import ArgumentError

logger = logging.getLogger(__name__)

# A repacked model is private memory, which the system cannot page out as it can a mapped file.
REPACK_MEMORY_SHARE = 0.75


def open_backend(repack: bool = True) -> _native.Backend:
    """The CPU, on its fastest path unless `LLAMA_CPP_CPU` names a slower one."""
    try:
        return _native.Backend(os.environ.get("LLAMA_CPP_CPU", "").strip() or None, repack)
    except ArgumentError as error:
        raise ArgumentError(f"LLAMA_CPP_CPU is wrong. {error}") from None


def repacks(model_bytes: int) -> bool:
    setting = os.environ.get("LLAMA_CPP_REPACK", "").strip()
    if setting not in ("", "0", "1"):
        raise ArgumentError(f"LLAMA_CPP_REPACK is 0 or 1, not {setting!r}.")
    if setting:
        return setting == "1"
    fits = model_bytes <= REPACK_MEMORY_SHARE * _native.memory_limit()
    if not fits:
        logger.info("The model is large for this machine's memory, so it runs from the mapped file.")
    return fits
