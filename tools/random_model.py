"""Writes a GGUF with random weights in a real model's shapes, for timing. llama.cpp runs it too.

    python tools/random_model.py qwen35 qwen35.gguf     # Qwen3.5-4B in Q4_K_M, with a smaller vocabulary
    python tools/random_model.py gpt-oss gpt-oss.gguf   # four layers of gpt-oss-20b, in MXFP4 and Q8_0
    python tools/random_model.py qwen3moe moe.gguf      # ten layers like Qwen3-30B-A3B's, with 64 experts

Each tensor is drawn from a small pool of quantized blocks, so writing takes about as long as a copy.
"""

import argparse
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType

from llama_cpp import _native
from llama_cpp.constants import GGML_TYPE_F32
from llama_cpp.quantizing.file_types import FILE_TYPES
from llama_cpp.quantizing.header import encoded, type_keys
from llama_cpp.quantizing.mixes import choose_types
from llama_cpp.quantizing.tensors import Bytes, Job, Tensor, chunks
from llama_cpp.quantizing.writer import Part, write_model

POOL_BLOCKS = 4096
Shapes = dict[str, tuple[int, ...]]


class Layout(NamedTuple):
    type_name: str
    keys: dict[str, Any]
    shapes: Shapes


def in_block(index: int, shapes: Shapes) -> Shapes:
    return {f"blk.{index}.{name}": shape for name, shape in shapes.items()}


def common_keys(d: int, n_head: int, n_head_kv: int, head_size: int) -> dict[str, Any]:
    return {
        "context_length": 131072,
        "embedding_length": d,
        "attention.head_count": n_head,
        "attention.head_count_kv": n_head_kv,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }


def qwen35(n_vocab: int, n_layer: int = 32) -> Layout:
    d, d_ff, d_v, d_qkv = 2560, 9216, 4096, 8192
    keys = common_keys(d, 16, 4, 256) | {
        "block_count": n_layer,
        "feed_forward_length": d_ff,
        "full_attention_interval": 4,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.group_count": 16,
        "ssm.state_size": 128,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": d_v,
    }
    recurrent: Shapes = {
        "attn_qkv.weight": (d_qkv, d),
        "attn_gate.weight": (d_v, d),
        "ssm_alpha.weight": (32, d),
        "ssm_beta.weight": (32, d),
        "ssm_conv1d.weight": (d_qkv, 4),
        "ssm_dt.bias": (32,),
        "ssm_a": (32,),
        "ssm_norm.weight": (128,),
        "ssm_out.weight": (d, d_v),
    }
    attention: Shapes = {
        "attn_q.weight": (2 * 4096, d),
        "attn_k.weight": (1024, d),
        "attn_v.weight": (1024, d),
        "attn_q_norm.weight": (256,),
        "attn_k_norm.weight": (256,),
        "attn_output.weight": (d, 4096),
    }
    rest: Shapes = {
        "attn_norm.weight": (d,),
        "post_attention_norm.weight": (d,),
        "ffn_gate.weight": (d_ff, d),
        "ffn_up.weight": (d_ff, d),
        "ffn_down.weight": (d, d_ff),
    }
    shapes: Shapes = {"token_embd.weight": (n_vocab, d), "output_norm.weight": (d,)}
    for i in range(n_layer):
        shapes |= in_block(i, (recurrent if (i + 1) % 4 else attention) | rest)
    return Layout("Q4_K_M", keys, shapes)


def gpt_oss(n_vocab: int, n_layer: int = 4) -> Layout:
    d, n_experts = 2880, 32
    keys = common_keys(d, 64, 8, 64) | {
        "block_count": n_layer,
        "feed_forward_length": d,
        "expert_feed_forward_length": d,
        "expert_count": n_experts,
        "expert_used_count": 4,
        "attention.sliding_window": 128,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    matrices: Shapes = {"attn_q": (4096, d), "attn_k": (512, d), "attn_v": (512, d), "attn_output": (d, 4096)}
    matrices |= {"ffn_gate_inp": (n_experts, d)}
    matrices |= {f"ffn_{part}_exps": (n_experts, d, d) for part in ("gate", "up", "down")}
    block: Shapes = {"attn_norm.weight": (d,), "post_attention_norm.weight": (d,), "attn_sinks.weight": (64,)}
    for name, shape in matrices.items():
        block |= {f"{name}.weight": shape, f"{name}.bias": shape[:-1]}
    shapes: Shapes = {
        "token_embd.weight": (n_vocab, d),
        "output.weight": (n_vocab, d),
        "output_norm.weight": (d,),
    }
    for i in range(n_layer):
        shapes |= in_block(i, block)
    return Layout("MXFP4_MOE", keys, shapes)


def qwen3moe(n_vocab: int, n_layer: int = 10) -> Layout:
    d, d_ff, n_experts = 2048, 768, 64
    keys = common_keys(d, 32, 4, 128) | {
        "block_count": n_layer,
        "feed_forward_length": 8 * d_ff,
        "expert_feed_forward_length": d_ff,
        "expert_count": n_experts,
        "expert_used_count": 8,
        "rope.freq_base": 1e6,
    }
    block: Shapes = {"attn_norm": (d,), "ffn_norm": (d,), "attn_q_norm": (128,), "attn_k_norm": (128,)}
    block |= {"attn_q": (4096, d), "attn_k": (512, d), "attn_v": (512, d), "attn_output": (d, 4096)}
    block |= {"ffn_gate_inp": (n_experts, d), "ffn_down_exps": (n_experts, d, d_ff)}
    block |= {"ffn_gate_exps": (n_experts, d_ff, d), "ffn_up_exps": (n_experts, d_ff, d)}
    shapes: Shapes = {"token_embd": (n_vocab, d), "output": (n_vocab, d), "output_norm": (d,)}
    for i in range(n_layer):
        shapes |= in_block(i, block)
    return Layout("Q4_K_M", keys, {f"{name}.weight": shape for name, shape in shapes.items()})


LAYOUTS = {"qwen35": qwen35, "gpt-oss": gpt_oss, "qwen3moe": qwen3moe}


def vocabulary(n_vocab: int) -> dict[str, Any]:
    """Any text can be spelled, in bytes."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    n_words = n_vocab - len(tokens)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + [f"▁w{i}" for i in range(n_words)],
        "tokenizer.ggml.token_type": [int(kind) for kind in kinds + [TokenType.NORMAL] * n_words],
        "tokenizer.ggml.scores": [0.0] * n_vocab,
    }


def distribution(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """The mean and the deviation of a tensor's values."""
    if name in ("token_embd.weight", "output.weight"):
        return 0.0, 1.0
    if name == "output_norm.weight":  # with both signs, or a tied model would only repeat its last token
        return 0.0, 0.05
    if "norm" in name:
        return 1.0, 0.05
    if name.endswith("ssm_a"):
        return -0.2, 0.02
    if name.endswith(".bias") or len(shape) == 1:
        return 0.0, 0.02
    # Layers add little to a token's own row, or all tokens would come to choose the same experts.
    gain = 0.2 if any(part in name for part in ("attn_output", "ssm_out", "ffn_down")) else 1.0
    return 0.0, gain / math.sqrt(shape[-1])


@functools.cache
def pool(kind: int, mean: float, deviation: float) -> Bytes:
    values = np.random.default_rng(0).normal(mean, deviation, (POOL_BLOCKS, _native.block_size(kind)[0]))
    centred = values - (values.mean() - mean)
    return _native.quantize(centred.astype(np.float32), kind).reshape(POOL_BLOCKS, -1)


def jobs(name: str, shape: tuple[int, ...], kind: int, rng: np.random.Generator) -> Iterator[Job]:
    blocks, per_row = pool(kind, *distribution(name, shape)), shape[-1] // _native.block_size(kind)[0]
    for rows in chunks(math.prod(shape[:-1]), shape[-1]):
        yield blocks.take(rng.integers(POOL_BLOCKS, size=(rows.stop - rows.start) * per_row), axis=0).ravel


def write(architecture: str, path: Path, n_vocab: int, n_layer: int | None) -> None:
    layout = LAYOUTS[architecture](n_vocab, n_layer) if n_layer else LAYOUTS[architecture](n_vocab)
    keys = {"general.architecture": architecture, "general.name": f"random {architecture}"}
    keys |= {f"{architecture}.{key}": value for key, value in layout.keys.items()} | vocabulary(n_vocab)
    types, rng, tensors = choose_types(layout.type_name, layout.shapes, keys), np.random.default_rng(1), []
    for name, shape in layout.shapes.items():
        kind = types.get(name, GGML_TYPE_F32)
        tensors.append(Tensor(name, shape, kind, jobs(name, shape, kind, rng)))
    header = {key: encoded(value) for key, value in keys.items()} | type_keys(FILE_TYPES[layout.type_name])
    write_model([Part(path, header, tensors)], durable=False, progress=None)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("architecture", choices=LAYOUTS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--vocab", type=int, default=32768, help="tokens (the real models have over 200,000)")
    parser.add_argument("--layers", type=int, help="by default, as many as give about 2 GB")
    options = parser.parse_args()
    if options.vocab < 259 or (options.layers is not None and options.layers < 1):
        parser.error("a model needs at least 259 tokens and one layer")
    write(options.architecture, options.output, options.vocab, options.layers)


if __name__ == "__main__":
    main()
