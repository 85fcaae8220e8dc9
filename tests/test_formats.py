"""Decoders and quantizers, against the gguf package and the layouts of the 64-weight blocks."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from block_formats import BLOCK_TYPES, FLOAT_TYPES, block_size, dequantize
from llama_cpp import ArgumentError, UnsupportedError, _native

NUMBERS = {_native.type_name(kind): kind for kind in _native.supported_types()}


def test_the_formats_are_the_listed_ones():
    assert set(NUMBERS) == {*FLOAT_TYPES, *BLOCK_TYPES}
    assert all(number == Type[name] for name, number in NUMBERS.items() if not name.endswith("K64"))


@pytest.mark.parametrize("name", FLOAT_TYPES + BLOCK_TYPES)
def test_any_bytes_decode_as_the_reference_decodes_them(name):
    # Random bytes hold subnormal, infinite and NaN scales too.
    blocks = np.random.default_rng(0).integers(0, 256, (170, 12 * block_size(name)[1]), np.uint8)
    blocks[0], blocks[1] = 0, 0xFF
    with np.errstate(invalid="ignore", over="ignore"):
        expected = dequantize(blocks, name)
    np.testing.assert_array_equal(_native.dequantize(blocks, NUMBERS[name]), expected)


def test_every_half_float_decodes():
    halves = np.arange(1 << 16, dtype=np.uint16)
    np.testing.assert_array_equal(
        _native.dequantize(halves.view(np.uint8), Type.F16), halves.view(np.float16)
    )


def test_floats_round_to_halves_as_numpy_rounds_them():
    finite = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((finite[:-1] + finite[1:]) / 2, np.float32(65520))
    values = np.concatenate(
        [
            finite,
            ties,
            np.nextafter(ties, 0),
            np.nextafter(ties, np.inf),
            np.float32([1e-30, 1e30, np.inf, np.nan]),
        ]
    )
    values = np.concatenate([values, -values])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            _native.quantize(values, Type.F16).view(np.float16), values.astype(np.float16)
        )


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
def test_quantizers_give_the_bytes_that_gguf_gives(name):
    values = np.random.default_rng(0).standard_normal((300, 96), np.float32)
    values[0] = 0
    values[1] = np.arange(96) % 32 + 95.5  # halfway between codes, as the largest is 127
    values[1, ::32] = 127
    values[2] *= 1e-6
    values[3:5, 7::32], values[3:5, 20::32] = [[9], [-9]], [[-9], [9]]  # the first of two extremes counts
    np.testing.assert_array_equal(
        _native.quantize(values, Type[name]), gguf.quantize(values, Type[name]).view(np.uint8)
    )


def test_part_of_a_block_is_refused():
    with pytest.raises(ArgumentError, match="whole blocks"):
        _native.quantize(np.zeros(33, np.float32), Type.Q8_0)


def test_a_missing_quantizer_is_named():
    with pytest.raises(UnsupportedError, match="IQ3_S has no quantizer"):
        _native.quantize(np.zeros(256, np.float32), Type.IQ3_S)
