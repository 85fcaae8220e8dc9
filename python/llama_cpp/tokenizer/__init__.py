"""Text to token ids and back, from a GGUF file's own keys."""

from .vocabulary import Vocabulary

__all__ = ["Vocabulary"]
