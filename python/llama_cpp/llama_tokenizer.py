"""What `Llama.tokenizer` gives."""

from .compat.tokenizer import LlamaTokenizer

__all__ = ["LlamaTokenizer"]
