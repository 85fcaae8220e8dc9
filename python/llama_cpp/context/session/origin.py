"""All that a cache's rows depend on, so that they go back only into a context that would compute the same."""

import math
from typing import Any

from ... import _native
from ...description import describe
from ...errors import SessionFileError
from ...plan import Plan
from ...variant import Adapter


def origin_of(plan: Plan, adapters: tuple[Adapter, ...]) -> dict[str, Any]:
    file, rope = plan.network.file, plan.rope
    factors = rope.factors()
    return {
        "model": f"{file.path.name} ({describe(file)})",  # only for messages
        "weights": plan.network.fingerprint,
        "adapters": sorted(adapter.digest for adapter in adapters),
        "cache_types": [_native.type_name(int(kind)) for kind in (plan.params.type_k, plan.params.type_v)],
        "rope": [
            rope.n_dims,
            rope.base,
            rope.scale,
            rope.gain,
            *([] if factors is None else factors.tolist()),
        ],
    }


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
            f"{saved['rope'][2]:g}, against {own['rope'][1]:g} and {own['rope'][2]:g} here, or another YaRN. "
            "Give the context the same ones."
        )
