"""llama.cpp's adapters: a GGUF with `NAME.lora_a` and `NAME.lora_b` for each tensor that it changes."""

import math
from collections.abc import Iterator
from pathlib import Path

from ..description import architecture_name
from ..errors import ModelFileError, UnsupportedError
from ..fields import Fields, is_number
from ..gguf_file import EMBEDDING, GGUFFile
from .fitting import Fitting
from .lora import Update

_HALVES = (".lora_a", ".lora_b")


def read_updates(path: Path, model: GGUFFile) -> Iterator[Update]:
    adapter, fitting = GGUFFile(path), Fitting(path, model)
    keys = Fields(adapter.metadata, str(path))
    _require_lora(keys)
    if (theirs := architecture_name(adapter)) != (ours := architecture_name(model)):
        raise fitting.misfit(f"it is for the architecture {theirs[:80]!r}, and the model's is {ours!r}")
    alpha = keys.checked("adapter.lora.alpha", 0, lambda v: is_number(v) and math.isfinite(v), "a number")
    for name in adapter.tensors:
        if name.endswith("_norm.weight"):  # llama.cpp's converter passes these on
            _require_unchanged(adapter, name, fitting)
        elif not name.endswith(_HALVES):
            raise UnsupportedError(f"'{path}' has the tensor '{name}', which is not one of LoRA's matrices.")
    for target in dict.fromkeys(
        name.rpartition(".")[0] for name in adapter.tensors if name.endswith(_HALVES)
    ):
        yield _read_update(adapter, target, alpha, fitting)


def _require_lora(keys: Fields) -> None:
    if (kind := keys.text("general.type", "model")) != "adapter":
        raise ModelFileError(
            f"'{keys.origin}' is not a LoRA adapter: its general.type is {kind[:80]!r}, and not 'adapter'."
        )
    if (kind := keys.text("adapter.type")) != "lora":
        raise UnsupportedError(f"'{keys.origin}' is an adapter of the type {kind[:80]!r}, and not 'lora'.")
    if "adapter.alora.invocation_tokens" in keys:
        raise UnsupportedError(f"'{keys.origin}' is an activated LoRA (aLoRA), which cannot be applied.")


def _require_unchanged(adapter: GGUFFile, name: str, fitting: Fitting) -> None:
    shape = adapter.tensors[name].shape
    fitting.require_unchanged(
        name, name, shape, lambda start, stop: adapter.tensor_values(name).reshape(-1, shape[-1])[start:stop]
    )


def _read_update(adapter: GGUFFile, target: str, alpha: float, fitting: Fitting) -> Update:
    fitting.require_adaptable(target, target)
    first, second = (adapter.tensor_values(target + half) for half in _HALVES)
    # The embedding's first factor is the one that is looked up, so it has a row for each token.
    a, b = (second.T, first) if target == EMBEDDING else (first, second)
    rank = fitting.rank(target, target, a.shape, b.shape)
    return Update(target, a, b, alpha / rank if alpha else 1.0)
