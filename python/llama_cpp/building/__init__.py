"""Describes computations for the engine. Shapes are in NumPy order. `llama_cpp.graph` is the public face."""

from .model import ModelGraph
from .tensor import TOKENS, Tensor
from .weights import Weights

__all__ = ["TOKENS", "ModelGraph", "Tensor", "Weights"]
