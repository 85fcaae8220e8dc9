"""What an architecture describes its forward pass with. Shapes are in NumPy order."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from . import _native
from .errors import ModelFileError
from .gguf_file import GGUFFile
from .rope import Rope

TOKENS = -1  # the dimension that a graph leaves open


@dataclass(frozen=True)
class Tensor:
    graph: _native.Graph
    id: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.graph.shape(self.id)

    def reshape(self, *shape: int) -> "Tensor":
        return Tensor(self.graph, self.graph.reshape(self.id, shape))

    def __add__(self, other: "Tensor") -> "Tensor":
        return Tensor(self.graph, self.graph.add(self.id, other.id))

    def __mul__(self, other: "Tensor") -> "Tensor":
        return Tensor(self.graph, self.graph.mul(self.id, other.id))


class Graph:
    def __init__(self) -> None:
        self.native = _native.Graph()
        self._tokens = self.native.tokens()
        self._positions = self.native.positions()

    def _tensor(self, tensor_id: int) -> Tensor:
        return Tensor(self.native, tensor_id)

    def weight(self, weight: _native.Weight) -> Tensor:
        return self._tensor(self.native.weight(weight))

    def embed(self, table: Tensor) -> Tensor:
        """Each token's row of `table`."""
        return self._tensor(self.native.get_rows(table.id, self._tokens))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""
        product = self._tensor(self.native.mul_mat(weight.id, x.id))
        return product if bias is None else product + bias

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return self._tensor(self.native.rms_norm(x.id, eps)) * gain

    def silu(self, x: Tensor) -> Tensor:
        return self._tensor(self.native.silu(x.id))

    def heads(self, x: Tensor, head_size: int) -> Tensor:
        """(tokens, n_head * head_size) as (tokens, n_head, head_size)."""
        return x.reshape(TOKENS, x.shape[-1] // head_size, head_size)

    def rope(self, x: Tensor, rope: Rope, factors: Tensor | None = None) -> Tensor:
        """Pair i's frequency is divided by `factors[i]`."""
        factors_id = None if factors is None else factors.id
        return self._tensor(
            self.native.rope(x.id, self._positions, factors_id, rope.n_dims, rope.base, rope.scale)
        )

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention over the cache, which `k` and `v` join. Gives (tokens, n_head * head_size)."""
        mixed = self._tensor(self.native.attention(q.id, k.id, v.id, 1 / math.sqrt(q.shape[-1])))
        return mixed.reshape(TOKENS, math.prod(mixed.shape[1:]))

    def layer_output(self, x: Tensor, layer: int) -> Tensor:
        return x

    def output(self, hidden: Tensor, head: Tensor) -> Tensor:
        return self.linear(hidden, head)


class Weights:
    """The file's tensors by GGUF name, each asked for with the shape that it must have."""

    def __init__(
        self, graph: Graph, file: GGUFFile, loaded: Mapping[str, _native.Weight], prefix: str = ""
    ) -> None:
        self._graph, self._file, self._loaded, self._prefix = graph, file, loaded, prefix
        self.used: set[str] = set()

    def block(self, index: int) -> Self:
        block = type(self)(self._graph, self._file, self._loaded, f"blk.{index}.")
        block.used = self.used
        return block

    def __call__(self, name: str, *shape: int, default: Tensor | None = None) -> Tensor:
        tensor = self.optional(name, *shape) or default
        if tensor is None:
            raise ModelFileError(
                f"'{self._file.path.name}' lacks the tensor '{self._prefix}{name}.weight' of shape {shape}."
            )
        return tensor

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self._find(f"{self._prefix}{name}.weight", shape)

    def bias(self, name: str, size: int) -> Tensor | None:
        """The bias of the weight `name`, if the file has one."""
        return self._find(f"{self._prefix}{name}.bias", (size,))

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        info = self._file.tensors.get(name)
        if info is None:
            return None
        if info.shape != shape:
            raise ModelFileError(
                f"'{self._file.path.name}' does not fit its own hyperparameters: tensor '{name}' has "
                f"shape {info.shape}, but {shape} is needed."
            )
        self.used.add(name)
        return self._graph.weight(self._loaded[name])
