"""Qwen 1.5, 2 and 2.5: Llama's layout, with biases and the other pairing of RoPE."""

from typing import TYPE_CHECKING

from ..hyperparams import Hyperparams
from . import ROPE_HALVES, Architecture, llama, register

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def read_config(c: "Checkpoint", n_full_layers: int = 28) -> Hyperparams:
    """If there is a window, the first layers do without it."""
    c.require("hidden_act", "silu", "swish")
    c.assume(max_position_embeddings=32768, sliding_window=4096)
    hp = c.read_hyperparams(has_window=c.config.flag("use_sliding_window", False))
    if hp.sliding_window:
        first = c.config.count("max_window_layers", n_full_layers, least=0) if n_full_layers else 0
        c.read_window_layers([i >= first for i in range(hp.n_layer)])
    return hp


register(
    Architecture(
        name="qwen2",
        forward=llama.forward,
        rope_type=ROPE_HALVES,
        model_types=("qwen2",),
        read_config=read_config,
        map_tensors=llama.map_layout,
    )
)
