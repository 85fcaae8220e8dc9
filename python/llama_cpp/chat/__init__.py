"""Messages to token ids, through a model's chat template."""

from .template import ChatTemplate

__all__ = ["ChatTemplate"]
