"""A file's weights on their devices, with the architecture that runs them."""

import functools
import logging
import os
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from . import _native, arguments
from .architectures import ROPE_HALVES, find_architecture
from .building import TOKENS, ModelGraph, Tensor, Weights
from .errors import ADAPTER_WAY_OUT, ArgumentError, ModelFileError, UnsupportedError
from .fingerprint import fingerprint
from .gguf_file import GGUFFile
from .hyperparams import Hyperparams
from .params import ContextParams, ModelParams, thread_counts
from .placement import Placement
from .reranking.head import TENSORS as HEAD_TENSORS
from .reranking.head import Head
from .rope import Rope
from .safe_files import path_text
from .timings import now_ms
from .variant import Adapter, Variant

logger = logging.getLogger(__name__)

MAX_WHOLE_TEXT = 8192  # for an encoder when n_ctx is 0, as its scratch memory must hold the longest text


class Network:
    def __init__(self, file: GGUFFile, params: ModelParams, context_params: ContextParams) -> None:
        started = now_ms()
        self.file = file
        self._n_threads = max(thread_counts(context_params))
        if str(file.metadata.get("general.type")) == "adapter":
            raise ModelFileError(f"'{file.name}' is an adapter, not a model. {ADAPTER_WAY_OUT}")
        self._architecture = find_architecture(file.metadata.get("general.architecture"))
        stated = Hyperparams.from_file(file)
        rope = replace(stated.rope, pairs_halves=self._architecture.rope_type == ROPE_HALVES)
        self.hyperparams = replace(stated, rope=rope)
        self.is_causal = stated.read("attention.causal", bool, self._architecture.is_causal)
        table = file.tensors.get("position_embd.weight")
        self.n_positions = table.shape[0] if table else None  # where each is learned, there are no others
        if not file.tensors:
            raise ModelFileError(
                f"'{file.name}' holds no weights. To use its tokenizer, open it with vocab_only=True."
            )
        self.adapters: list[Adapter] = []  # of all contexts; it only grows
        self.placement = Placement(file, stated, params, context_params, self._step_bytes(context_params))
        # Loading gives back the memory of a file that is not mapped, so all that is read of it is read now.
        self._read = functools.cache(file.tensor_values)
        self.may_rerank = self._architecture.may_rerank
        is_reranker = self.may_rerank and not HEAD_TENSORS.isdisjoint(file.tensors)
        self.head = Head(file, stated.n_embd, self._read) if is_reranker else None
        if self.head and self.reads_pairs:
            self._read("position_embd.weight")
        self._fingerprint = None if file.use_mmap else fingerprint(file)
        homes = [self.placement.backend_of(name) for name in file.tensors]
        self._weights = dict(zip(file.tensors, _native.assign(file.native, homes), strict=True))
        self._has_head = False  # the first description tells
        self._load(Variant())
        self.placement.follow(
            {name: info for name, info in file.tensors.items() if self._weights[name].has_moved}
        )
        file.is_loaded = True
        self.load_ms = now_ms() - started
        logger.info("%s has %s.", file.name, self.placement)
        if self.placement.reason:
            logger.info("No GPU is used. %s", self.placement.reason)

    def step_size(self, params: ContextParams) -> int:
        """How many tokens are computed at once. An encoder cannot cut a batch, nor a text."""
        if self.is_causal:
            name, size = "The lesser of n_batch and n_ubatch", min(params.n_ubatch, params.n_batch)
        else:
            longest = params.n_ctx or min(self.hyperparams.n_ctx_train, MAX_WHOLE_TEXT)
            name = "The greater of an encoder's n_batch and n_ctx"
            size = max(params.n_batch, min(longest, self.n_positions or longest))
        return arguments.integer(name, size, 1, _native.MAX_RUN_TOKENS)

    def _step_bytes(self, params: ContextParams) -> int:
        """An estimate from above, as the weights must be placed before any plan is made."""
        hp = self.hyperparams
        n_used = max(hp.read("expert_used_count", int, 1), 1)
        n_floats = 3 * n_used * max(hp.n_ff, hp.n_embd) + 8 * hp.n_embd + hp.n_vocab * self.is_causal
        return 4 * n_floats * self.step_size(params)

    @property
    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or fingerprint(self.file)
        return self._fingerprint

    @property
    def has_logits(self) -> bool:
        return self.is_causal and self._has_head and self.head is None

    @property
    def reads_pairs(self) -> bool:
        """Whether it has a token type for a second text."""
        types = self.file.tensors.get("token_types.weight")
        return bool(self.n_positions and types and types.shape[:-1] > (1,))

    def require_logits(self, way_out: str = "Call embed.") -> None:
        if self.head:
            raise UnsupportedError(
                f"'{self.file.name}' is a reranker: it gives scores, and no logits or text. "
                "Call Model.rerank."
            )
        if not self.has_logits:
            raise UnsupportedError(
                f"'{self.file.name}' is an encoder ({self._architecture.name}): it gives embeddings, "
                f"and no logits or text. {way_out}"
            )

    def describe(self, rope: Rope, variant: Variant, n_ctx: int = 0) -> Tensor:
        """The output of a new graph of the forward pass, whose weights are loaded."""
        graph = ModelGraph(
            self.placement.backends[0], variant if self.is_causal else variant._replace(is_causal=False)
        )
        weights = Weights(graph, self.file, self._weights, self._read)
        hyperparams = replace(self.hyperparams, rope=rope, n_ctx=n_ctx or self.hyperparams.n_ctx)
        logits = self._architecture.forward(graph, hyperparams, weights)
        self._check_result(graph, logits)
        self._has_head = graph._has_head
        used = weights._used | HEAD_TENSORS if self.head else weights._used
        if unused := sorted(self.file.tensors.keys() - used):
            raise UnsupportedError(
                f"'{self.file.name}' has {len(unused)} tensor(s) that its architecture does not use, "
                f"such as '{unused[0]}'. Running without them would give wrong answers."
            )
        assert graph._hidden is not None
        graph._native.load_weights(self._n_threads, self.placement.cpu)
        self.placement.refusals.warn()
        return graph._hidden if variant.gives == "hidden" else logits

    def _check_result(self, graph: ModelGraph, result: object) -> None:
        owner, hp = f"The architecture {self._architecture.name!r}", self.hyperparams
        if graph._hidden is None:
            raise ArgumentError(f"{owner} never calls g.output. End it with `return g.output(hidden, head)`.")
        if graph._hidden.shape != (TOKENS, hp.n_embd):
            raise ArgumentError(
                f"{owner} gives g.output {graph._hidden}, but (tokens, {hp.n_embd}) is needed."
            )
        width = hp.n_vocab if graph._has_head else hp.n_embd
        if not (isinstance(result, Tensor) and result._ops is graph and result.shape == (TOKENS, width)):
            raise ArgumentError(
                f"{owner} returns {arguments.shown(result)}, "
                f"but what g.output gives, (tokens, {width}), is needed."
            )

    def _load(self, variant: Variant) -> None:
        self.describe(self.hyperparams.rope, variant)

    def lock_memory(self) -> None:
        self.describe(self.hyperparams.rope, Variant())._native.lock_weights()

    def load_lora(self, path: str | os.PathLike[str], scale: float) -> Adapter:
        from .adapters import read_lora

        lora = read_lora(path_text(path, "lora_path"), self.file, arguments.number("scale", scale))
        if self.head and not HEAD_TENSORS.isdisjoint(lora.factors):
            raise UnsupportedError(
                f"The adapter '{path}' updates a reranker's head, which cannot be adapted. "
                "Merge the adapter into its model, and convert that."
            )
        factors = {}
        for name, (a, b) in lora.factors.items():
            # A token picks a row of the embedding, where an input is multiplied by a matrix's columns.
            first, second = (b, a.T) if name == "token_embd.weight" else (a, b)
            factors[name] = self._adopt(f"{name}.lora_a", first), self._adopt(f"{name}.lora_b", second)
        adapter = Adapter(factors, lora.digest)
        self._load(Variant(adapters=(adapter,)))
        return adapter

    def load_control_vectors(self, vectors: dict[int, NDArray[np.float32]]) -> dict[int, _native.Weight]:
        weights = {layer: self._adopt(f"blk.{layer}.direction", vector) for layer, vector in vectors.items()}
        self._load(Variant(control_vectors=weights))
        return weights

    def _adopt(self, name: str, values: NDArray[np.float32]) -> _native.Weight:
        return self.placement.backend_of(name).adopt(name, np.ascontiguousarray(values))
