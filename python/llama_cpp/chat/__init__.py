"""Messages and tools to token ids, through a model's chat template, and the reply back to a message."""

from .messages import template_kwargs
from .template import ChatTemplate
from .tools import Tools, read_tools

__all__ = ["ChatTemplate", "Tools", "read_tools", "template_kwargs"]
