"""What a forward pass depends on beyond its model. A context plans again when any of it changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from . import _native


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA on a back end. For each weight's name, the two matrices that its input meets in turn."""

    factors: Mapping[str, tuple[_native.Weight, _native.Weight]]
    digest: str


class Variant(NamedTuple):
    adapters: tuple[Adapter, ...] = ()
    control_vectors: Mapping[int, _native.Weight] = {}  # by layer
    is_causal: bool = True
    # "hidden" is the last layer's normed output, which the output matrix turns into logits.
    # In "pairs", a position past the model's table marks a token of the second text.
    reads: Literal["tokens", "pairs", "embeddings", "hidden"] = "tokens"
    gives: Literal["logits", "hidden"] = "logits"

    def computes_like(self, other: "Variant") -> bool:
        """Whether the same tokens give both the same cache rows."""
        return self._replace(reads=other.reads, gives=other.gives) == other
