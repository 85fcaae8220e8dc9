"""The search for block scales: decoded by the gguf package, and beside llama-quantize."""

import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from block_formats import EVEN_TYPES
from llama_cpp import ArgumentError, _native
from tiny_models import finish, write_llama

each_type = pytest.mark.parametrize("name", [*EVEN_TYPES, "IQ4_NL", "IQ4_XS", "MXFP4"])
# MXFP4's scale is a power of two, which leaves a search little to choose.
each_finely_scaled_type = pytest.mark.parametrize("name", [*EVEN_TYPES, "IQ4_NL", "IQ4_XS"])

# The codes' range, and how many weights share a step.
GRIDS = {
    "Q8_0": (-127, 127, 32), "Q4_0": (-8, 7, 32), "Q4_1": (0, 15, 32), "Q5_0": (-16, 15, 32),
    "Q5_1": (0, 31, 32), "Q2_K": (0, 3, 16), "Q3_K": (-4, 3, 16), "Q4_K": (0, 15, 32),
    "Q5_K": (0, 31, 32), "Q6_K": (-32, 31, 16),
}  # fmt: skip


def normal(n_rows=40, n_cols=512):
    return np.random.default_rng(0).standard_normal((n_rows, n_cols), np.float32)


def skewed_importance(n_cols=512, spread=1.5):
    return np.exp(spread * np.random.default_rng(1).standard_normal(n_cols, np.float32))


def round_trip(values, name, importance=None):
    return gguf.dequantize(_native.quantize(values, Type[name], importance, always_search=True), Type[name])


def error(decoded, values, importance=None):
    squares = (decoded.astype(np.float64) - values) ** 2
    return (squares if importance is None else squares * importance).sum()


def rounded_to_covering_grids(values, name):
    """Each span on the grid that just covers it, with scales of unlimited precision."""
    if name == "MXFP4":
        return gguf.dequantize(gguf.quantize(values, Type.MXFP4), Type.MXFP4)
    if name.startswith("IQ4"):
        levels, x = np.array(gguf.quants.IQ4_NL.kvalues), values.reshape(-1, 32).astype(np.float64)
        step = np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1) / levels[0]
        return (step * levels[np.abs((x / step)[..., None] - levels).argmin(-1)]).reshape(values.shape)
    lowest, highest, span = GRIDS[name]
    x = values.reshape(-1, span).astype(np.float64)
    if lowest == 0:
        origin, step = x.min(1, keepdims=True), np.ptp(x, 1, keepdims=True) / highest
    else:
        origin, step = 0, np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1) / lowest
    return (origin + step * np.rint((x - origin) / step).clip(lowest, highest)).reshape(values.shape)


@each_type
@pytest.mark.parametrize("kind", ["normal", "heavy tails", "uniform"])
def test_the_search_beats_plain_rounding(name, kind):
    rng = np.random.default_rng(0)
    values = {
        "normal": normal(),
        "heavy tails": rng.standard_t(4, (40, 512)),
        "uniform": rng.uniform(-1, 1, (40, 512)),
    }[kind].astype(np.float32)
    assert error(round_trip(values, name), values) < error(rounded_to_covering_grids(values, name), values)


@each_finely_scaled_type
@pytest.mark.parametrize("spread", [1.5, 6])
def test_importance_moves_the_error_to_other_columns(name, spread):
    # Where the format allows it, rows are no multiple of the 256 weights that the search takes at a time.
    n_cols = 3 * gguf.GGML_QUANT_SIZES[Type[name]][0]
    values, importance = normal(100, n_cols), skewed_importance(n_cols, spread)
    weighted = error(round_trip(values, name, importance), values, importance)
    assert weighted < 0.9 * error(round_trip(values, name), values, importance)
    assert weighted < 0.9 * error(
        round_trip(values, name, np.roll(importance, n_cols // 3)), values, importance
    )


@pytest.mark.parametrize("importance", [None, skewed_importance()], ids=["plain", "weighted"])
def test_mxfp4_comes_close_to_the_best_of_all_scales(importance):
    values = normal()
    values[0] = 0
    levels, weights = np.array(gguf.quants.MXFP4.kvalues), 1 if importance is None else importance
    errors = [np.square(values[..., None] - levels * 2.0**power).min(-1) * weights for power in range(-6, 2)]
    least = np.reshape(errors, (len(errors), -1, 32)).sum(-1).min(0).sum()
    decoded = round_trip(values, "MXFP4", importance)
    assert error(decoded, values, importance) < 1.001 * least
    assert not decoded[0].any()


@each_type
def test_the_unit_of_importance_does_not_matter(name):
    values, importance = normal(), skewed_importance()
    for factor in (2.0**-60, 2.0**100):
        np.testing.assert_array_equal(
            round_trip(values, name, importance * np.float32(factor)), round_trip(values, name, importance)
        )


@each_type
def test_columns_without_importance_are_still_rounded_well(name):
    values, zeros = normal(), np.zeros(512, np.float32)
    np.testing.assert_array_equal(round_trip(values, name, zeros), round_trip(values, name, zeros + 1))
    zeros[:64] = 1
    assert error(round_trip(values, name, zeros), values) < 1.2 * error(round_trip(values, name), values)


@each_finely_scaled_type
@pytest.mark.parametrize("importance", [None, skewed_importance()], ids=["plain", "weighted"])
def test_zeros_constants_and_subnormals(name, importance):
    constants = np.float32([0, -0.0, 1e-45, -1e-39, 1e-20, 1, -1, 0.013, -700])
    values = np.repeat(constants[:, None], 512, 1)
    decoded = round_trip(values, name, importance)
    assert not decoded[:5].any()
    # An F16 scale has 11 bits, and fewer where it is subnormal.
    np.testing.assert_allclose(decoded[5:], values[5:], rtol=5e-3)


@each_type
@pytest.mark.parametrize("factor", [2.0**-10, 2.0**13])
def test_small_and_large_weights_keep_their_precision(name, factor):
    values = normal()
    scaled = round_trip(values * np.float32(factor), name) / factor
    assert error(scaled, values) < 1.15 * error(round_trip(values, name), values)


@each_type
@pytest.mark.parametrize("always_search", [False, True])
def test_values_beyond_a_formats_reach_are_clipped(name, always_search):
    sizes = np.float32([[1e10], [1e25], [np.finfo(np.float32).max]]).repeat(512, 1)
    values = np.concatenate([sizes, -sizes, sizes * np.sign(normal(3))])
    decoded = gguf.dequantize(_native.quantize(values, Type[name], always_search=always_search), Type[name])
    assert np.isfinite(decoded).all()
    assert (decoded[:3] >= 65504).all()
    assert (decoded[3:6] <= -65504).all()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_weights_that_are_on_a_grid_stay_there(name):
    values = gguf.dequantize(gguf.quantize(normal(), Type[name]), Type[name])
    np.testing.assert_array_equal(round_trip(values, name), values)


@each_type
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_refused(name, bad):
    values = normal()
    values[-1, -1] = bad
    with pytest.raises(ArgumentError, match=f"{name} cannot hold a weight that is infinite or NaN"):
        _native.quantize(values, Type[name])


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_a_wrong_importance_is_refused(bad):
    importance = skewed_importance()
    importance[-1] = bad
    with pytest.raises(ArgumentError, match="importance is negative, infinite or NaN"):
        _native.quantize(normal(), Type.Q4_K, importance)


@pytest.mark.parametrize("shape", [(256,), (1, 512), (0,)])
def test_an_importance_of_another_shape_is_refused(shape):
    with pytest.raises(ArgumentError, match="each of 512 columns"):
        _native.quantize(normal(), Type.Q4_K, np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("shape", "expected"), [((0, 256), (0, 144)), ((3, 0), (3, 0)), ((2, 3, 256), (2, 3, 144))]
)
def test_only_the_last_axis_changes(shape, expected):
    importance = np.ones(shape[-1], np.float32)
    assert _native.quantize(np.ones(shape, np.float32), Type.Q4_K, importance).shape == expected


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    """A model, and an importance matrix that gives all its matrices the same importance."""
    folder = tmp_path_factory.mktemp("encoders")
    path = write_llama(folder / "m.gguf", n_embd=256, n_ff=256, n_layer=1)
    writer = gguf.GGUFWriter(folder / "importance.gguf", "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for tensor in gguf.GGUFReader(path).tensors:
        writer.add_tensor(f"{tensor.name}.in_sum2", skewed_importance(256)[None])
        writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), np.float32))
    finish(writer)
    return path


@pytest.mark.peer
@each_type
@pytest.mark.parametrize("importance", [None, skewed_importance(256)], ids=["plain", "weighted"])
def test_the_error_is_below_llama_quantizes(peer, float_model, tmp_path, name, importance):
    options = [] if importance is None else ["--imatrix", float_model.with_name("importance.gguf")]
    mix = "MXFP4_MOE" if name == "MXFP4" else name
    command = [peer("llama-quantize"), "--pure", *options, float_model, tmp_path / "q.gguf", mix, "1"]
    subprocess.run(command, check=True, capture_output=True)
    originals = {tensor.name: tensor.data for tensor in gguf.GGUFReader(float_model).tensors}
    matrices = [
        tensor for tensor in gguf.GGUFReader(tmp_path / "q.gguf").tensors if tensor.tensor_type == Type[name]
    ]
    assert len(matrices) >= 7
    for tensor in matrices:
        values, theirs = np.array(originals[tensor.name]), gguf.dequantize(tensor.data, Type[name])
        assert error(round_trip(values, name, importance), values, importance) < error(
            theirs, values, importance
        )
