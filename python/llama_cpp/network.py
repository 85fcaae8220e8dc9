"""A file's weights on a back end, with the architecture that runs them."""

import logging
from dataclasses import replace

from . import _native
from .architectures import find_architecture
from .backends import open_backend
from .builder import Graph, Tensor, Weights
from .errors import ModelFileError, UnsupportedError
from .gguf_file import GGUFFile
from .hyperparams import Hyperparams
from .rope import Rope

logger = logging.getLogger(__name__)


class Network:
    def __init__(self, file: GGUFFile, n_threads: int) -> None:
        self.file = file
        self._architecture = find_architecture(file.metadata.get("general.architecture"))
        self.hyperparams = Hyperparams.from_file(file)
        if not file.tensors:
            raise ModelFileError(
                f"'{file.path.name}' holds no weights. To use its tokenizer, open it with vocab_only=True."
            )
        self.backend = open_backend(file.n_bytes)
        self._weights = dict(zip(file.tensors, self.backend.assign(file.native), strict=True))
        self._describe(self.hyperparams).graph.load_weights(n_threads)
        logger.info("%s runs on %s", file.path.name, self.backend.name)

    def _describe(self, hyperparams: Hyperparams) -> Tensor:
        graph = Graph()
        weights = Weights(graph, self.file, self._weights)
        logits = self._architecture.forward(graph, hyperparams, weights)
        if unused := sorted(self.file.tensors.keys() - weights.used):
            raise UnsupportedError(
                f"'{self.file.path.name}' has {len(unused)} tensor(s) that its architecture does not use, "
                f"such as '{unused[0]}'. Running without them would give wrong answers."
            )
        return logits

    def plan(
        self, rope: Rope, *, n_ubatch: int, n_threads: int, n_threads_batch: int, type_k: int, type_v: int
    ) -> _native.Context:
        """Compile the forward pass, with an empty cache."""
        logits = self._describe(replace(self.hyperparams, rope=rope))
        return _native.Context(
            logits.graph,
            logits.id,
            [self.backend],
            n_ubatch=n_ubatch,
            n_threads=n_threads,
            n_threads_batch=n_threads_batch,
            type_k=type_k,
            type_v=type_v,
        )
