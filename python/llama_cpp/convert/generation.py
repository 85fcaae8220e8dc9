"""Reads generation_config.json: how the model's makers sample, and which tokens end a text."""

from pathlib import Path
from typing import Any

import numpy as np

from ..arguments import INT32_MAX
from ..fields import Fields, is_integer, is_number
from .files import GENERATION_CONFIG, read_fields

_MAX_SETTING = 1000
# Each key of transformers, with its name in GGUF and its largest value.
_FRACTIONAL = {
    "temperature": ("temp", _MAX_SETTING),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
}


def sampling_keys(folder: Path) -> dict[str, Any]:
    settings = read_fields(folder / GENERATION_CONFIG, optional=True)
    keys: dict[str, Any] = {}
    for key, (name, most) in _FRACTIONAL.items():
        if (value := settings.get(key)) is not None:
            if not (is_number(value) and 0 <= value <= most):
                settings.refuse(key, f"a number from 0 to {most}")
            keys[name] = float(value)
    if "repetition_penalty" in settings:
        keys["penalty_repeat"] = settings.positive("repetition_penalty")
    if "top_k" in settings:
        keys["top_k"] = np.int32(max(settings.count("top_k", least=-1), 0))  # -1 and 0 both mean all
    return {f"general.sampling.{name}": value for name, value in keys.items()}


def token_ids(folder: Path, config: Fields, key: str) -> list[int]:
    """An id or a list of them, from generation_config.json or else config.json."""
    settings = read_fields(folder / GENERATION_CONFIG, optional=True)
    source = settings if key in settings else config
    value = source.get(key)
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(is_integer(token) and token <= INT32_MAX for token in ids):
        source.refuse(key, "a token id or a list of them")
    return [token for token in ids if token >= 0]  # old configs say -1 for none
