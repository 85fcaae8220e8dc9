"""The names of llama-cpp-python's module `llama`."""

from .compat.caches import BaseLlamaCache, LlamaCache, LlamaDiskCache, LlamaRAMCache
from .compat.hooks import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from .compat.llama import Llama
from .compat.state import LlamaState
from .compat.tokenizer import LlamaTokenizer
from .llama_grammar import LlamaGrammar
from .llama_speculative import LlamaDraftModel

__all__ = [
    "BaseLlamaCache",
    "Llama",
    "LlamaCache",
    "LlamaDiskCache",
    "LlamaDraftModel",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaTokenizer",
    "LogitsProcessor",
    "LogitsProcessorList",
    "StoppingCriteria",
    "StoppingCriteriaList",
]
