"""Qwen 3: Qwen 2's layout, with an RMS norm on each query and key head."""

from typing import TYPE_CHECKING

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_HALVES, Architecture, TensorMap, llama, qwen2, register

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    return llama.forward(g, hp, w, norms_heads=True)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.assume(head_dim=128)
    return qwen2.read_config(c)


def _read_with_head(c: "Checkpoint") -> Hyperparams:
    hp = read_config(c)
    c.read_decoder_head(hp)
    return hp


def map_tensors(c: TensorMap, hp: Hyperparams, d_expert: int | None = None) -> None:
    llama.map_layout(c, hp, d_expert=d_expert)
    for i in range(hp.n_layer):
        for part in "qk":
            c.copy(f"blk.{i}.attn_{part}_norm", f"model.layers.{i}.self_attn.{part}_norm", hp.head_size)


register(
    Architecture(
        name="qwen3",
        forward=forward,
        rope_type=ROPE_HALVES,
        model_types=("qwen3",),
        read_config=_read_with_head,
        map_tensors=map_tensors,
        may_rerank=True,
    )
)
