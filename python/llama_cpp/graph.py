"""Graphs of the engine's ops: run one on NumPy arrays, or write an architecture. See docs/graph.md."""

from .architectures import architecture
from .backends import backends
from .building import TOKENS, ModelGraph, Tensor, Weights
from .building.arrays import Graph
from .hyperparams import Hyperparams
from .rope import Rope

__all__ = [
    "TOKENS",
    "Graph",
    "Hyperparams",
    "ModelGraph",
    "Rope",
    "Tensor",
    "Weights",
    "architecture",
    "backends",
]
