"""Files from builds with QK_K=64: how the reader tells them, and what quantizing makes of them."""

import os
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from numpy.testing import assert_array_equal

from block_formats import SMALL_LAYOUTS, add_tensor, dequantize, random_matrix
from llama_cpp import ArgumentError, Model, ModelFileError, UnsupportedError, _native, cli
from llama_cpp.fingerprint import fingerprint
from llama_cpp.gguf_file import GGUFFile
from quantize_support import contents, quantized, tensors, types, values
from tiny_models import finish, write_llama


def write(path, *specs, alignment=None, per_part=0):
    """Each tensor is a format, its rows, their length, and maybe the type that the file states for it."""
    writer, rng = gguf.GGUFWriter(path, "none", split_max_tensors=per_part), np.random.default_rng(0)
    if alignment:
        writer.add_custom_alignment(alignment)
    for i, (name, n_rows, n_cols, *stated) in enumerate(specs):
        add_tensor(writer, f"t{i}", random_matrix(rng, name, n_rows, n_cols), name, *stated)
    finish(writer)
    return writer.format_shard_names(path)[-1]


def found(path):
    return " ".join(_native.type_name(tensor.type) for tensor in GGUFFile(path).tensors.values())


# A row of Q4_K has 144 or 152 bytes, which pad alike. Four rows do not.
UNCLEAR_64, UNCLEAR_256 = ("Q4_K64", 1, 256), ("Q4_K", 1, 256)
CLEAR_64, CLEAR_256 = ("Q4_K64", 40, 256), ("Q4_K", 40, 256)
PLAIN = ("Q8_0", 3, 32)


@pytest.mark.parametrize("per_part", [0, 1], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ([UNCLEAR_64, ("Q6_K64", 1, 192), PLAIN], "Q4_K64 Q6_K64 Q8_0"),
        ([UNCLEAR_64, CLEAR_64, PLAIN], "Q4_K64 Q4_K64 Q8_0"),
        ([PLAIN, UNCLEAR_64, CLEAR_64], "Q8_0 Q4_K64 Q4_K64"),
        ([UNCLEAR_256, CLEAR_256, PLAIN], "Q4_K Q4_K Q8_0"),
        ([UNCLEAR_64, PLAIN, UNCLEAR_64], "Q4_K Q8_0 Q4_K"),
        ([("IQ4_NL", 40, 256, Type.IQ4_XS), UNCLEAR_64], "IQ4_NL Q4_K64"),
        ([("IQ4_NL", 1, 64, Type.IQ4_XS), UNCLEAR_64], "IQ4_NL Q4_K64"),
        ([("IQ4_XS", 40, 256), ("IQ2_S", 40, 256), UNCLEAR_256], "IQ4_XS IQ2_S Q4_K"),
    ],
)
def test_one_decision_holds_for_the_whole_model(tmp_path, specs, expected, per_part):
    assert found(write(tmp_path / "m.gguf", *specs, per_part=per_part)) == expected


@pytest.mark.parametrize("name", SMALL_LAYOUTS)
def test_each_format_is_told_by_its_size_and_reads_back(tmp_path, name):
    file = GGUFFile(write(tmp_path / "m.gguf", (name, 17, 256)))
    expected = dequantize(random_matrix(np.random.default_rng(0), name, 17, 256), name)
    assert_array_equal(file.tensor_values("t0"), expected)


def test_the_files_alignment_pads_the_spans(tmp_path):
    assert found(write(tmp_path / "a.gguf", UNCLEAR_64, PLAIN, alignment=8)) == "Q4_K64 Q8_0"
    assert found(write(tmp_path / "b.gguf", CLEAR_64, PLAIN, alignment=4096)) == "Q4_K Q8_0"


def test_the_end_need_not_be_padded(tmp_path):
    path = write(tmp_path / "m.gguf", ("Q4_K64", 41, 256))
    os.truncate(path, path.stat().st_size - -41 * 152 % 32)
    assert found(path) == "Q4_K64"


def test_a_files_length_does_not_overrule_its_offsets(tmp_path):
    difference = 40 * (152 - 144)
    ordinary = write(tmp_path / "a.gguf", CLEAR_256, CLEAR_256)
    os.truncate(ordinary, ordinary.stat().st_size + difference)
    assert found(ordinary) == "Q4_K Q4_K"

    small = write(tmp_path / "b.gguf", CLEAR_64, CLEAR_64)
    size = small.stat().st_size
    for cut in (1, difference, 9000):
        os.truncate(small, size - cut)
        with pytest.raises(ModelFileError, match=f"is incomplete.* {size:,} bytes.*QK_K=64"):
            GGUFFile(small)


def test_an_ordinary_file_keeps_its_ordinary_errors(tmp_path):
    path = write(tmp_path / "m.gguf", CLEAR_256, CLEAR_256)
    data = path.read_bytes()
    for content, message in [
        (data[:-1], "is incomplete.*again.$"),
        (data[:-9000], "is incomplete.*again.$"),
        (data.replace(struct.pack("<QQ", 256, 40), struct.pack("<QQ", 250, 40), 1), "Q4_K holds 256.$"),
        (data.replace(struct.pack("<IQ", 12, 5760), struct.pack("<IQ", 12, 5728)), "overlaps another.$"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match=message):
            GGUFFile(path)


@pytest.mark.parametrize("per_part", [0, 1], ids=["whole", "split"])
def test_both_sizes_in_one_model_are_refused(tmp_path, per_part):
    with pytest.raises(
        ModelFileError, match=r"'t0' has the size for blocks of 64 weights, but .*'t1' has not"
    ):
        GGUFFile(write(tmp_path / "m.gguf", CLEAR_64, CLEAR_256, PLAIN, per_part=per_part))


@pytest.mark.parametrize(
    "name", ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ2_0"]
)
def test_formats_without_a_small_layout_are_refused_by_name(tmp_path, name):
    for specs in ([(name, 40, 256), CLEAR_64, PLAIN], [("Q4_K64", 1, 64, Type[name])]):
        with pytest.raises(UnsupportedError, match=f"'t0' as {name}, but.*QK_K=64"):
            GGUFFile(write(tmp_path / "m.gguf", *specs))


def test_such_a_format_is_told_by_its_own_size(tmp_path):
    # With 64 weights, a block of IQ2_XXS had 18 bytes.
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "none")
    writer.add_tensor("t", np.zeros((40, 4 * 18), np.int8), (40, 256), Type.IQ2_XXS)
    finish(writer)
    with pytest.raises(UnsupportedError, match="'t' as IQ2_XXS"):
        GGUFFile(tmp_path / "m.gguf")


def test_the_engines_own_numbers_mean_nothing_in_a_file(tmp_path):
    for number in set(_native.supported_types()) - set(Type):
        with pytest.raises(UnsupportedError, match=f"unknown type {number}.*Q4_K, ") as raised:
            GGUFFile(write(tmp_path / "m.gguf", (*CLEAR_64, number)))
        assert "K64" not in str(raised.value)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "m.gguf"
    return write_llama(path, types=SMALL_LAYOUTS, n_embd=256, n_ff=192, n_layer=1)


def test_info_tells_of_the_blocks(model, capsys):
    assert cli.main(["info", str(model), "--tensors"]) == 0
    printed = capsys.readouterr().out
    assert "64 weights (QK_K=64)" in printed
    assert "Q5_K64" in printed


def test_a_copy_is_the_same_file(model, tmp_path):
    copy = quantized(model, tmp_path / "copy.gguf", "F16", only_copy=True)
    assert copy.read_bytes() == model.read_bytes()
    assert fingerprint(GGUFFile(copy)) == fingerprint(GGUFFile(model))


def test_a_copy_that_would_be_misread_holds_floats(tmp_path):
    source = write(tmp_path / "m.gguf", ("IQ4_NL", 40, 256, Type.IQ4_XS), UNCLEAR_64)
    copy = quantized(source, tmp_path / "copy.gguf", "F16", only_copy=True)
    assert types(copy) == {"t0": "IQ4_NL", "t1": "F32"}
    for name, tensor in tensors(copy).items():
        assert_array_equal(values(tensor), GGUFFile(source).tensor_values(name))


def test_requantizing_leaves_no_small_block(model, tmp_path):
    out = tmp_path / "out.gguf"
    with pytest.raises(ArgumentError, match=r"is Q2_K64.*allow_requantize"):
        quantized(model, out, "Q2_K")
    floats = quantized(model, tmp_path / "floats.gguf", "F32", allow_requantize=True)
    fields = {"allow_requantize": True, "quantize_output_tensor": False}
    assert contents(quantized(model, out, "Q4_K_M", **fields)) == contents(
        quantized(floats, tmp_path / "expected.gguf", "Q4_K_M", **fields)
    )
    with Model(model) as before, Model(out) as after:
        assert np.corrcoef(before.eval("the other"), after.eval("the other"))[0, 1] > 0.95


def test_a_vector_of_small_blocks_is_decoded_too(tmp_path):
    writer, data = (
        gguf.GGUFWriter(tmp_path / "m.gguf", "none"),
        random_matrix(np.random.default_rng(0), "Q6_K64", 1, 64)[0],
    )
    add_tensor(writer, "a.bias", data, "Q6_K64")
    finish(writer)
    result = tensors(quantized(tmp_path / "m.gguf", tmp_path / "out.gguf", "Q8_0"))
    assert_array_equal(result["a.bias"].data, dequantize(data, "Q6_K64"))
