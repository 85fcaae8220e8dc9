"""Products and whole forward passes on each CPU path, against the gguf package and NumPy."""

import numpy as np
import pytest

from block_formats import (
    BLOCK_TYPES,
    EVEN_TYPES,
    FLOAT_TYPES,
    block_size,
    dequantize,
    random_matrix,
    set_scales,
)
from llama_cpp import ArgumentError, Model, _native
from llama_cpp.backends import open_backend
from llama_cpp.cli import main
from native_graphs import F16, F32, ISAS, decode, multiply, open_llama
from tiny_models import TYPES, decode_all, exact_logits, write_llama

each_isa = pytest.mark.parametrize("isa", ISAS)


def has_steps(name, isa):
    """Whether each 32 activations get a step that keeps int16 sums from overflowing."""
    return name == "IQ4_XS" and isa in ("avx2", "avx512")


def rounded_to_int8(x, name, isa):
    blocks = x.reshape(len(x), -1, 32 if has_steps(name, isa) else block_size(name)[0])
    largest = np.abs(blocks).max(-1, keepdims=True)
    if has_steps(name, isa):
        runs = blocks.reshape(len(x), -1, 8, 2, 2)
        pairs, halves = np.abs(runs.sum(-1)).max((2, 3)), np.abs(runs).sum((2, 4)).max(-1)
        largest = np.maximum(largest, np.maximum(pairs, halves * np.float32(127 / 250))[..., None])
    return (np.rint(blocks * (127 / largest)).astype(np.float64) * (largest / 127)).reshape(x.shape)


def assert_product(actual, x, weights, isa):
    # F32 sums err by a few roundings of the terms' total size.
    assert (np.abs(actual - x @ weights.T) <= 1e-6 * (np.abs(x) @ np.abs(weights).T)).all(), isa


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("n_tokens", [1, 3, 4, 7, 30])
def test_extreme_codes_give_exact_integers(tmp_path, name, n_tokens):
    rng = np.random.default_rng(0)
    block, block_bytes = block_size(name)
    blocks = rng.integers(0, 256, (37, 1, block_bytes), np.uint8)
    blocks[:4] = np.uint8([0x00, 0xFF, 0x80, 0x7F])[:, None, None]
    # A row's largest magnitude is 127, so its scale is 1 and its codes are the values themselves.
    x = rng.integers(-127, 128, (n_tokens, block)).astype(np.float32)
    x[:, 0] = 127
    x[:2] = np.float32([[127], [-127]])[:n_tokens]

    for scales in ([1, 0], [0, 1]):  # apart, so that each result is one integer
        set_scales(blocks, name, scales)
        matrix = blocks.reshape(37, -1)
        # Some formats count in powers of two below 1, which changes no rounding.
        weights = dequantize(matrix, name).astype(np.float64)
        for isa in ISAS:
            actual = multiply(tmp_path / f"{isa}-{scales[0]}.gguf", isa, name, matrix, x)
            if has_steps(name, isa):
                assert_product(actual, rounded_to_int8(x, name, isa), weights, isa)
            else:
                np.testing.assert_array_equal(actual, (x @ weights.T).astype(np.float32), isa)


@pytest.mark.parametrize("name", FLOAT_TYPES + BLOCK_TYPES)
@pytest.mark.parametrize(("n_rows", "n_tokens"), [(1, 1), (15, 2), (49, 5), (130, 301)])
def test_ragged_products_match_numpy(tmp_path, name, n_rows, n_tokens):
    rng = np.random.default_rng(1)
    block = block_size(name)[0]
    n_cols = {1: 413, 32: 576, 64: 576, 256: 768}[block]
    matrix = random_matrix(rng, name, n_rows, n_cols)
    # So few bits that a step's sums are exact in any order.
    x = np.rint(rng.standard_normal((n_tokens, n_cols), np.float32) * 2**16) / 2**16

    for isa in ISAS:
        met = rounded_to_int8(x, name, isa) if block > 1 else x.astype(np.float64)
        actual = multiply(tmp_path / f"{isa}.gguf", isa, name, matrix, x)
        assert_product(actual, met, dequantize(matrix, name), isa)


@pytest.mark.hub
@pytest.mark.parametrize("isa", [isa for isa in ISAS if has_steps("IQ4_XS", isa)])
def test_steps_round_a_real_models_activations_better_than_one_scale(monkeypatch, tmp_path, isa):
    small, decoded = tmp_path / "small.gguf", tmp_path / "decoded.gguf"
    assert main(["quantize", "openai-community/gpt2", str(small), "IQ4_XS", "--pure"]) == 0
    assert main(["quantize", str(small), str(decoded), "F32", "--allow-requantize"]) == 0

    def log_probabilities(path, isa):
        monkeypatch.setenv("LLAMA_CPP_CPU", isa)
        with Model(path) as model:
            logits = model.eval(
                "The quick brown fox jumps over the lazy dog, while the other dogs sleep.", logits_all=True
            )
        return logits - np.logaddexp.reduce(logits, -1, np.float64, keepdims=True)

    exact = log_probabilities(decoded, isa)
    stepped, plain = [
        (np.exp(exact) * (exact - log_probabilities(small, each))).sum() for each in (isa, "scalar")
    ]
    assert stepped < plain / 2


@each_isa
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "IQ4_XS"])
def test_a_nan_activation_reaches_its_own_row_only(tmp_path, isa, name):
    x = np.ones((2, 256), np.float32)
    x[0, 77] = np.nan
    result = multiply(
        tmp_path / "m.gguf", isa, name, random_matrix(np.random.default_rng(0), name, 20, 256), x
    )
    assert np.isnan(result[0]).all()
    assert np.isfinite(result[1]).all()


@each_isa
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"tied": True, "n_head": 3, "n_head_kv": 1, "n_embd": 54, "n_ff": 77},
        {"biases": True, "rope_factors": True, "head_size": 80, "rope_dims": 20, "n_head_kv": 4},
    ],
)
def test_float_models_match_numpy(tmp_path, isa, shape):
    path = write_llama(tmp_path / "m.gguf", types=FLOAT_TYPES, **shape)
    tokens = np.random.default_rng(0).integers(0, 270, 300)
    positions = np.arange(300) * 3 + 100_000
    actual = decode(open_llama(path, isa, cache=F32), tokens, positions)
    np.testing.assert_allclose(actual, exact_logits(path, tokens, positions), atol=1e-4)


@each_isa
def test_a_file_that_mixes_every_format_matches_numpy(tmp_path, isa):
    path = write_llama(tmp_path / "m.gguf", types=TYPES, n_embd=256, n_ff=512)
    tokens = np.random.default_rng(0).integers(0, 270, 100)
    exact = exact_logits(path, tokens)
    error = decode(open_llama(path, isa, cache=F16), tokens) - exact
    # Rounding activations to int8 costs about 0.6% in each of the nine products that follow one another.
    assert error.std() < 0.04 * exact.std()


@pytest.mark.parametrize("name", [name for name in BLOCK_TYPES if name not in EVEN_TYPES])
def test_a_model_in_one_format_matches_numpy_however_it_is_run(tmp_path, name):
    shape = {"types": [name], "n_embd": 256, "n_ff": 512 if block_size(name)[0] == 256 else 192, "n_layer": 1}
    path, tokens = write_llama(tmp_path / "m.gguf", **shape), np.random.default_rng(0).integers(0, 270, 21)
    exact = exact_logits(write_llama(tmp_path / "f32.gguf", edit=decode_all, **shape), tokens)
    for isa in ISAS:
        actual = decode(open_llama(path, isa), tokens)
        # As above. Steps round these normal activations, which have no outliers, 2.4 times as coarsely.
        assert (actual - exact).std() < (0.06 if has_steps(name, isa) else 0.04) * exact.std(), isa
        for options in ({"n_ubatch": 1}, {"n_ubatch": 17, "repack": False}):
            np.testing.assert_array_equal(decode(open_llama(path, isa, **options), tokens), actual, isa)


def test_the_variable_caps_the_path(monkeypatch):
    for isa in ISAS:
        monkeypatch.setenv("LLAMA_CPP_CPU", isa.upper())
        assert open_backend().name == f"cpu ({isa})"


@pytest.mark.skipif("avx2" not in ISAS, reason="needs x86")
def test_a_cap_above_this_cpu_gives_its_best_path():
    assert _native.Backend("avx512_vnni").name == f"cpu ({ISAS[-1]})"


@pytest.mark.parametrize(("variable", "hint"), [("LLAMA_CPP_CPU", "scalar"), ("LLAMA_CPP_REPACK", "0 or 1")])
def test_a_wrong_variable_is_named_with_its_choices(monkeypatch, tiny_gguf, variable, hint):
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(ArgumentError, match=f"{variable}.*{hint}"):
        Model(tiny_gguf)
