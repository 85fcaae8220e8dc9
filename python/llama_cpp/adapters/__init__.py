"""Reads LoRA adapters, and fits them to a model."""

import os
from pathlib import Path

from ..errors import ModelNotFoundError
from ..gguf_file import GGUFFile
from ..safe_files import expanded, explained
from . import gguf_format, peft_format
from .lora import Lora

__all__ = ["Lora", "read_lora"]


def read_lora(path: str | os.PathLike[str], file: GGUFFile, scale: float) -> Lora:
    """The adapter in a GGUF file, or in a PEFT folder or a file of one, for the model in `file`."""
    found = Path(expanded(path))
    with explained("read", found):
        if not os.fspath(path) or not found.exists():
            raise ModelNotFoundError(f"The adapter '{path}' does not exist.")
        if found.is_dir():
            updates = peft_format.read_updates(found / peft_format.WEIGHTS, file)
        elif found.name == peft_format.CONFIG:
            updates = peft_format.read_updates(found.with_name(peft_format.WEIGHTS), file)
        elif found.suffix.lower() == ".safetensors":
            updates = peft_format.read_updates(found, file)
        else:
            updates = gguf_format.read_updates(found, file)
        return Lora.from_updates(updates, scale, found)
