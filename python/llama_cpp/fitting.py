"""Shares a model's layers among GPUs, by the sizes alone."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from .gguf_file import TensorInfo

# The parts of a model are its layers, by their numbers, and these two.
INPUT, OUTPUT = -1, -2


def part_of(name: str, *, is_tied: bool) -> int:
    if layer := re.match(r"blk\.(\d{1,9})\.", name):
        return int(layer[1])
    return OUTPUT if name.startswith("output") or (is_tied and name.startswith("token_embd.")) else INPUT


class Room(NamedTuple):
    """A GPU's share of the weights, in any unit, and the bytes that it has for them and for the cache."""

    share: float
    n_bytes: int


@dataclass(frozen=True)
class Sizes:
    weights: Mapping[int, int]  # by part
    n_layer: int
    cache: Sequence[int]  # by layer
    is_tied: bool

    @classmethod
    def of(cls, tensors: Mapping[str, TensorInfo], n_layer: int, cache: Sequence[int]) -> "Sizes":
        is_tied = "output.weight" not in tensors
        weights: Counter[int] = Counter()
        for name, tensor in tensors.items():
            weights[part_of(name, is_tied=is_tied)] += tensor.n_bytes
        return cls(weights, n_layer, cache, is_tied)

    def last_parts(self, n_layers: int) -> list[int]:
        """So many layers with the output, in order. One more than there are adds the input."""
        layers = range(max(self.n_layer - n_layers, 0), self.n_layer)
        return [*([INPUT] if n_layers > self.n_layer else []), *layers, OUTPUT] if n_layers else []

    def cache_of(self, part: int) -> int:
        return self.cache[part] if part >= 0 else 0

    def deal(self, parts: Sequence[int], rooms: Sequence[Room]) -> dict[int, int]:
        """Each part goes to the GPU in whose share of the bytes its middle lies."""
        sizes = [self.weights[part] + self.cache_of(part) for part in parts]
        scale = sum(sizes) / sum(room.share for room in rooms)
        ends = list(accumulate(room.share * scale for room in rooms))[:-1]
        return {
            part: bisect_right(ends, end - size / 2)
            for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True)
        }

    def fits(self, parts: Sequence[int], rooms: Sequence[Room], *, by_rows: bool) -> bool:
        needs = [0.0] * len(rooms)
        total = sum(room.share for room in rooms)
        for part, gpu in (dict.fromkeys(parts, 0) if by_rows else self.deal(parts, rooms)).items():
            needs[gpu] += self.cache_of(part)
            # Rows are looked up in a table, so it stays whole.
            if not by_rows or part == INPUT or (part == OUTPUT and self.is_tied):
                needs[gpu] += self.weights[part]
                continue
            for index, room in enumerate(rooms):
                needs[index] += self.weights[part] * room.share / total
        return all(need <= room.n_bytes or not need for need, room in zip(needs, rooms, strict=True))

    def most_parts(self, rooms: Sequence[Room], *, by_rows: bool) -> list[int]:
        choices = map(self.last_parts, range(self.n_layer + 1, 0, -1))
        return next((parts for parts in choices if self.fits(parts, rooms, by_rows=by_rows)), [])
