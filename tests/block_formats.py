"""Every weight format's size, decoder and scales, from the `gguf` package and from the 64-weight layouts."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# The K blocks of builds with QK_K=64, which the package does not know.
SMALL_LAYOUTS = {
    "Q2_K64": np.dtype([("s", "u1", 4), ("q", "u1", 16), ("d", "<f2"), ("dmin", "<f2")]),
    "Q3_K64": np.dtype([("h", "u1", 8), ("q", "u1", 16), ("s", "u1", 2), ("d", "<f2")]),
    "Q4_K64": np.dtype([("d", "<f2"), ("dmin", "<f2"), ("s", "u1", 2), ("q", "u1", 32)]),
    "Q5_K64": np.dtype([("d", "<f2"), ("s", "i1", 4), ("h", "u1", 8), ("q", "u1", 32)]),
    "Q6_K64": np.dtype([("q", "u1", 32), ("h", "u1", 16), ("s", "i1", 4), ("d", "<f2")]),
}
# Where a format keeps its F16 scales in a block.
_SCALE_OFFSETS = {
    "Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2],
    "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208],
    "IQ1_S": [0], "IQ2_XXS": [0], "IQ2_XS": [0], "IQ2_S": [0], "IQ3_XXS": [0], "IQ3_S": [0],
    "IQ4_NL": [0], "IQ4_XS": [0], "TQ1_0": [52], "TQ2_0": [64],
} | {
    name: [layout.fields[field][1] for field in ("d", "dmin") if field in layout.names]
    for name, layout in SMALL_LAYOUTS.items()
}  # fmt: skip

FLOAT_TYPES = ["F32", "F16", "BF16"]
BLOCK_TYPES = [*_SCALE_OFFSETS, "IQ1_M", "MXFP4", "NVFP4"]
# Those with evenly spaced codes and a quantizer.
EVEN_TYPES = BLOCK_TYPES[:10]


def file_type(name):
    return Type[name.removesuffix("64") if name in SMALL_LAYOUTS else name]


def block_size(name):
    """A block's weights and bytes."""
    return (64, SMALL_LAYOUTS[name].itemsize) if name in SMALL_LAYOUTS else gguf.GGML_QUANT_SIZES[Type[name]]


def add_tensor(writer, name, data, kind, stated=None):
    """`kind` is a format's name or the package's constant. The file says `stated` in its place, if given."""
    kind = getattr(kind, "name", kind)
    if kind not in SMALL_LAYOUTS and stated is None:
        return writer.add_tensor(name, data, raw_dtype=Type[kind])
    # The package works out the shape only for unsigned bytes.
    weights, n_bytes = block_size(kind)
    shape = (*data.shape[:-1], data.shape[-1] // n_bytes * weights)
    return writer.add_tensor(name, data.view(np.int8), shape, stated or file_type(kind))


def dequantize(data, name):
    if name not in SMALL_LAYOUTS:
        return gguf.dequantize(data, Type[name])
    blocks, j = data.reshape(-1).view(SMALL_LAYOUTS[name]), np.arange(64)
    b = {
        field: blocks[field].astype(np.float32)[:, None] if field[0] == "d" else blocks[field].astype(int)
        for field in blocks.dtype.names
    }
    d, s, q, h = b["d"], b["s"], b["q"], b.get("h")

    def two(a):
        return a[:, j % 16] >> 2 * (j // 16) & 3

    def nibble(a):
        return a[:, j % 32] >> 4 * (j // 32) & 15

    def bit(a):
        return a[:, j % 8] >> j // 8 & 1

    scale, code, minimum = {
        "Q2_K64": lambda: (s[:, j // 16] & 15, two(q), s[:, j // 16] >> 4),
        "Q3_K64": lambda: ((s[:, j // 32] >> 4 * (j // 16 % 2) & 15) - 8, two(q) + 4 * bit(h) - 4, None),
        "Q4_K64": lambda: (s[:, j // 32] & 15, nibble(q), s[:, j // 32] >> 4),
        "Q5_K64": lambda: (s[:, j // 16], nibble(q) + 16 * bit(h) - 16, None),
        "Q6_K64": lambda: (s[:, j // 16], nibble(q) + 16 * two(h) - 32, None),
    }[name]()
    values = d * scale.astype(np.float32) * code.astype(np.float32)
    if minimum is not None:
        values -= b["dmin"] * minimum.astype(np.float32)
    return values.reshape(*data.shape[:-1], -1)


def set_scales(blocks, name, scales):
    """Overwrite the float scales of `blocks`, whose last axis is one block. `scales` are d and dmin."""
    halves = [
        np.broadcast_to(scale, blocks.shape[:-1]).astype("<f2", order="C")[..., None] for scale in scales
    ]
    if name == "IQ1_M":  # a nibble in each of the last four words
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | (halves[0].view("<u2") >> [0, 4, 8, 12] & 15) << 4
    elif name == "MXFP4":  # 2^(e - 128); it has no zero
        blocks[..., :1] = 128 + np.frexp(halves[0])[1] - 1
    elif name == "NVFP4":  # four E4M3, of twice the scale; they round down
        blocks[..., :4] = np.minimum((halves[0] / 128).view("<u2") >> 7, 0x7E)
    else:
        for offset, half in zip(_SCALE_OFFSETS[name], halves, strict=False):
            blocks[..., offset : offset + 2] = half.view(np.uint8)


def random_matrix(rng, name, n_rows, n_cols, spread=1.0):
    """A matrix's bytes, with values of about `spread`."""
    if name in (*FLOAT_TYPES, "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"):
        return gguf.quantize(
            rng.standard_normal((n_rows, n_cols), np.float32) * np.float32(spread), Type[name]
        )
    # The package has no quantizer for the others, but any bytes are a block.
    weights, n_bytes = block_size(name)
    blocks = rng.integers(0, 256, (n_rows, n_cols // weights, n_bytes), np.uint8)
    mean_code = {"Q2_K": 1.5, "Q2_K64": 1.5, "Q5_K": 15.5}.get(name, 7.5)
    unit_spread = {"Q2_K": 14, "Q3_K": 43, "Q4_K": 250, "Q5_K": 500, "Q6_K": 1400}.get(name)
    if unit_spread is None:
        set_scales(blocks, name, [1, mean_code])
        unit_spread = dequantize(blocks[:8], name).std()
    d = spread / unit_spread * rng.uniform(0.5, 1.5, blocks.shape[:-1])
    set_scales(blocks, name, [d, d * mean_code])
    if name == "NVFP4":
        blocks[..., :4] ^= rng.integers(0, 4, blocks[..., :4].shape, np.uint8)  # so that the four differ
    return blocks.reshape(n_rows, -1)
