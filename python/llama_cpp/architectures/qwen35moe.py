"""Qwen 3.5 with a mixture of experts in each layer, and one more expert that every token meets."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_HALVES, Architecture, TensorMap, qwen35, register
from ._layers import Layers

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def _widths(hp: Hyperparams) -> tuple[int, int]:
    """Of a routed expert, and of the shared one."""
    return hp._keys.count("expert_feed_forward_length"), hp._keys.count(
        "expert_shared_feed_forward_length", hp.n_ff
    )


def _mixture(blk: Layers, x: Tensor) -> Tensor:
    g, d, (d_expert, d_shared) = blk.g, blk.hp.n_embd, _widths(blk.hp)
    gate, up = blk.linear(x, "ffn_gate_shexp", d_shared), blk.linear(x, "ffn_up_shexp", d_shared)
    shared = blk.linear(g.silu(gate) * up, "ffn_down_shexp", d)
    if blk.w.shape("ffn_gate_inp_shexp") == (d,):  # llama-quantize drops the axis of size 1
        score = g.sum_rows(x * blk.w("ffn_gate_inp_shexp", d))
    else:
        score = blk.linear(x, "ffn_gate_inp_shexp", 1)
    return blk.experts(x, d_expert) + shared * g.sigmoid(score)


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    return qwen35.run_layers(Layers(g, hp, w), _mixture)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("mlp_only_layers", [])
    c.require("norm_topk_prob", True)
    c.assume(num_key_value_heads=2)
    c.read_experts(c.config.count("num_experts", 256), 8)
    c.keys["expert_feed_forward_length"] = c.config.count("moe_intermediate_size", 512)
    d_shared = c.config.count("shared_expert_intermediate_size", 512)
    c.keys["expert_shared_feed_forward_length"] = c.settings["intermediate_size"] = d_shared
    return qwen35.read_config(c)


def _map_mixture(c: TensorMap, hp: Hyperparams, i: int) -> None:
    d, n_experts, (d_expert, d_shared) = hp.n_embd, hp.read("expert_count", int), _widths(hp)
    blk, source = f"blk.{i}", f"model.layers.{i}.mlp"
    c.copy(f"{blk}.ffn_gate_inp", f"{source}.gate", n_experts, d)
    c.experts(blk, f"{source}.experts", n_experts, d_expert, d)
    c.copy(f"{blk}.ffn_gate_inp_shexp", f"{source}.shared_expert_gate", 1, d)
    for part, shape in (("gate", (d_shared, d)), ("up", (d_shared, d)), ("down", (d, d_shared))):
        c.copy(f"{blk}.ffn_{part}_shexp", f"{source}.shared_expert.{part}_proj", *shape)


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    qwen35.map_tensors(c, hp, _map_mixture)


register(
    Architecture(
        name="qwen35moe",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
