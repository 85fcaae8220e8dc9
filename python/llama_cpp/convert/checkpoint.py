"""What an architecture describes its conversion with. Shapes are in NumPy order."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..architectures import Edit
from ..errors import ModelFileError, UnsupportedError
from ..hyperparams import Hyperparams
from .config import read_config, read_hyperparams
from .safetensors import StoredTensor, read_tensors

logger = logging.getLogger(__name__)

Floats: TypeAlias = NDArray[np.float32]

SLICE_VALUES = 1 << 20  # 4 MB as F32, so that a slice and its copies stay small


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    slices: Callable[[], Iterator[Floats]]  # its rows, in order


class Checkpoint:
    """A transformers folder, and the GGUF keys and tensors that its architecture makes of it. A `TensorMap`.

    Only headers are read here, so a folder that does not fit its config fails before anything is written.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config, self.architecture = read_config(folder)
        self.n_vocab = self.config.count("vocab_size")
        self.keys: dict[str, int | float | str] = {}  # without the architecture's prefix
        self.tensors: list[PlannedTensor] = []
        self._unused = read_tensors(folder)
        self.architecture.map_tensors(self, self.architecture.read_config(self))
        if self._unused:
            raise UnsupportedError(
                f"'{folder}' has {len(self._unused)} tensor(s) that its architecture does not use, such as "
                f"'{min(self._unused)}'. Converting without them would give wrong answers."
            )

    def require(self, key: str, *supported: str) -> None:
        """Refuse a config whose `key`, if it has one, is none of `supported`."""
        if (value := self.config.text(key, supported[0])) not in supported:
            raise UnsupportedError(
                f"'{self.config.origin}' has {key} = {value!r}, but only {supported[0]!r} is supported."
            )

    def read_hyperparams(self, *, sliding_window: int | None = None) -> Hyperparams:
        """Carry over the usual sizes and RoPE settings."""
        hyperparams, factors = read_hyperparams(self.config, sliding_window)
        self.keys |= hyperparams.to_keys()
        if hyperparams.sliding_window:
            logger.warning(
                "'%s' attends over a sliding window, so its context is cut to that window's %d tokens.",
                self.folder,
                hyperparams.sliding_window,
            )
        if factors is not None:
            self.tensors.append(PlannedTensor("rope_freqs.weight", factors.shape, lambda: iter([factors])))
        return hyperparams

    def copy(self, name: str, source: str, *shape: int, edit: Edit | None = None, group: int = 1) -> None:
        self._plan(f"{name}.weight", self._take(f"{source}.weight", shape), edit, group)
        if f"{source}.bias" in self._unused:
            self._plan(f"{name}.bias", self._take(f"{source}.bias", shape[:1]), edit, group)

    def embedding_and_output(self, embedding: str, output: str, *shape: int) -> None:
        """A checkpoint that ties the two may store the matrix under either name, or under both."""
        stored = [source for source in (embedding, output) if f"{source}.weight" in self._unused]
        if self.config.flag("tie_word_embeddings", False) and len(stored) == 1:
            self.copy("token_embd", stored[0], *shape)
        else:
            self.copy("token_embd", embedding, *shape)
            self.copy("output", output, *shape)

    def ignore(self, source: str) -> None:
        self._unused.pop(source, None)

    def _take(self, source: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._unused.pop(source, None)
        if stored is None:
            raise ModelFileError(f"'{self.folder}' lacks the tensor '{source}' of shape {shape}.")
        stored.require_float()
        if stored.shape != shape:
            raise ModelFileError(
                f"'{stored.path}' does not fit its config.json: the tensor '{source}' has shape "
                f"{stored.shape}, but {shape} is needed."
            )
        return stored

    def _plan(self, name: str, stored: StoredTensor, edit: Edit | None, group: int) -> None:
        n_rows = stored.shape[0]
        step = group * max(1, SLICE_VALUES // (group * math.prod(stored.shape[1:])))

        def slices() -> Iterator[Floats]:
            for start in range(0, n_rows, step):
                rows = stored.rows(start, min(start + step, n_rows))
                yield rows if edit is None else edit(rows)

        self.tensors.append(PlannedTensor(name, stored.shape, slices))
