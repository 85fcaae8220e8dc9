"""The parts of a tensor map that architectures share."""

import numpy as np
from numpy.typing import NDArray

from ..hyperparams import Hyperparams
from . import Edit, TensorMap


def add_one(gains: NDArray[np.float32]) -> NDArray[np.float32]:
    """transformers adds this at each use, and GGUF stores the sum."""
    return gains + 1


def map_attention(
    c: TensorMap, hp: Hyperparams, i: int, edit_q: Edit | None = None, edit_k: Edit | None = None
) -> None:
    """The four matrices, by Llama's names."""
    d, d_head = hp.n_embd, hp.head_size
    d_q, d_kv = hp.n_head * d_head, hp.block(i).n_head_kv * d_head
    blk, source = f"blk.{i}", f"model.layers.{i}.self_attn"
    c.copy(f"{blk}.attn_q", f"{source}.q_proj", d_q, d, edit=edit_q, group=d_head)
    c.copy(f"{blk}.attn_k", f"{source}.k_proj", d_kv, d, edit=edit_k, group=d_head)
    c.copy(f"{blk}.attn_v", f"{source}.v_proj", d_kv, d)
    c.copy(f"{blk}.attn_output", f"{source}.o_proj", d, d_q)


def map_gated(c: TensorMap, hp: Hyperparams, i: int) -> None:
    hp, blk, source = hp.block(i), f"blk.{i}", f"model.layers.{i}.mlp"
    c.copy(f"{blk}.ffn_gate", f"{source}.gate_proj", hp.n_ff, hp.n_embd)
    c.copy(f"{blk}.ffn_up", f"{source}.up_proj", hp.n_ff, hp.n_embd)
    c.copy(f"{blk}.ffn_down", f"{source}.down_proj", hp.n_embd, hp.n_ff)


def map_grouped_block(c: TensorMap, hp: Hyperparams, i: int) -> None:
    """The matrices of BLOOM and Falcon. They store each key and value head after its own queries.

    GGUF has all queries first, then the keys, then the values.
    """
    d, d_head, blk, layer = hp.n_embd, hp.head_size, f"blk.{i}", f"transformer.h.{i}"
    d_q = hp.n_head // hp.n_head_kv * d_head
    starts = range(0, hp.n_head_kv * (d_q + 2 * d_head), d_q + 2 * d_head)
    parts = ((0, d_q), (d_q, d_head), (d_q + d_head, d_head))
    order = [range(start + first, start + first + n) for first, n in parts for start in starts]
    c.copy(f"{blk}.attn_qkv", f"{layer}.self_attention.query_key_value", starts.stop, d, order=order)
    c.copy(f"{blk}.attn_output", f"{layer}.self_attention.dense", d, d)
    c.copy(f"{blk}.ffn_up", f"{layer}.mlp.dense_h_to_4h", hp.n_ff, d)
    c.copy(f"{blk}.ffn_down", f"{layer}.mlp.dense_4h_to_h", d, hp.n_ff)
