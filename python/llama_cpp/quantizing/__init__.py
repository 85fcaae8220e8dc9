"""Quantizing of GGUF files. The work is imported only when there is some to do."""

from .params import ModelQuantizeParams

__all__ = ["ModelQuantizeParams"]
