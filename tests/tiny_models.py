"""Small random models, written by the `gguf` package, and their forward pass in plain NumPy."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from block_formats import EVEN_TYPES, FLOAT_TYPES, add_tensor, dequantize, random_matrix

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "r e", "a t", "e n", "l l", "Ġ w", "o r"]

# As many as a model of two layers has matrices for.
TYPES = FLOAT_TYPES + EVEN_TYPES


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer):
    printable = [byte for byte in range(256) if 33 <= byte <= 126 or (byte >= 161 and byte != 173)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]
    tokens = CONTROL_TOKENS + alphabet + [merge.replace(" ", "") for merge in MERGES]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in CONTROL_TOKENS else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(MERGES)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
    return len(tokens)


def write_llama(
    path,
    *,
    types=("F32",),
    n_embd=64,
    n_ff=96,
    n_layer=2,
    n_head=4,
    n_head_kv=2,
    head_size=None,
    rope_dims=None,
    n_ctx_train=512,
    tied=False,
    biases=False,
    rope_factors=False,
    seed=0,
    split_max_tensors=0,
    edit=None,
):
    """The matrices take `types` in turn. `edit(writer, tensors)` may change anything before it is written."""
    rng = np.random.default_rng(seed)
    head_size = head_size or n_embd // n_head
    rope_dims = rope_dims or head_size
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=split_max_tensors)
    writer.add_name("tiny")
    writer.add_context_length(n_ctx_train)
    writer.add_embedding_length(n_embd)
    writer.add_feed_forward_length(n_ff)
    writer.add_block_count(n_layer)
    writer.add_head_count(n_head)
    writer.add_head_count_kv(n_head_kv)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(10000.0)
    writer.add_rope_dimension_count(rope_dims)
    n_vocab = add_vocabulary(writer)

    tensors = {}
    turns = iter(list(types) * (7 * n_layer + 2))

    def vector(name, size, low, high):
        tensors[name] = rng.uniform(low, high, size).astype(np.float32), Type.F32

    def matrix(name, n_rows, n_cols, spread=None):
        kind = next(turns)
        tensors[f"{name}.weight"] = (
            random_matrix(rng, kind, n_rows, n_cols, spread or n_cols**-0.5),
            kind if kind.endswith("K64") else Type[kind],
        )
        if biases and name.startswith("blk."):
            vector(f"{name}.bias", n_rows, -0.3, 0.3)

    matrix("token_embd", n_vocab, n_embd, 0.2)
    for i in range(n_layer):
        vector(f"blk.{i}.attn_norm.weight", n_embd, 0.5, 1.5)
        vector(f"blk.{i}.ffn_norm.weight", n_embd, 0.5, 1.5)
        matrix(f"blk.{i}.attn_q", n_head * head_size, n_embd)
        matrix(f"blk.{i}.attn_k", n_head_kv * head_size, n_embd)
        matrix(f"blk.{i}.attn_v", n_head_kv * head_size, n_embd)
        matrix(f"blk.{i}.attn_output", n_embd, n_head * head_size)
        matrix(f"blk.{i}.ffn_gate", n_ff, n_embd)
        matrix(f"blk.{i}.ffn_up", n_ff, n_embd)
        matrix(f"blk.{i}.ffn_down", n_embd, n_ff)
    vector("output_norm.weight", n_embd, 0.5, 1.5)
    if not tied:
        matrix("output", n_vocab, n_embd)
    if rope_factors:
        vector("rope_freqs.weight", rope_dims // 2, 1, 8)

    if edit:
        edit(writer, tensors)
    for name, (data, kind) in tensors.items():
        add_tensor(writer, name, data, kind)
    finish(writer)
    return path


def decode_all(_, tensors):
    """An `edit` that stores the same values as F32, for formats that the package cannot read."""
    for name, (data, kind) in tensors.items():
        tensors[name] = dequantize(data, getattr(kind, "name", kind)), Type.F32


def exact_logits(path, tokens, positions=None):
    """Every token's logits, in float64."""
    file = gguf.GGUFReader(path)
    w = {t.name: gguf.dequantize(t.data, t.tensor_type).astype(np.float64) for t in file.tensors}
    keys = {key[6:]: field.contents() for key, field in file.fields.items() if key.startswith("llama.")}
    n, n_dims, head_size = len(tokens), keys["rope.dimension_count"], keys["attention.key_length"]
    frequencies = keys["rope.freq_base"] ** (-np.arange(0, n_dims, 2) / n_dims) / w.get(
        "rope_freqs.weight", 1
    )
    turns = np.exp(1j * np.outer(range(n) if positions is None else positions, frequencies))[:, None]

    def norm(x, name):
        eps = keys["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def heads(x, name, rotate):
        y = linear(x, name).reshape(n, -1, head_size)
        if rotate:
            y[..., :n_dims] = (y[..., :n_dims].copy().view(np.complex128) * turns).view(np.float64)
        return y.repeat(keys["attention.head_count"] // y.shape[1], axis=1).swapaxes(0, 1)

    x = w["token_embd.weight"][list(tokens)]
    for blk in (f"blk.{i}" for i in range(keys["block_count"])):
        h = norm(x, f"{blk}.attn_norm")
        q, k, v = (heads(h, f"{blk}.attn_{part}", part != "v") for part in "qkv")
        x = x + linear(causal_attention(q, k, v).swapaxes(0, 1).reshape(n, -1), f"{blk}.attn_output")
        h = norm(x, f"{blk}.ffn_norm")
        gate = linear(h, f"{blk}.ffn_gate")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{blk}.ffn_up"), f"{blk}.ffn_down")
    return norm(x, "output_norm") @ w.get("output.weight", w["token_embd.weight"]).T


def causal_attention(q, k, v):
    """All are (heads, tokens, head size)."""
    n = q.shape[1]
    scores = q @ k.swapaxes(1, 2) / np.sqrt(q.shape[2]) + np.triu(np.full((n, n), -np.inf), 1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v
