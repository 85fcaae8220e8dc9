"""All that a cache's rows depend on, so that they go back only into a context that would compute the same."""

import json
import math
from typing import Any

import numpy as np

from ... import _native
from ...arguments import FLOAT_MAX
from ...description import architecture_name, describe
from ...errors import SessionFileError
from ...gguf_file import GGUFFile
from ...plan import Plan
from ...variant import Adapter

# Keys that change no row. The trained length can move YaRN's factors, but those are compared apart.
_HARMLESS = ("context_length", "pooling_type")


def origin_of(plan: Plan, adapters: tuple[Adapter, ...]) -> dict[str, Any]:
    file, rope = plan.network.file, plan.rope
    factors = rope.factors()
    n_ctx = plan.params.n_ctx or plan.network.hyperparams.n_ctx_train
    is_short = "rope_factors_short.weight" in file.tensors and n_ctx <= rope.n_ctx_orig  # LongRoPE's choice
    return {
        "model": f"{file.name} ({describe(file)})",  # only for messages
        "weights": plan.network.fingerprint,
        "adapters": sorted(adapter.digest for adapter in adapters),
        "cache_types": [_native.type_name(int(kind)) for kind in (plan.params.type_k, plan.params.type_v)],
        "rope": [
            rope.n_dims,
            rope.base,
            rope.scale,
            rope.gain,
            *([] if factors is None else factors.tolist()),
            *([rope.n_ctx_orig] if is_short else []),
        ],
        "keys": _network_keys(file),
    }


def _network_keys(file: GGUFFile) -> dict[str, str]:
    """All that the architecture may read, after `kv_overrides`, so a new hyperparameter needs no entry."""
    prefix = f"{architecture_name(file)}."
    keys = [key for key in file.metadata if key.startswith(prefix) and key[len(prefix) :] not in _HARMLESS]
    return {key: _as_text(file.metadata[key]) for key in ["general.architecture", *keys]}


def _as_text(value: Any) -> str:
    """Session files store the result. A float has 32 bits, so that an override can equal the file's own."""
    if isinstance(value, float) and abs(value) <= FLOAT_MAX:
        return f"{float(np.float32(value)):.7g}"
    return json.dumps(value.tolist() if isinstance(value, np.ndarray) else value)


def check_same(name: str, saved: dict[str, Any], own: dict[str, Any]) -> None:
    if saved["weights"] != own["weights"]:
        raise SessionFileError(
            f"'{name}' is a session of another model: {saved['model']:.200}, not {own['model']}."
        )
    if saved["adapters"] != own["adapters"]:
        raise SessionFileError(
            f"'{name}' was saved with {len(saved['adapters'])} LoRA adapter(s), which are not the "
            f"{len(own['adapters'])} of this context. Apply the same ones, at the same scales, first."
        )
    if saved["cache_types"] != own["cache_types"]:
        type_k, type_v = saved["cache_types"]
        raise SessionFileError(
            f"'{name}' needs type_k=GGML_TYPE_{type_k:.8} and type_v=GGML_TYPE_{type_v:.8}, "
            f"but this context has {' and '.join(own['cache_types'])}."
        )
    pairs = zip(saved["rope"], own["rope"], strict=False)
    if len(saved["rope"]) != len(own["rope"]) or not all(math.isclose(a, b, rel_tol=1e-6) for a, b in pairs):
        raise SessionFileError(
            f"'{name}' was saved under other RoPE settings: base {saved['rope'][1]:g} and scale "
            f"{saved['rope'][2]:g}, against {own['rope'][1]:g} and {own['rope'][2]:g} here, or another YaRN, "
            "or an n_ctx that picks LongRoPE's other factors. Give the context the same ones."
        )
    theirs, ours = saved.get("keys", own["keys"]), own["keys"]  # older files do not record them
    for key in theirs | ours:
        if theirs.get(key) != ours.get(key):
            raise SessionFileError(
                f"'{name}' was saved with {key:.200} = {theirs.get(key, 'unset'):.200}, but this model has "
                f"{ours.get(key, 'none'):.200}. Open the model with the same kv_overrides."
            )
