"""Qwen 3 with a mixture of experts in each layer."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_HALVES, Architecture, TensorMap, llama, qwen2, qwen3, register

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def _expert_width(hp: Hyperparams) -> int:
    return hp._keys.count("expert_feed_forward_length", hp.n_ff // hp._keys.count("expert_used_count"))


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    return llama.forward(g, hp, w, norms_heads=True, d_expert=_expert_width(hp))


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("decoder_sparse_step", 1)
    c.require("mlp_only_layers", [])
    c.alias(num_experts="num_local_experts")
    c.read_experts(c.config.count("num_experts"), 8)
    c.keys["expert_feed_forward_length"] = c.config.count("moe_intermediate_size")
    if not c.config.flag("norm_topk_prob", False):
        c.keys["expert_weights_norm"] = False
    return qwen2.read_config(c, n_full_layers=0)


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    qwen3.map_tensors(c, hp, _expert_width(hp))


register(
    Architecture(
        name="qwen3moe",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("qwen3_moe",),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
