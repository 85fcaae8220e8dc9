"""A native context made from `ContextParams`, with the bounds that are in force."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from .arguments import INT32_MAX
from .building import Tensor
from .constants import LLAMA_POOLING_TYPE_NONE, LLAMA_POOLING_TYPE_UNSPECIFIED, PoolingType
from .description import architecture_keys
from .network import MAX_WHOLE_TEXT, Network
from .params import ContextParams, thread_counts
from .placement import STATE_COPIES
from .rope import in_force
from .variant import Adapter, Variant


class Limit(NamedTuple):
    """How long a sequence may be, and what to tell a caller whose prompt is longer."""

    n_tokens: int
    advice: str


def _limit(network: Network, n_ctx_asked: int, n_ctx: int) -> Limit:
    hyperparams = network.hyperparams
    longest = n_ctx if n_ctx_asked else min(n_ctx, hyperparams.n_ctx_train)
    if network.n_positions and network.n_positions <= longest:
        limit = Limit(network.n_positions, "The model has learned no further positions. Shorten the prompt.")
    elif n_ctx_asked:
        limit = Limit(n_ctx, "Shorten the prompt, or raise n_ctx.")
    elif not network.is_causal and min(n_ctx, hyperparams.n_ctx_train) > MAX_WHOLE_TEXT:
        limit = Limit(MAX_WHOLE_TEXT, "Shorten the text, or set n_ctx.")
    elif n_ctx < hyperparams.n_ctx_train:
        limit = Limit(
            n_ctx, "That is what fits in its share of the memory. Shorten the prompt, or set n_ctx."
        )
    else:
        advice = "That is the model's trained length. Shorten the prompt, or set n_ctx to go past it."
        limit = Limit(hyperparams.n_ctx_train, advice)
    return limit


def _pooling(network: Network, params: ContextParams) -> PoolingType:
    if params.pooling_type != LLAMA_POOLING_TYPE_UNSPECIFIED:
        return PoolingType(int(params.pooling_type))
    keys = architecture_keys(network.file)
    if network.head:  # many such files do not say so
        return PoolingType.LLAMA_POOLING_TYPE_RANK
    return PoolingType(keys.count("pooling_type", LLAMA_POOLING_TYPE_NONE, least=0, most=max(PoolingType)))


def _compile(network: Network, params: ContextParams, output: Tensor) -> _native.Context:
    n_threads, n_threads_batch = thread_counts(params)
    context = _native.Context(
        output._native,
        output._id,
        network.placement.backends,
        n_ubatch=network.step_size(params),
        n_threads=n_threads,
        n_threads_batch=n_threads_batch,
        type_k=int(params.type_k),
        type_v=int(params.type_v),
        attends_on_last=not params.offload_kqv,
    )
    network.placement.refusals.warn()
    return context


class Plan:
    def __init__(self, network: Network, params: ContextParams, n_sequences: int, variant: Variant) -> None:
        hyperparams = network.hyperparams
        self.network = network  # keeps the weights alive
        self.params = params
        self.n_sequences = n_sequences
        self.n_ubatch = network.step_size(params)
        self.rope = in_force(hyperparams.rope, params)
        self.native = _compile(network, params, network.describe(self.rope, variant, params.n_ctx))
        self._variant: Variant | None = variant
        room = network.placement.cache_room(params.offload_kqv)
        for_states = STATE_COPIES * self.native.state_bytes  # which placing the layers has left room for
        for_rows = max(room.n_bytes - for_states, room.n_bytes // 8)
        self.n_affordable = max(1, min(for_rows // max(1, self.native.bytes_per_token), INT32_MAX))
        self.n_ctx = params.n_ctx or min(n_sequences * hyperparams.n_ctx_train, self.n_affordable)
        self.limit = _limit(network, params.n_ctx, self.n_ctx)
        n_bytes = self.n_ctx * self.native.bytes_per_token + for_states + room.slack_bytes
        self.native.set_limits(self.n_ctx, self.limit.n_tokens, n_bytes)

    @property
    def pooling_type(self) -> PoolingType:
        return _pooling(self.network, self.params)

    def use(self, variant: Variant) -> None:
        """Decode with `variant` from now on. The cache keeps its rows."""
        if variant != self._variant:
            output = self.network.describe(self.rope, variant, self.params.n_ctx)
            if self._variant is None or not self._variant.computes_like(variant):
                for seq_id in self.native.seq_ids():
                    self.native.set_tokens(seq_id, [])
            self._variant = None  # in case Ctrl-C comes between the next two lines
            self.native.plan_again(output._native, output._id)
            self._variant = variant

    def computes_with(self, adapters: tuple[Adapter, ...]) -> bool:
        """Whether these adapters, and nothing else, went into the rows that can be computed again."""
        return self._variant is not None and self._variant.computes_like(Variant(adapters))

    def logits_of(self, hidden: NDArray[np.float32], adapters: tuple[Adapter, ...]) -> NDArray[np.float32]:
        """Runs the output matrix alone."""
        self.network.require_logits("Read the embeddings.")
        n = len(hidden)
        if not n:
            return np.empty((0, self.network.hyperparams.n_vocab), np.float32)
        output = self.network.describe(self.rope, Variant(adapters, reads="hidden"))
        positions, ones = np.arange(n, dtype=np.int32), np.ones(n, np.int32)
        return _compile(self.network, self.params, output).decode(
            hidden, positions, ones, ones, np.ones(n, np.bool_)
        )
