"""What is here of llama-cpp-python's ctypes layer, under its module's name."""

from .compat.tokenizer import llama_model_get_vocab, llama_token_to_piece
from .functions import backend_free as llama_backend_free
from .functions import backend_init as llama_backend_init
from .functions import supports_gpu_offload as llama_supports_gpu_offload

__all__ = [
    "llama_backend_free",
    "llama_backend_init",
    "llama_model_get_vocab",
    "llama_supports_gpu_offload",
    "llama_token_to_piece",
]
