"""Each op of `llama_cpp.graph` against NumPy or PyTorch, on every back end."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from llama_cpp import ArgumentError, ArgumentTypeError, LlamaError, UnsupportedError
from llama_cpp.graph import Graph, Rope, backends


@pytest.fixture(params=backends()[1:])
def g(request):
    return Graph(request.param, n_threads=2)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def by_torch(function, **options):
    return lambda x: function(torch.tensor(x, dtype=torch.float64), **options).numpy()


def strided(g, x):
    """The same values as a view in which no axis is dense."""
    padded = np.zeros([2 * size + 1 for size in x.shape[::-1]], x.dtype)
    inside = (slice(1, None, 2),) * x.ndim
    padded[inside] = x.T
    return g.constant(padded)[inside].permute(*range(x.ndim)[::-1])


UNARY = {
    "sqr": np.square,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": by_torch(functional.gelu, approximate="tanh"),
    "gelu_erf": by_torch(functional.gelu),
    "gelu_quick": by_torch(lambda x: x * torch.sigmoid(1.702 * x)),
    "silu": by_torch(functional.silu),
    "soft_max": by_torch(functional.softmax, dim=-1),
    "sum_rows": by_torch(torch.sum, dim=-1, keepdim=True),
    "norm": by_torch(lambda x: functional.layer_norm(x, x.shape[-1:])),
    "rms_norm": by_torch(lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-5)),
}


@pytest.mark.parametrize("name", UNARY)
def test_an_op_of_one_tensor(g, name):
    for x in (4 * normal(2, 3, 2, 37), 30 * normal(2051), normal(3, 1)):
        for operand in (x, strided(g, x)):
            # A few roundings in F32, and polynomials that are within 2e-7.
            assert_allclose(g.run(getattr(g, name)(operand)), UNARY[name](x), rtol=3e-6, atol=1e-6)
    assert np.isnan(g.run(getattr(g, name)([1.0, np.nan]))[-1])


def test_scale_clamp_and_the_operators(g):
    x = normal(3, 21)
    t = g.constant(x)
    assert_allclose(g.run(g.scale(t, 3, -1)), 3 * x - 1, atol=1e-6)
    assert_array_equal(g.run(g.clamp(t, -0.5, 0.25)), np.clip(x, -0.5, 0.25))
    assert_allclose(
        g.run((2 - t) / 4 - x[0] * -t + 1 / (t * t + 1)), (2 - x) / 4 + x[0] * x + 1 / (x * x + 1), atol=1e-6
    )


@pytest.mark.parametrize(("name", "expected"), [("add", np.add), ("mul", np.multiply), ("div", np.divide)])
def test_broadcasting(g, name, expected):
    shapes = [(2, 3, 5, 19), (19,), (5, 1), (3, 1, 19), (2, 1, 1, 1), (1,)]
    for a, b in ((normal(*one), normal(*other, seed=1)) for one in shapes for other in shapes):
        assert_array_equal(g.run(getattr(g, name)(a, strided(g, b))), expected(a, b))


def test_a_norm_with_weights_is_fused_to_the_same_values(g):
    x, gain, bias, matrix = 5 + normal(7, 45), normal(45), normal(45, seed=1), normal(9, 45)
    normed = g.norm(x, g.weight(gain), g.weight(bias))
    expected = UNARY["norm"](x) * gain + bias
    assert_allclose(g.run(normed), expected, atol=1e-5)
    product = g.gelu(g.mul_mat(g.weight(matrix), normed) + g.weight(bias[:9]))
    assert_allclose(g.run(product), UNARY["gelu"](expected @ matrix.T + bias[:9]), atol=1e-4)


def test_sums_down_columns(g):
    x = normal(3, 8, 45)
    assert_allclose(g.run(g.sum_rows(g.constant(x).transpose()))[..., 0], x.sum(1), atol=2e-6)


def test_views_are_numpys(g):
    rng = np.random.default_rng(0)
    for _ in range(150):
        x = normal(4, 6, 2, 12)
        t = g.constant(x)
        for _ in range(4):
            if (step := rng.integers(3)) == 0:
                axes = rng.permutation(x.ndim)
                x, t = x.transpose(axes), t.permute(axes)
            elif step == 1:
                key = tuple(slice(rng.integers((n + 1) // 2), None, rng.integers(1, 3)) for n in x.shape)
                x, t = x[key], t[key]
            else:
                first = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
                shape = (*x.shape[:1], -1) if rng.integers(2) else (first, 1, -1)
                x, t = x.reshape(shape), t.reshape(shape)
        assert_array_equal(g.run(t), x)
    assert_array_equal(
        g.run(g.constant(normal(3, 4, 5))[-1, None, ..., 2]), normal(3, 4, 5)[-1, None, ..., 2]
    )


def test_a_view_adds_no_copy_to_the_graph(g):
    x = g.input((6, 48))
    view = x[:, 16:32].reshape(6, 2, 8).permute(1, 0, 2).transpose()
    assert view._id - x._id == 5  # a node for each call, and two for indexing
    assert view.reshape(-1)._id - view._id == 2  # which no strides can express


def test_repeat_and_cpy(g):
    x = normal(2, 1, 3)
    assert_array_equal(g.run(g.repeat(strided(g, x), (2, 4, 5, 6))), np.tile(x, (2, 2, 5, 2)))
    values = np.array([1e-7, 1.00049, 65519, 65520, -np.inf, -0.1], np.float32)
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    for source in (values, halves):
        for dtype in (np.float16, np.float32):
            result = g.run(g.cpy(strided(g, source), dtype))
            assert result.dtype == dtype
            assert_array_equal(result, halves if dtype == np.float16 else source)


def test_the_causal_mask_and_alibi(g):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    for n_heads in (1, 8, 12):
        x = normal(2, n_heads, 3, 7)
        assert_array_equal(g.run(g.causal_mask(x, 2)), np.where(np.tri(3, 7, 2), x, -np.inf))
        bias = build_alibi_tensor(torch.ones(1, 7), n_heads, torch.float32).numpy()
        assert_allclose(g.run(g.alibi(x)), x + bias, atol=2e-6)
    assert_array_equal(g.run(g.soft_max(g.causal_mask(np.zeros((2, 2))))), [[1, 0], [0.5, 0.5]])


@pytest.mark.parametrize("pairs_halves", [False, True])
def test_rope(g, pairs_halves):
    x, positions, factors = (
        normal(5, 3, 50),
        np.array([0, 1, 7, 300, 99999]),
        np.linspace(1, 3, 19, dtype="f4"),
    )
    first, second = (slice(0, 19), slice(19, 38)) if pairs_halves else (slice(0, 38, 2), slice(1, 38, 2))
    angles = positions[:, None, None] * 500 ** (-np.arange(19) / 19) / factors
    turned, expected = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles), x.copy()
    expected[..., first], expected[..., second] = turned.real, turned.imag
    wide = g.constant(np.concatenate([x, x], axis=-1))
    for operand in (x, wide[..., 50:], strided(g, x)):
        result = g.rope(operand, Rope(38, 500, pairs_halves=pairs_halves), factors, positions=positions)
        assert_allclose(g.run(result), expected, atol=1e-6)


def test_get_rows(g):
    table, rows = normal(2, 37, 64), np.array([[36, 0, 0], [5, 1, 35]])
    for own in (table[0], strided(g, table[0]), g.weight(table[0])):
        assert_array_equal(g.run(g.get_rows(own, rows)), table[0][rows])
    for own in (table, g.weight(table)):
        assert_array_equal(g.run(g.get_rows(own, rows)), np.take_along_axis(table, rows[..., None], 1))


def test_top_k(g):
    x = np.round(3 * normal(4, 100))
    x[0, ::3], x[1, :2] = np.nan, [np.inf, -np.inf]
    for k in (1, 2, 9, 100):
        assert_array_equal(g.run(g.top_k(strided(g, x), k)), np.argsort(-x, kind="stable")[:, :k])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_im2col(g, dtype):
    x, options = normal(2, 3, 9, 11), {"stride": (2, 1), "padding": (1, 3), "dilation": (1, 2)}
    columns = g.run(g.im2col(strided(g, x), (3, 2), dtype=dtype, **options))
    expected = functional.unfold(torch.tensor(x), (3, 2), **options).mT.numpy().astype(dtype)
    assert columns.dtype == dtype
    assert_array_equal(columns, expected.reshape(2, 5, 15, 18))

    signal, kernels = normal(2, 3, 20), normal(5, 3, 4)
    columns = g.im2col(signal, 4, stride=3, padding=2, dilation=2, dtype=dtype)
    rounded = torch.tensor(signal.astype(dtype).astype(np.float32))
    expected = functional.conv1d(rounded, torch.tensor(kernels), stride=3, padding=2, dilation=2)
    assert_allclose(g.run(g.mul_mat(kernels.reshape(5, -1), columns).transpose()), expected, atol=1e-5)


def integer_matrices(g, name, *shape):
    """A tensor and its values. With `integers` below, every sum is exact."""
    values = np.round(3 * normal(*shape)).clip(-7, 7)
    values[..., ::32] = 127 if name == "Q8_0" else -8
    if name == "computed":
        return strided(g, values), values
    return g.weight(gguf.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8), name), values


def integers(*shape):
    x = np.round(20 * normal(*shape, seed=2)).clip(-127, 127)
    x[..., 1::32] = 127
    return x


@pytest.mark.parametrize("name", ["computed", "F32", "F16", "Q8_0", "Q4_0"])
def test_batched_mul_mat(g, name):
    for batch, own in [((), ()), ((2, 6), ()), ((2, 6), (3,)), ((2, 6), (2, 1)), ((4, 6), (2, 6))]:
        matrices, values = integer_matrices(g, name, *own, 35, 96)
        x = integers(*batch, 9, 96)
        for axis in range(-3, -3 - len(own), -1):
            values = values.repeat(x.shape[axis] // values.shape[axis], axis)
        assert_array_equal(g.run(g.mul_mat(matrices, x)), x @ values.swapaxes(-1, -2))


@pytest.mark.parametrize("name", ["computed", "F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize(("n_tokens", "n_inputs"), [(1, 1), (5, 3), (170, 1)])
def test_mul_mat_id(g, name, n_tokens, n_inputs):
    matrices, values = integer_matrices(g, name, 6, 70, 64)
    x, ids = integers(n_tokens, n_inputs, 64), np.random.default_rng(0).integers(0, 5, (n_tokens, 3))
    ids[:, 0] = 2  # more rows than one job takes
    expected = (values[ids] @ x[..., None])[..., 0]
    x, ids = g.constant(x), g.constant(ids)
    assert_array_equal(g.run(g.mul_mat_id(matrices, x, ids)), expected)
    gated = g.mul_mat_id(matrices, x, ids) * g.relu(g.mul_mat_id(matrices, x, ids))
    assert_array_equal(g.run(gated), expected * np.maximum(expected, 0))


def test_a_graph_runs_again_on_new_inputs():
    g = Graph()
    x, unused, rows = g.input((3, 2)), g.input(4), g.input(2, np.int32)
    y = g.get_rows(x, rows)
    results = [g.run(y, {x: np.arange(6).reshape(3, 2) + i, rows: [2, i]}) for i in range(2)]
    assert_array_equal(results, [[[4, 5], [0, 1]], [[5, 6], [3, 4]]])
    assert_array_equal(g.run(unused, {unused: range(4)}), range(4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, x: x + np.ones(3), r"add cannot take the shapes \(2, 4\) and \(3\)"),
        (
            lambda g, x: g.mul_mat(np.ones((3, 5)), x),
            r"\(3, 5\) and \(2, 4\).*matrix \(m, k\) and then x \(n, k\)",
        ),
        (lambda g, x: g.mul_mat(x, g.weight(np.ones((3, 4)), "F16")), r"F16 weight \(3, 4\) as x.*swap"),
        (lambda g, x: g.mul_mat(x[0], x), "the matrix first"),
        (lambda g, x: g.mul_mat(np.ones((3, 5, 4)), x), "multiples of the matrix's"),
        (lambda g, x: g.mul_mat_id(x, x, [[0]]), r"matrices \(experts, m, k\)"),
        (lambda g, x: g.norm(x, 1e-5), "gain.*eps=1e-05"),
        (lambda g, x: g.norm(x, np.ones(4), 1e-5), "bias.*eps=1e-05"),
        (lambda g, x: g.rms_norm(x, np.float32(0.5)), "gain.*eps=0.5"),
        (lambda g, x: g.cpy(x, np.int32), "np.float32 or np.float16, not 'int32'"),
        (lambda g, x: g.cpy(x, "Q8_0"), "np.float32 or np.float16, not 'Q8_0'"),
        (lambda g, x: g.cpy(g.constant([1, 2])), "needs floats"),
        (lambda g, x: g.get_rows(x, x), r"must be I32.*F32 tensor of shape \(2, 4\)"),
        (lambda g, x: g.rope(x, Rope(4)), r"rope's x has the shape \(2, 4\)"),
        (lambda g, x: g.weight(np.ones((2, 32), np.uint8)), "name the format"),
        (lambda g, x: g.weight(np.ones((2, 32), np.uint8), "Q4_0"), "32 bytes, but Q4_0.* 18 bytes"),
        (lambda g, x: g.weight([[1, 1e6]], "F16"), r"1e\+06, which is too large for F16"),
        (lambda g, x: g.weight([[1e300]]), "too large for F32"),
        (lambda g, x: x.reshape(3, -1), "reshape cannot take"),
        (lambda g, x: x.permute(0, 0), "each axis once"),
        (lambda g, x: x[:, ::-1], "goes forward"),
        (lambda g, x: x[2], "An index must be from -2 to 1"),
        (lambda g, x: g.repeat(x, (3, 4)), "repeat cannot take"),
        (lambda g, x: g.top_k(x, 5), "top_k takes"),
        (lambda g, x: g.relu(g.top_k(x, 1)), r"needs floats.*I32 tensor of shape \(2, 1\)"),
        (lambda g, x: g.get_rows(x, g.top_k(x, 1)), "get_rows cannot take"),
        (lambda g, x: g.run(g.get_rows(np.ones((2, 2)), [0, 2])), "index 2 is not from 0 to 1"),
        (lambda g, x: g.run(g.mul_mat_id(np.ones((2, 2, 2)), np.ones((1, 1, 2)), [[-1]])), "index -1"),
        (lambda g, x: g.get_rows(x, [1 << 32]), "32 bits"),
        (lambda g, x: g.im2col(x[None], 5), "larger than its padded input"),
        (lambda g, x: g.weight(np.ones((2, 32)), "Q4_0") + 1, "can only be multiplied"),
        (lambda g, x: g.weight(np.ones((2, 30)), "Q4_0"), "30 values, but Q4_0 needs whole blocks of 32"),
        (lambda g, x: g.input((0, 3)), "from 1 to"),
        (lambda g, x: g.input((1 << 30,) * 4), "too large"),
        (lambda g, x: g.run(x + 1), r"needs <Tensor \(2, 4\) F32>, from call 1 of `input`"),
        (lambda g, x: g.run(x * np.ones(4) + g.input(4), {x: np.ones((2, 4))}), r"\(4\) F32>, from call 2"),
        (lambda g, x: g.run(x, {x: np.ones(8)}), r"cannot take an array of shape \(8,\)"),
        (lambda g, x: g.run(x, {x + 1: np.ones((2, 4))}), "not an input"),
        (lambda g, x: x + Graph().input(4), "another graph"),
        (lambda g, x: x + "text", "array of numbers"),
        (lambda g, x: Graph("abacus"), "There are: cpu, cpu:scalar"),
    ],
)
def test_a_mistake_is_named(call, message):
    g = Graph()
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message) as caught:
        call(g, g.input((2, 4)))
    assert isinstance(caught.value, LlamaError)


@pytest.mark.skipif("scalar" in Graph().backend, reason="the scalar path packs nothing")
def test_a_packed_weight_says_how_to_use_its_values():
    g, values = Graph(), normal(3, 32)
    weight = g.weight(values)
    g.run(g.mul_mat(weight, normal(1, 32)))
    with pytest.raises(UnsupportedError, match=r"scale.*earlier run multiplied.*add its values"):
        g.run(weight * 2)
    assert_array_equal(g.run(g.weight(values) * 2), values * 2)


@pytest.mark.parametrize("recode", ["", "1"])
def test_an_iq3_weight_gives_its_rows_after_a_product(monkeypatch, recode):
    monkeypatch.setenv("LLAMA_CPP_RECODE", recode)
    g, blocks = Graph(), np.random.default_rng(0).integers(0, 60, (16, 110), np.uint8)
    weight = g.weight(blocks, "IQ3_S")
    g.run(g.mul_mat(weight, normal(1, 256)))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.IQ3_S)
    assert_array_equal(g.run(g.get_rows(weight, [3, 0])), expected[[3, 0]])
    with pytest.raises(UnsupportedError, match="IQ3_S can be run, but not encoded"):
        g.weight(expected, "IQ3_S")


def test_the_manuals_examples_print_what_they_say(capsys):
    page = (Path(__file__).parents[1] / "docs/graph.md").read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
        assert example.endswith(f"  # {capsys.readouterr().out}")


YARN = {"scale": 0.5, "ext_factor": 1.0, "n_ctx_orig": 8}


@pytest.mark.parametrize(
    ("rope", "factors", "message"),
    [
        (Rope(4.0), None, "n_dims"),
        (Rope(2**40), None, "n_dims"),
        (Rope(4, "10"), None, "base"),
        (Rope(4, 1, **YARN), None, "base over 1"),
        (Rope(4, **YARN | {"n_ctx_orig": 0}), None, "n_ctx_orig"),
        (Rope(4, **YARN | {"scale": 0}), None, "scale"),
        (Rope(4, **YARN), [2], "each pair"),
    ],
)
def test_a_wrong_rope_is_named(rope, factors, message):
    with pytest.raises(LlamaError, match=message):
        Graph().rope(np.ones((2, 2, 4)), rope, factors)


@pytest.mark.parametrize("given", [np.float16, np.float32])
@pytest.mark.parametrize("kind", ["F32", "BF16"])
def test_a_product_takes_a_bias_and_gives_clamped_halves(g, given, kind):
    matrix, x, bias = (
        np.round(scale * normal(*shape)) for scale, shape in ((60, (9, 64)), (60, (20, 64)), (99, (9,)))
    )
    matrix, x = matrix.clip(-255, 255), x.clip(-255, 255)  # which BF16 holds
    result = g.run(
        g.mul_mat(g.weight(matrix, kind), g.constant(x.astype(given)), bias=bias, dtype=np.float16)
    )
    expected = (x @ matrix.T + bias).clip(-65504, 65504).astype(np.float16)
    assert result.dtype == np.float16 and {-65504, 65504} <= set(expected.flat)
    assert_array_equal(result, expected)
