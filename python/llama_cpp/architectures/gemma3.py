"""Gemma 3's text model: Gemma 2's layout, with norms on heads, and a RoPE of their own for window layers."""

from typing import TYPE_CHECKING

import numpy as np

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from ..rope import Rope
from . import ROPE_HALVES, Architecture, TensorMap, gemma2, register
from ._layers import Layers, layer_windows
from ._sources import add_one

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


_N_LAYERS_27B = 62


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    windows, scale = layer_windows(hp, 6), gemma2.implied_scale(hp, _N_LAYERS_27B)
    local = Rope(hp.rope.n_dims, hp._keys.positive("rope.freq_base_swa", 10000.0), pairs_halves=True)
    model = Layers(g, hp, w)
    factors = model.rope_factors()

    def attend(blk: Layers, i: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        turn = (local, None) if windows[i] else (hp.rope, factors)
        q, k = g.rope(blk.rms_norm(q, "attn_q_norm"), *turn), g.rope(blk.rms_norm(k, "attn_k_norm"), *turn)
        return g.attention(q, k, v, scale=scale, window=windows[i])

    return gemma2.run_layers(model, attend, 0.0)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("attn_logit_softcapping", None)
    c.assume(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    by_layer = c.config.section("rope_parameters")
    local = by_layer.section("sliding_attention")
    c.require("rope_type", "default", section=local)
    base = local.positive("rope_theta", c.config.positive("rope_local_base_freq", 10000.0))
    c.keys["rope.freq_base_swa"] = base
    if "full_attention" in by_layer:
        c.settings["rope_parameters"] = by_layer.get("full_attention")
    if "final_logit_softcapping" in c.config:
        c.keys["final_logit_softcapping"] = c.config.positive("final_logit_softcapping")
    return gemma2.read_layout(c, c.config.count("sliding_window_pattern", 6), _N_LAYERS_27B)


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    gemma2.map_layout(c, hp)
    scale = np.float32(hp.read(gemma2.FOLDED_SCALE, float, 1.0))
    for i in range(hp.n_layer):
        blk, source = f"blk.{i}", f"model.layers.{i}.self_attn"
        c.copy(f"{blk}.attn_q_norm", f"{source}.q_norm", hp.head_size, edit=lambda gains: (gains + 1) * scale)
        c.copy(f"{blk}.attn_k_norm", f"{source}.k_norm", hp.head_size, edit=add_one)
    c.ignore("vision_tower.*", "multi_modal_projector.*")


register(
    Architecture(
        name="gemma3",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("gemma3", "gemma3_text"),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
