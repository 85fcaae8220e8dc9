"""The layers that turn a reranker's pooled embedding into a score.

They meet one row for each document, so they run here, and the network's graph is that of any other model.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..description import architecture_keys
from ..errors import ModelFileError
from ..gguf_file import GGUFFile

DENSE, OUTPUT = "cls", "cls.output"
TENSORS = frozenset(f"{layer}.{part}" for layer in (DENSE, OUTPUT) for part in ("weight", "bias"))
LABELS_KEY = "classifier.output_labels"
YES_NO = ["yes", "no"]


class _Linear(NamedTuple):
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]

    def __call__(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        # BLAS would add in an order that depends on its threads.
        result: NDArray[np.float64] = (self.weight * x).sum(axis=1) + self.bias
        return result


class Head:
    def __init__(self, file: GGUFFile, n_embd: int, read: Callable[[str], NDArray[np.float32]]) -> None:
        def values(name: str, *shape: int) -> NDArray[np.float32]:
            found = file.tensors[name].shape
            if shape not in (found, (1, *found)):  # writers leave out the axis of a single label
                raise file.wrong_shape(name, shape)
            return read(name).reshape(shape)

        def layer(name: str, n_out: int) -> _Linear:
            has_bias = f"{name}.bias" in file.tensors
            bias = values(f"{name}.bias", n_out) if has_bias else np.zeros(n_out, np.float32)
            return _Linear(values(f"{name}.weight", n_out, n_embd), bias)

        if f"{OUTPUT}.weight" not in file.tensors:
            raise ModelFileError(f"'{file.name}' is a reranker, but lacks the tensor '{OUTPUT}.weight'.")
        shape = file.tensors[f"{OUTPUT}.weight"].shape
        self.n_labels = shape[0] if len(shape) > 1 else 1
        self.has_dense = f"{DENSE}.weight" in file.tensors
        self._dense = layer(DENSE, n_embd) if self.has_dense else None
        self._output = layer(OUTPUT, self.n_labels)
        self._yes_is_first = means_yes_first(architecture_keys(file).get(LABELS_KEY))

    def logit(self, embedding: NDArray[np.float32]) -> float:
        """The log-odds that the document is relevant."""
        x = embedding.astype(np.float64)
        logits = self._output(x if self._dense is None else np.tanh(self._dense(x))).tolist()
        if len(logits) == 1:
            return float(logits[0])
        yes, no = logits if self._yes_is_first else logits[::-1]
        return float(yes - no)


def means_yes_first(labels: object) -> bool:
    """Of two labels the second means relevant, unless their names say otherwise."""
    return isinstance(labels, list) and [str(label).lower() for label in labels] == YES_NO
