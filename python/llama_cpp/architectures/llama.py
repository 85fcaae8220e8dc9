"""Llama 2 and 3, Mistral, Mixtral and SmolLM2. Qwen's models share the layout."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_NEIGHBOURS, Architecture, Edit, TensorMap, register
from ._layers import Layers, layer_windows
from ._sources import map_attention, map_gated

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(
    g: ModelGraph, hp: Hyperparams, w: Weights, *, norms_heads: bool = False, d_expert: int | None = None
) -> Tensor:
    model = Layers(g, hp, w)
    table, factors = model.table(), model.rope_factors()
    has_experts = hp.read("expert_count", int, 0) > 0
    x = g.embed(table)  # (n_tokens, n_embd)
    for i, window in enumerate(layer_windows(hp)):
        blk = model.block(i)
        q, k, v = blk.qkv(blk.rms_norm(x, "attn_norm"))
        if norms_heads:
            q, k = blk.rms_norm(q, "attn_q_norm"), blk.rms_norm(k, "attn_k_norm")
        q, k = g.rope(q, hp.rope, factors), g.rope(k, hp.rope, factors)
        x = x + blk.linear(g.attention(q, k, v, window=window), "attn_output", hp.n_embd)

        h = blk.rms_norm(x, "ffn_norm")
        h = blk.experts(h, d_expert or hp.n_ff) if has_experts else blk.gated(h, g.silu)
        x = g.layer_output(x + h, i)
    return model.logits(model.rms_norm(x, "output_norm"), table)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("hidden_act", "silu", "swish")
    kind = c.config.text("model_type")
    if kind == "mistral":
        c.assume(sliding_window=4096)
    if kind == "mixtral":
        c.assume(rope_theta=1e6, rms_norm_eps=1e-5)
        c.read_experts(c.config.count("num_local_experts", 8), 2)
    return c.read_hyperparams(has_window=kind != "llama")


def map_layout(c: TensorMap, hp: Hyperparams, edit: Edit | None = None, d_expert: int | None = None) -> None:
    """`edit` is for the rows of queries and keys."""
    d, n_experts = hp.n_embd, hp.read("expert_count", int, 0)
    c.embedding_and_output("model.embed_tokens", "lm_head", hp.n_vocab, d)
    c.copy("output_norm", "model.norm", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"model.layers.{i}"
        c.copy(f"{blk}.attn_norm", f"{layer}.input_layernorm", d)
        map_attention(c, hp, i, edit, edit)
        c.copy(f"{blk}.ffn_norm", f"{layer}.post_attention_layernorm", d)
        if n_experts:
            c.copy(f"{blk}.ffn_gate_inp", f"{layer}.mlp.gate", n_experts, d)
            c.experts(blk, f"{layer}.mlp.experts", n_experts, d_expert or hp.n_ff, d)
        else:
            map_gated(c, hp, i)


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    def pair_up(rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """transformers turns a head's row i with row i + head_size / 2. In GGUF the two are neighbours."""
        return rows.reshape(-1, 2, hp.head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    map_layout(c, hp, pair_up)


register(
    Architecture(
        name="llama",
        forward=forward,
        rope_type=ROPE_NEIGHBOURS,
        model_types=("llama", "mistral", "mixtral"),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
