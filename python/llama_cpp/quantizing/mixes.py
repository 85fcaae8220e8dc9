"""Which type each tensor gets. The choices are those of `llama-quantize`, so files have the same size."""

import logging
import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from .. import _native
from ..constants import GGMLType
from ..fields import is_integer
from ..gguf_file import EMBEDDING, OUTPUT

logger = logging.getLogger(__name__)

Shape: TypeAlias = tuple[int, ...]


# Small tensors that steer much, and those that no matrix product reads.
_LEFT_ALONE = re.compile(
    r"_norm\.weight|ffn_gate_inp\.weight|^(position_embd|token_types)\.weight|attn_rel_b\.weight"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|shortconv\.conv\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
)
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
_LAYER = re.compile(r"blk\.([0-9]{1,9})\.")
# For rows that blocks of 256 do not divide: a type with blocks of 32 that is no less exact.
_NARROWER = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
_LAYERS_OF_70B = {"llama": 80, "deci": 80, "olmo": 80, "qwen2": 80, "qwen2vl": 80, "jais2": 68}
_BASES = {"IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_XS", "MXFP4_MOE": "MXFP4"}  # the others begin with theirs
_FLOATS = ("F32", "F16", "BF16")


def is_quantizable(name: str, shape: Shape) -> bool:
    return math.prod(shape[:-1]) > 1 and name.endswith("weight") and not _LEFT_ALONE.search(name)


def choose_types(
    type_name: str,
    shapes: Mapping[str, Shape],
    metadata: Mapping[str, Any],
    *,
    pure: bool = False,
    has_importance: bool = False,
    output_type: str | None = None,
) -> dict[str, GGMLType]:
    """The type of each tensor that is to be encoded. `output_type` overrules the mix for the output."""
    mix = _Mix(type_name, shapes, metadata, has_importance, output_type)
    types = {}
    for name, shape in shapes.items():
        if is_quantizable(name, shape):
            wanted = mix.base if pure or type_name in _FLOATS else mix.type_of(name, shape)
            fitting = (
                kind for kind in (wanted, _NARROWER.get(wanted, wanted), "F16") if _divides(kind, shape)
            )
            types[name] = _number(next(fitting))
    if type_name == "MXFP4_MOE" and GGMLType.GGML_TYPE_MXFP4 not in types.values():
        logger.warning(
            "MXFP4_MOE gives MXFP4 only to experts' matrices, and this model has none that can take it, so "
            "it becomes Q8_0. For 4 bits choose IQ4_XS, or quantize with `pure` for MXFP4 throughout."
        )
    return types


def _number(kind: str) -> GGMLType:
    return GGMLType[f"GGML_TYPE_{kind}"]


def _divides(kind: str, shape: Shape) -> bool:
    return shape[-1] % _native.block_size(_number(kind))[0] == 0


def _layer(name: str) -> int:
    return int(match[1]) if (match := _LAYER.match(name)) else -1


def _is_favoured(place: int, count: int) -> bool:
    """The first and the last eighth, and every third one between."""
    return not count // 8 <= place < 7 * count // 8 or (place - count // 8) % 3 == 2


class _Mix:
    """A mix is a base type, and more bits for the tensors whose errors cost most."""

    def __init__(
        self,
        name: str,
        shapes: Mapping[str, Shape],
        metadata: Mapping[str, Any],
        has_importance: bool,
        output_type: str | None,
    ) -> None:
        self._name, self._has_importance, self._output_type = name, has_importance, output_type
        self.base = _BASES.get(name, name[:4])
        self._outputs = [OUTPUT] if OUTPUT in shapes else [EMBEDDING, f"per_layer_{EMBEDDING}"]

        # Not every layer need have one of each, so a tensor is counted among its like.
        ordered = sorted(shapes, key=lambda name: (_layer(name), name))
        matrices = [name for name in ordered if is_quantizable(name, shapes[name])]
        self._values = {name: i for i, name in enumerate(filter(_VALUES.search, matrices))}
        self._downs = {name: i for i, name in enumerate(name for name in matrices if "ffn_down" in name)}

        architecture = str(metadata.get("general.architecture"))

        def count(key: str, default: int = 0) -> int:
            value: Any = metadata.get(f"{architecture}.{key}")
            if isinstance(value, np.ndarray) and value.size:  # one for each layer
                value = value[0].item()
            return int(value) if is_integer(value) else default

        self._is_falcon = architecture == "falcon"
        self._n_layer = count("block_count", len(self._downs))
        self._n_expert = count("expert_count")
        n_head = count("attention.head_count")
        n_head_kv = count("attention.head_count_kv", n_head)
        self._group = n_head // n_head_kv if n_head_kv else 0
        is_65b = architecture == "llama" and n_head == n_head_kv
        self._is_70b = self._n_layer == _LAYERS_OF_70B.get(architecture) and not is_65b

    def type_of(self, name: str, shape: Shape) -> str:
        if name in self._outputs:
            return self._for_output(shape)
        if self._name == "MXFP4_MOE":
            return self.base if len(shape) > 2 and shape[-3] > 1 else "Q8_0"
        # Eight experts make attention a small share of the file, so its bits come cheap.
        if self._n_expert == 8 and (name in self._values or "attn_k.weight" in name):
            return "Q8_0"
        if name in self._values:
            return self._for_values(self._values[name])
        if name in self._downs:
            return self._for_down(_layer(name) if self._n_expert > 1 else self._downs[name])
        if "attn_output.weight" in name:
            return self._for_attention_output()
        return self.base

    def _step_up(self, **choices: str | bool) -> str:
        """The choice under this mix's name, or the base type if that is false or absent."""
        return str(choices.get(self._name) or self.base)

    def _for_output(self, shape: Shape) -> str:
        is_8_bits = self.base in ("Q8_0", "MXFP4") or self._is_falcon or not _divides(self.base, shape)
        return self._output_type or ("Q8_0" if is_8_bits else "Q6_K")

    def _for_values(self, place: int) -> str:
        is_shared, is_favoured = self._group >= 4, _is_favoured(place, len(self._values))
        kind = self._step_up(
            Q2_K="Q4_K" if is_shared else "Q3_K",
            Q2_K_S=is_shared and "Q4_K",
            Q3_K_M="Q5_K" if place < 2 else "Q4_K",
            Q3_K_L="Q5_K",
            IQ4_NL=is_shared and "Q5_K",
            IQ4_XS=is_shared and "Q5_K",
            Q4_K_S=place < 4 and "Q5_K",
            Q4_K_M=is_favoured and "Q6_K",
            Q5_K_M=is_favoured and "Q6_K",
        )
        return "Q5_K" if self._is_70b and kind in ("Q3_K", "Q4_K") else kind

    def _for_down(self, place: int) -> str:
        is_first, is_early = place < self._n_layer // 16, place < self._n_layer // 8
        is_favoured = _is_favoured(place, self._n_layer)
        if self._is_falcon and self._name in ("Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M"):
            return self._step_up(
                Q3_K_M="Q5_K" if is_first else is_favoured and "Q4_K",
                Q3_K_L="Q4_K",
                Q4_K_M="Q6_K" if is_first else is_favoured and "Q5_K",
            )
        return self._step_up(
            Q4_0=self._has_importance and is_early and "Q4_1",
            Q5_0=self._has_importance and is_early and "Q5_1",
            Q2_K="Q3_K",
            Q2_K_S=is_early and "Q4_K",
            Q3_K_M="Q5_K" if is_first else "Q4_K",
            Q3_K_L="Q5_K",
            IQ4_NL=not self._has_importance and is_early and "Q5_K",
            IQ4_XS=not self._has_importance and is_early and "Q5_K",
            Q4_K_S=is_early and "Q5_K",
            Q4_K_M=is_favoured and "Q6_K",
            Q5_K_M=is_favoured and "Q6_K",
        )

    def _for_attention_output(self) -> str:
        if self._is_falcon:
            return self._step_up(Q3_K_L="Q4_K")
        if self._n_expert == 8:
            raised = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS")
            return "Q5_K" if self._name in raised else self.base
        return self._step_up(Q2_K="Q3_K", Q3_K_M="Q4_K", Q3_K_L="Q5_K")
