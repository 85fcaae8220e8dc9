"""Rotary position embedding, and its scaling past the trained length."""

import math
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from . import constants
from .errors import ArgumentError
from .params import ContextParams

BETA_FAST, BETA_SLOW = 32.0, 1.0  # the YaRN paper's


@dataclass(frozen=True)
class Rope:
    """Turns pairs among a head's first `n_dims` values: neighbours, or one from each half.

    Pair i's angle is `position * scale * base ** (-2i / n_dims) / factors()[i]`, and its cosine and sine are
    multiplied by `gain`.
    """

    n_dims: int
    base: float = 10000.0
    _: KW_ONLY
    pairs_halves: bool = False
    scale: float = 1.0
    attn_factor: float = 1.0
    # YaRN spares the pairs that turn over `beta_fast` times in `n_ctx_orig` positions from the scale, and
    # leaves it to those that turn under `beta_slow` times. `ext_factor` is how far: 0 is linear scaling.
    ext_factor: float = 0.0
    n_ctx_orig: int = 0
    beta_fast: float = BETA_FAST
    beta_slow: float = BETA_SLOW

    @property
    def is_yarn(self) -> bool:
        return self.ext_factor != 0 and self.scale != 1

    @property
    def gain(self) -> float:
        return self.attn_factor * (yarn_gain(1 / self.scale) if self.is_yarn else 1.0)

    def factors(self, *, whole_pairs: bool = True) -> NDArray[np.float32] | None:
        """With `whole_pairs`, the blend between the two betas is widened to start and end on a pair."""
        if not self.is_yarn:
            return None
        first, last = self._pair_that_turns(self.beta_fast), self._pair_that_turns(self.beta_slow)
        if whole_pairs:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.n_dims - 1)
        blend = np.clip((np.arange(self.n_dims // 2) - first) / max(last - first, 0.001), 0, 1)
        spared = self.ext_factor * (1 - blend)
        return np.asarray(1 / (1 - spared + spared / self.scale), np.float32)

    def _pair_that_turns(self, n_times: float) -> float:
        return self.n_dims / 2 * math.log(self.n_ctx_orig / (n_times * math.tau), self.base)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """Sharpens attention, which flattens as it spreads over `factor` times as many positions."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def in_force(trained: Rope, params: ContextParams) -> Rope:
    """The model's own RoPE, with what `params` changes."""
    kind = params.rope_scaling_type
    if params.yarn_ext_factor >= 0:
        ext_factor = params.yarn_ext_factor
    elif kind == constants.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED:
        ext_factor = trained.ext_factor
    else:
        ext_factor = (trained.ext_factor or 1.0) if kind == constants.LLAMA_ROPE_SCALING_TYPE_YARN else 0.0
    unscaled = kind == constants.LLAMA_ROPE_SCALING_TYPE_NONE
    rope = replace(
        trained,
        base=params.rope_freq_base or trained.base,
        scale=1.0 if unscaled else params.rope_freq_scale or trained.scale,
        attn_factor=trained.attn_factor * (params.yarn_attn_factor if params.yarn_attn_factor > 0 else 1.0),
        ext_factor=ext_factor,
        n_ctx_orig=params.yarn_orig_ctx or trained.n_ctx_orig,
        beta_fast=_beta(params.yarn_beta_fast, BETA_FAST, trained.beta_fast),
        beta_slow=_beta(params.yarn_beta_slow, BETA_SLOW, trained.beta_slow),
    )
    if rope.ext_factor > 1:
        raise ArgumentError(f"yarn_ext_factor must be at most 1, not {rope.ext_factor:g}.")
    if rope.is_yarn and rope.base <= 1:
        raise ArgumentError(f"rope_freq_base must be over 1 for YaRN, not {rope.base:g}.")
    if rope.is_yarn and rope.beta_fast < rope.beta_slow:
        raise ArgumentError(
            f"yarn_beta_fast must be at least the slow beta, {rope.beta_slow:g}, not {rope.beta_fast:g}."
        )
    return rope


def _beta(asked: float, default: float, trained: float) -> float:
    """The field's default is a real value, but it must not override a model that states its own."""
    return trained if asked <= 0 or asked == default else asked
