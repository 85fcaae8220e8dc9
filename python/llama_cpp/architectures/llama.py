"""Llama 2 and 3, Mistral and SmolLM2."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..building import ModelGraph, Tensor, Weights
from ..hyperparams import Hyperparams
from . import ROPE_NEIGHBOURS, Architecture, TensorMap, register

if TYPE_CHECKING:
    from ..convert.checkpoint import Checkpoint


def forward(g: ModelGraph, hp: Hyperparams, w: Weights) -> Tensor:
    d, d_head, d_ff = hp.n_embd, hp.head_size, hp.n_ff
    d_q, d_kv = hp.n_head * d_head, hp.n_head_kv * d_head

    def project(x: Tensor, blk: Weights, name: str, n_out: int) -> Tensor:
        return g.linear(x, blk(name, n_out, x.shape[-1]), blk.bias(name, n_out))

    table = w("token_embd", hp.n_vocab, d)
    factors = w.values("rope_freqs", hp.rope.n_dims // 2)
    x = g.embed(table)  # (n_tokens, d)
    for i in range(hp.n_layer):
        blk = w.block(i)
        h = g.rms_norm(x, blk("attn_norm", d), hp.rms_eps)
        q = g.heads(project(h, blk, "attn_q", d_q), d_head)
        k = g.heads(project(h, blk, "attn_k", d_kv), d_head)
        v = g.heads(project(h, blk, "attn_v", d_kv), d_head)
        q, k = g.rope(q, hp.rope, factors), g.rope(k, hp.rope, factors)
        x = x + project(g.attention(q, k, v, window=hp.sliding_window), blk, "attn_output", d)

        h = g.rms_norm(x, blk("ffn_norm", d), hp.rms_eps)
        gate, up = project(h, blk, "ffn_gate", d_ff), project(h, blk, "ffn_up", d_ff)
        x = g.layer_output(x + project(g.silu(gate) * up, blk, "ffn_down", d), i)

    # The small models tie the output matrix to the embedding.
    head = w("output", hp.n_vocab, d, default=table)
    return g.output(g.rms_norm(x, w("output_norm", d), hp.rms_eps), head)


def read_config(c: "Checkpoint") -> Hyperparams:
    c.require("hidden_act", "silu", "swish")
    # Mistral has a window unless its config says null. Llama ignores the key.
    windowed = c.config.text("model_type") == "mistral" and c.config.get("sliding_window", 4096) is not None
    return c.read_hyperparams(sliding_window=c.config.count("sliding_window", 4096) if windowed else None)


def map_tensors(c: TensorMap, hp: Hyperparams) -> None:
    d, d_head, d_ff = hp.n_embd, hp.head_size, hp.n_ff
    d_q, d_kv = hp.n_head * d_head, hp.n_head_kv * d_head

    def pair_up(rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """transformers turns a head's row i with row i + d_head / 2. In GGUF the two are neighbours."""
        return rows.reshape(-1, 2, d_head // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    c.embedding_and_output("model.embed_tokens", "lm_head", hp.n_vocab, d)
    c.copy("output_norm", "model.norm", d)
    for i in range(hp.n_layer):
        blk, layer = f"blk.{i}", f"model.layers.{i}"
        c.copy(f"{blk}.attn_norm", f"{layer}.input_layernorm", d)
        c.copy(f"{blk}.attn_q", f"{layer}.self_attn.q_proj", d_q, d, edit=pair_up, group=d_head)
        c.copy(f"{blk}.attn_k", f"{layer}.self_attn.k_proj", d_kv, d, edit=pair_up, group=d_head)
        c.copy(f"{blk}.attn_v", f"{layer}.self_attn.v_proj", d_kv, d)
        c.copy(f"{blk}.attn_output", f"{layer}.self_attn.o_proj", d, d_q)
        c.copy(f"{blk}.ffn_norm", f"{layer}.post_attention_layernorm", d)
        c.copy(f"{blk}.ffn_gate", f"{layer}.mlp.gate_proj", d_ff, d)
        c.copy(f"{blk}.ffn_up", f"{layer}.mlp.up_proj", d_ff, d)
        c.copy(f"{blk}.ffn_down", f"{layer}.mlp.down_proj", d, d_ff)
        c.ignore(f"{layer}.self_attn.rotary_emb.inv_freq")  # older checkpoints store what RoPE computes


register(
    Architecture(
        name="llama",
        forward=forward,
        rope_type=ROPE_NEIGHBOURS,
        model_types=("llama", "mistral"),
        read_config=read_config,
        map_tensors=map_tensors,
    )
)
