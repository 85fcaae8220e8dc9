"""A file's weights on a back end, with the architecture that runs them."""

import functools
import logging
import os
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from . import _native, arguments
from .architectures import find_architecture
from .backends import open_backend, repacks
from .building import ModelGraph, Tensor, Weights
from .errors import ADAPTER_WAY_OUT, ModelFileError, UnsupportedError
from .fingerprint import fingerprint
from .gguf_file import GGUFFile
from .hyperparams import Hyperparams
from .rope import Rope
from .safe_files import path_text
from .timings import now_ms
from .variant import Adapter, Variant

logger = logging.getLogger(__name__)


class Network:
    def __init__(self, file: GGUFFile, n_threads: int) -> None:
        started = now_ms()
        self.file = file
        self._n_threads = n_threads
        if str(file.metadata.get("general.type")) == "adapter":
            raise ModelFileError(f"'{file.path.name}' is an adapter, not a model. {ADAPTER_WAY_OUT}")
        self._architecture = find_architecture(file.metadata.get("general.architecture"))
        self.hyperparams = Hyperparams.from_file(file)
        if not file.tensors:
            raise ModelFileError(
                f"'{file.path.name}' holds no weights. To use its tokenizer, open it with vocab_only=True."
            )
        self.adapters: list[Adapter] = []  # of all contexts; it only grows
        self.repacks = repacks(file.n_bytes)
        self.backend = open_backend(self.repacks, file.n_bytes)
        # Loading gives back the memory of a file that is not mapped, so all that is read of it is read now.
        self._read = functools.cache(file.tensor_values)
        self._fingerprint = None if file.use_mmap else fingerprint(file)
        self._weights = dict(zip(file.tensors, self.backend.assign(file.native), strict=True))
        self._load(Variant())
        file.is_loaded = True
        self.load_ms = now_ms() - started
        logger.info("%s runs on %s", file.path.name, self.backend.name)

    @property
    def fingerprint(self) -> str:
        self._fingerprint = self._fingerprint or fingerprint(self.file)
        return self._fingerprint

    def describe(self, rope: Rope, variant: Variant) -> Tensor:
        """The output of a new graph of the forward pass, whose weights are loaded."""
        graph = ModelGraph(self.backend, variant)
        weights = Weights(graph, self.file, self._weights, self._read)
        logits = self._architecture.forward(graph, replace(self.hyperparams, rope=rope), weights)
        if unused := sorted(self.file.tensors.keys() - weights._used):
            raise UnsupportedError(
                f"'{self.file.path.name}' has {len(unused)} tensor(s) that its architecture does not use, "
                f"such as '{unused[0]}'. Running without them would give wrong answers."
            )
        assert graph._hidden is not None
        graph._native.load_weights(self._n_threads)
        return graph._hidden if variant.gives == "hidden" else logits

    def _load(self, variant: Variant) -> None:
        self.describe(self.hyperparams.rope, variant)

    def lock_memory(self) -> None:
        self.describe(self.hyperparams.rope, Variant())._native.lock_weights()

    def load_lora(self, path: str | os.PathLike[str], scale: float) -> Adapter:
        from .adapters import read_lora

        lora = read_lora(path_text(path, "lora_path"), self.file, arguments.number("scale", scale))
        factors = {}
        for name, (a, b) in lora.factors.items():
            # A token picks a row of the embedding, where an input is multiplied by a matrix's columns.
            first, second = (b, a.T) if name == "token_embd.weight" else (a, b)
            factors[name] = self._adopt(f"{name}.lora_a", first), self._adopt(f"{name}.lora_b", second)
        adapter = Adapter(factors, lora.digest)
        self._load(Variant(adapters=(adapter,)))
        return adapter

    def load_control_vectors(self, vectors: dict[int, NDArray[np.float32]]) -> dict[int, _native.Weight]:
        weights = {layer: self._adopt(f"direction.{layer}", vector) for layer, vector in vectors.items()}
        self._load(Variant(control_vectors=weights))
        return weights

    def _adopt(self, name: str, values: NDArray[np.float32]) -> _native.Weight:
        return self.backend.adopt(name, np.ascontiguousarray(values))
