"""Rotary position embedding, and its scaling past the trained length."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rope:
    """Turns neighbouring pairs among a head's first `n_dims` values. Positions are times `scale`."""

    n_dims: int
    base: float
    scale: float = 1.0
