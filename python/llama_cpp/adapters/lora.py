"""A LoRA adapter, whatever it was stored as. Shapes are in NumPy order."""

import hashlib
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, ModelFileError

Floats: TypeAlias = NDArray[np.float32]


class Update(NamedTuple):
    """Adds `strength * b @ a` to the model's tensor `target`."""

    target: str
    a: Floats  # (rank, n_in)
    b: Floats  # (n_out, rank)
    strength: float


@dataclass(frozen=True, eq=False)
class Lora:
    # `(a, b)` by the model's tensor, which gains `b @ a`. In a model that ties the two, `token_embd.weight`
    # is only the lookup, and `output.weight` is the head.
    factors: Mapping[str, tuple[Floats, Floats]]
    digest: str

    @classmethod
    def from_updates(cls, updates: Iterable[Update], scale: float, origin: Path) -> Self:
        factors, digests = {}, []
        for update in updates:
            if not (np.isfinite(update.a).all() and np.isfinite(update.b).all()):
                raise ModelFileError(
                    f"'{origin}' is damaged: its values for '{update.target}' are not finite."
                )
            with np.errstate(over="ignore", invalid="ignore"):
                b = np.ascontiguousarray(update.b * np.float32(update.strength * scale))
            if not np.isfinite(b).all():
                raise ArgumentError(f"At a scale of {scale:g}, '{origin}' overflows in '{update.target}'.")
            factors[update.target] = np.ascontiguousarray(update.a), b
            digests.append(_digest(update, scale))
        if not factors:
            raise ModelFileError(f"'{origin}' holds no LoRA matrices.")
        return cls(factors, hashlib.sha256(b"".join(sorted(digests))).hexdigest())


def _digest(update: Update, scale: float) -> bytes:
    """Session files store this, so it must never change. It takes the values before they are scaled."""
    digest = hashlib.sha256(update.target.encode() + b"\0")
    digest.update(struct.pack("<Qdd", len(update.a), update.strength, scale))
    for matrix in (update.a, update.b):
        digest.update(np.ascontiguousarray(matrix, "<f4").data)
    return digest.digest()
