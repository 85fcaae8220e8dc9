"""What an architecture describes its forward pass with. Shapes are in NumPy order."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from . import _native
from .errors import ModelFileError
from .gguf_file import GGUFFile
from .rope import Rope
from .variant import Variant

TOKENS = -1  # the dimension that a graph leaves open


@dataclass(frozen=True)
class Tensor:
    graph: _native.Graph
    id: int
    name: str = ""  # of a weight, as adapters know it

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
    """Adapters, control vectors and the kind of input come from the variant, so no architecture has them."""

    def __init__(self, variant: Variant | None = None) -> None:
        self.native = _native.Graph()
        self.hidden: Tensor | None = None
        self._variant = variant or Variant()
        self._tokens = self.native.tokens()
        self._positions = self.native.positions()

    def _tensor(self, tensor_id: int) -> Tensor:
        return Tensor(self.native, tensor_id)

    def weight(self, weight: _native.Weight, name: str = "") -> Tensor:
        return Tensor(self.native, self.native.weight(weight), name)

    def _lora_factors(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        pairs = [each.factors[weight.name] for each in self._variant.adapters if weight.name in each.factors]
        return [(self.weight(first), self.weight(second)) for first, second in pairs]

    def embed(self, table: Tensor) -> Tensor:
        """Each token's row of `table`."""
        if self._variant.reads == "embeddings":
            return self._tensor(self.native.embeddings(table.shape[-1]))
        rows = self._tensor(self.native.get_rows(table.id, self._tokens))
        for first, second in self._lora_factors(table):
            rows = rows + self.linear(self.embed(first), second)
        return rows

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`."""
        product = self._tensor(self.native.mul_mat(weight.id, x.id))
        for first, second in self._lora_factors(weight):
            product = product + self.linear(self.linear(x, first), second)
        return product if bias is None else product + bias

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return self._tensor(self.native.rms_norm(x.id, eps)) * gain

    def silu(self, x: Tensor) -> Tensor:
        return self._tensor(self.native.silu(x.id))

    def heads(self, x: Tensor, head_size: int) -> Tensor:
        """(tokens, n_head * head_size) as (tokens, n_head, head_size)."""
        return x.reshape(TOKENS, x.shape[-1] // head_size, head_size)

    def rope(self, x: Tensor, rope: Rope, factors: NDArray[np.float32] | None = None) -> Tensor:
        """Pair i's frequency is divided by `factors[i]`, as well as by the scaling's own factor."""
        if (own := rope.factors()) is not None:
            factors = own if factors is None else own * factors
        return self._tensor(
            self.native.rope(x.id, self._positions, factors, rope.n_dims, rope.base, rope.scale, rope.gain)
        )

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention over the cache, which `k` and `v` join. Gives (tokens, n_head * head_size)."""
        scale, sees_ahead = 1 / math.sqrt(q.shape[-1]), not self._variant.is_causal
        mixed = self._tensor(self.native.attention(q.id, k.id, v.id, scale, sees_ahead))
        return mixed.reshape(TOKENS, math.prod(mixed.shape[1:]))

    def layer_output(self, x: Tensor, layer: int) -> Tensor:
        """What a layer hands to the next, which a control vector steers."""
        vector = self._variant.control_vectors.get(layer)
        return x if vector is None else x + self.weight(vector)

    def output(self, hidden: Tensor, head: Tensor) -> Tensor:
        """The logits of `hidden`, whose rows are the model's embeddings."""
        if self._variant.reads == "hidden":
            hidden = self._tensor(self.native.embeddings(hidden.shape[-1]))
        self.hidden = hidden
        return self.linear(hidden, head)


class Weights:
    """The file's tensors by GGUF name, each asked for with the shape that it must have."""

    def __init__(
        self,
        graph: Graph,
        file: GGUFFile,
        loaded: Mapping[str, _native.Weight],
        read: Callable[[str], NDArray[np.float32]] | None = None,
    ) -> None:
        self._graph, self._file, self._loaded, self._read = graph, file, loaded, read or file.tensor_values
        self._prefix = ""
        self.used: set[str] = set()

    def block(self, index: int) -> Self:
        block = copy(self)  # with the same `used`
        block._prefix = f"blk.{index}."
        return block

    def __call__(self, name: str, *shape: int, default: Tensor | None = None) -> Tensor:
        tensor = self.optional(name, *shape)
        if tensor is None and default is not None:
            return replace(default, name=f"{self._prefix}{name}.weight")  # a tied weight is adapted apart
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

    def values(self, name: str, *shape: int) -> NDArray[np.float32] | None:
        """A small tensor that sets up an op, if the file has it."""
        name = f"{self._prefix}{name}.weight"
        return self._read(name) if self._take(name, shape) else None

    def _find(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        return self._graph.weight(self._loaded[name], name) if self._take(name, shape) else None

    def _take(self, name: str, shape: tuple[int, ...]) -> bool:
        info = self._file.tensors.get(name)
        if info is None:
            return False
        if info.shape != shape:
            raise ModelFileError(
                f"'{self._file.path.name}' does not fit its own hyperparameters: tensor '{name}' has "
                f"shape {info.shape}, but {shape} is needed."
            )
        self.used.add(name)
        return True
