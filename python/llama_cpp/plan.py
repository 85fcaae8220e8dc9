"""A native context made from `ContextParams`, with the bounds that are in force."""

from dataclasses import replace
from typing import NamedTuple

from . import _native
from .arguments import INT32_MAX
from .constants import LLAMA_ROPE_SCALING_TYPE_NONE
from .hyperparams import Hyperparams
from .network import Network
from .params import ContextParams
from .rope import Rope

MEMORY_SHARE = 0.5  # of the machine's or container's memory, which a cache may take when n_ctx is 0
PAGE_SLACK_SHARE = 0.25  # which partly filled pages may take beyond n_ctx


class Limit(NamedTuple):
    """How long a sequence may be, and what to tell a caller whose prompt is longer."""

    n_tokens: int
    advice: str


def thread_counts(params: ContextParams) -> tuple[int, int]:
    """For one token, and for many."""
    n_threads = params.n_threads or _native.default_thread_count()
    return n_threads, params.n_threads_batch or n_threads


def _rope(trained: Rope, params: ContextParams) -> Rope:
    unscaled = params.rope_scaling_type == LLAMA_ROPE_SCALING_TYPE_NONE
    return replace(
        trained,
        base=params.rope_freq_base or trained.base,
        scale=1.0 if unscaled else params.rope_freq_scale or trained.scale,
    )


def _limit(hyperparams: Hyperparams, n_ctx_asked: int, n_ctx: int) -> Limit:
    if n_ctx_asked:
        limit = Limit(n_ctx, "Shorten the prompt, or raise n_ctx.")
    elif n_ctx < hyperparams.n_ctx_train:
        limit = Limit(n_ctx, "That is what fits in half of the memory. Shorten the prompt, or set n_ctx.")
    else:
        advice = "That is the model's trained length. Shorten the prompt, or set n_ctx to go past it."
        limit = Limit(hyperparams.n_ctx_train, advice)
    if (window := hyperparams.sliding_window) and window <= limit.n_tokens:
        return Limit(
            window, "That is the model's sliding window, which no setting lifts. Shorten the prompt."
        )
    return limit


class Plan:
    def __init__(self, network: Network, params: ContextParams, n_sequences: int) -> None:
        hyperparams = network.hyperparams
        self.network = network  # keeps the weights alive
        self.n_sequences = n_sequences
        self.n_ubatch = min(params.n_ubatch, params.n_batch)
        n_threads, n_threads_batch = thread_counts(params)
        self.native = network.plan(
            _rope(hyperparams.rope, params),
            n_ubatch=self.n_ubatch,
            n_threads=n_threads,
            n_threads_batch=n_threads_batch,
            type_k=params.type_k,
            type_v=params.type_v,
        )
        affordable = int(MEMORY_SHARE * _native.memory_limit()) // self.native.bytes_per_token
        self.n_ctx = params.n_ctx or max(1, min(n_sequences * hyperparams.n_ctx_train, affordable, INT32_MAX))
        self.limit = _limit(hyperparams, params.n_ctx, self.n_ctx)
        n_bytes = self.n_ctx * self.native.bytes_per_token + int(PAGE_SLACK_SHARE * _native.memory_limit())
        self.native.set_limits(self.n_ctx, self.limit.n_tokens, n_bytes)
