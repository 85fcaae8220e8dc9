"""Where the chance in a `Llama`'s calls comes from."""

from .. import arguments
from ..constants import LLAMA_DEFAULT_SEED
from ..sampling import actual_seed, asks_for_chance

_STEP = 0x9E3779B97F4A7C15  # odd and large, so that the calls after nearby seeds share none


class Seeds:
    """A seed makes a series of calls repeatable, while each call in the series still differs."""

    def __init__(self, seed: int | None) -> None:
        seed = LLAMA_DEFAULT_SEED if seed is None else arguments.seed("seed", seed)
        self._is_fixed = not asks_for_chance(seed)
        self.seed = actual_seed(seed)
        self.n_draws = 0  # of `sample`
        self.first_draw = 0  # of those on the present logits; a saved state goes back to it

    def for_call(self) -> int:
        if not self._is_fixed:  # so that forked workers differ
            return LLAMA_DEFAULT_SEED
        seed, self.seed = self.seed, (self.seed + _STEP) % 2**64
        return seed
