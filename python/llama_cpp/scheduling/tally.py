"""What a scheduler has done so far. Only the step writes it, and any thread may read it."""

from dataclasses import dataclass


@dataclass
class Tally:
    n_running: int = 0  # requests that have a sequence
    n_cached: int = 0  # positions
    n_set_back: int = 0  # how often a request had to pause for a full cache

    # Tokens.
    n_computed: int = 0
    n_reused: int = 0  # of prompts, which the cache held
    n_generated: int = 0
    n_drafted: int = 0
    n_guessed: int = 0  # drafted, and right
