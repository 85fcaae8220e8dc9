"""The native GGUF reader, on good files and on the bad ones that people end up with."""

import os
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from numpy.testing import assert_array_equal

from llama_cpp import FileAccessError, LlamaError, Model, ModelFileError, UnsupportedError
from llama_cpp.gguf_file import GGUFFile
from tiny_models import finish, write_llama

HUGE = 1 << 62
PROMPT = [5, 80, 200]


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name=b"t", shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def container(keys=(), tensors=(), *, version=3, n_keys=None, n_tensors=None):
    counts = struct.pack("<IQQ", version, n_tensors or len(tensors), n_keys or len(keys))
    return b"GGUF" + counts + b"".join([*keys, *tensors]) + bytes(256)


def test_every_kind_of_value_reads_back(tmp_path):
    scalars = {
        Value.UINT8: 255, Value.INT8: -128, Value.UINT16: 65535, Value.INT16: -3, Value.UINT32: 2**32 - 1,
        Value.INT32: -7, Value.FLOAT32: 0.5, Value.BOOL: True, Value.STRING: "héllo\0",
        Value.UINT64: 2**64 - 1, Value.INT64: -(2**63), Value.FLOAT64: 0.1,
    }  # fmt: skip
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "none")
    for kind, value in scalars.items():
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, Value.ARRAY, kind)
    finish(writer)

    metadata = GGUFFile(tmp_path / "m.gguf").metadata
    for kind, value in scalars.items():
        assert (metadata[kind.name], type(metadata[kind.name])) == (value, type(value))
        assert list(metadata[f"{kind.name}s"]) == [value] * 3


def test_every_type_of_the_gguf_package_is_listed_with_its_size(tmp_path):
    # Q8_1 only ever holds activations, and the package has a wrong size for it.
    kinds = [kind for kind in Type if kind != Type.Q8_1]
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "none")
    for kind in kinds:
        writer.add_tensor(
            kind.name, np.zeros((3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), raw_dtype=kind
        )
    finish(writer)
    found = {name: (t.type, t.shape, t.n_bytes) for name, t in GGUFFile(tmp_path / "m.gguf").tensors.items()}
    sizes = gguf.GGML_QUANT_SIZES
    assert found == {kind.name: (kind, (3, 2 * sizes[kind][0]), 6 * sizes[kind][1]) for kind in kinds}


def test_version_2_another_alignment_and_no_mapping_give_the_same_logits(tmp_path, tiny_gguf):
    expected = Model(tiny_gguf).eval(PROMPT)
    data = tiny_gguf.read_bytes()
    (tmp_path / "v2.gguf").write_bytes(data[:4] + struct.pack("<I", 2) + data[8:])
    aligned = write_llama(tmp_path / "a.gguf", edit=lambda writer, _: writer.add_custom_alignment(4096))
    for model in Model(tmp_path / "v2.gguf"), Model(aligned), Model(tiny_gguf, use_mmap=False):
        assert_array_equal(model.eval(PROMPT), expected)


def test_a_file_cut_at_any_length_is_incomplete_with_both_sizes(tmp_path, tiny_gguf):
    path, data = tmp_path / "cut.gguf", tiny_gguf.read_bytes()
    path.write_bytes(data)
    header = gguf.GGUFReader(tiny_gguf).data_offset
    for size in [*range(len(data) - 1, header, -1009), *range(header, 0, -1)]:
        os.truncate(path, size)
        needed = f"{len(data):,}" if size >= header else r"[\d,]+"
        with pytest.raises(
            ModelFileError, match=f"'cut.gguf' is incomplete.* {needed} bytes.* has {size:,} bytes"
        ):
            GGUFFile(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty. Download"),
        (
            b"version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\nsize 9\r\n",
            "Git LFS pointer.*git lfs pull",
        ),
        (b"<!DOCTYPE html><html></html>", "HTML page.*Download"),
        (b"\xef\xbb\xbf\r\n  <HTML>", "HTML page"),
        (b"lmgg" + bytes(40), "old GGML format.*Download a GGUF"),
        (b"fmgg" + bytes(40), "old GGML format"),
        (b"tjgg" + bytes(40), "old GGML format"),
        (text(b'{"a": {}}'), "safetensors file.*folder"),
        (b"PK\x03\x04", "not a GGUF"),
    ],
)
def test_a_file_that_is_something_else_says_what(tmp_path, content, message):
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(ModelFileError, match=message):
        Model(tmp_path / "m.gguf")


BAD_FILES = {
    "key count": (container(n_keys=HUGE), "incomplete or damaged"),
    "tensor count": (container(n_tensors=HUGE), "incomplete or damaged"),
    "too many keys": (container(n_keys=70_000) + bytes(1 << 20), "limit is 65,536"),
    "name length": (container([struct.pack("<Q", 2**64 - 1)]), "incomplete or damaged"),
    "string length": (container([key(b"k", 8, struct.pack("<Q", HUGE))]), "incomplete or damaged"),
    "array of numbers": (container([key(b"k", 9, struct.pack("<IQ", 4, HUGE))]), "incomplete or damaged"),
    "array of strings": (container([key(b"k", 9, struct.pack("<IQ", 8, HUGE))]), "incomplete or damaged"),
    "nested array": (container([key(b"k", 9, struct.pack("<IQ", 9, 1))]), "neither numbers nor strings"),
    "same key": (container([key(b"\xff", 0, b"1")] * 2), "comes twice"),
    "alignment": (container([key(b"general.alignment", 4, bytes(4))]), "alignment is 0"),
    "dimensions": (container([], [tensor(shape=[1] * 5)]), "5 dimensions"),
    "dimension": (container([], [tensor(shape=[HUGE])]), "larger than the file"),
    "product of dimensions": (container([], [tensor(shape=[1 << 16] * 4)]), "larger than the file"),
    "shape": (container([], [tensor(shape=[1 << 30, 1 << 30, 4])]), "tensor 't' ends after"),
    "offset": (container([], [tensor(offset=2**64 - 32)]), "tensor 't' ends after"),
    "odd offset": (container([], [tensor(offset=3)]), "not aligned"),
    "overlap": (container([], [tensor(shape=[16]), tensor(b"u", offset=32)]), "overlaps"),
    "same tensor": (container([], [tensor(), tensor(offset=32)]), "comes twice"),
    "part of a block": (container([], [tensor(shape=[33], kind=8)]), "rows of 33"),
    "type": (container([], [tensor(kind=999)]), "unknown type 999"),
    "version 1": (container(version=1), "version 1"),
    "big-endian": (container(version=3 << 24), "big-endian"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_damaged_header_is_refused(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises((ModelFileError, UnsupportedError), match=message):
        GGUFFile(tmp_path / "m.gguf")


def test_a_file_overwritten_while_open_is_not_read_out_of_bounds(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(container([key(b"k", 9, struct.pack("<IQ", 8, 3) + text(b"abc") * 3)]))
    metadata = GGUFFile(path).metadata
    with path.open("r+b") as file:
        file.write(b"\x7f" * path.stat().st_size)
    assert metadata["k"] == ["\x7f" * 25, "", ""]


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(FileAccessError, match="not a regular file"):
        GGUFFile(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"blk.1.ffn_up.weight": None}, r"lacks the tensor 'blk\.1\.ffn_up\.weight'"),
        (
            {"blk.0.attn_k.weight": (np.zeros((64, 64), np.float32), Type.F32)},
            r"attn_k\.weight' has shape \(64, 64\)",
        ),
        ({"blk.0.attn_q_norm.weight": (np.ones(16, np.float32), Type.F32)}, "does not use.*attn_q_norm"),
        ({"output.weight": (np.zeros((272, 64), np.int8), Type.I8)}, r"output\.weight.*I8.*Q4_K"),
    ],
)
def test_a_wrong_tensor_fails_at_load_with_its_name(tmp_path, edit, message):
    def apply(_, tensors):
        for name, value in edit.items():
            tensors.update({name: value}) if value else tensors.pop(name)

    with pytest.raises(LlamaError, match=message):
        Model(write_llama(tmp_path / "m.gguf", edit=apply))


@pytest.fixture
def parts(tmp_path):
    write_llama(tmp_path / "m.gguf", split_max_tensors=8)
    return [tmp_path / f"m-{number:05}-of-00003.gguf" for number in (1, 2, 3)]


def test_any_part_opens_the_whole_model(parts, tiny_gguf):
    for part in parts:
        assert_array_equal(Model(part).eval(PROMPT), Model(tiny_gguf).eval(PROMPT))


@pytest.mark.parametrize(("missing", "given"), [(0, 1), (1, 0), (2, 1)])
def test_a_missing_part_is_named(parts, missing, given):
    parts[missing].unlink()
    with pytest.raises(FileNotFoundError, match=parts[missing].name):
        Model(parts[given])


def test_a_renamed_or_swapped_part_is_refused(parts, tmp_path):
    (tmp_path / "renamed.gguf").write_bytes(parts[0].read_bytes())
    with pytest.raises(ModelFileError, match="name must hold '-00001-of-00003'"):
        GGUFFile(tmp_path / "renamed.gguf")
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(ModelFileError, match="is not part 3 of 3"):
        GGUFFile(parts[0])


@pytest.mark.parametrize("use_mmap", [True, False])
def test_tensors_read_back_and_outlive_their_file(tmp_path, use_mmap):
    write_llama(tmp_path / "m.gguf", types=["F16", "Q4_0", "Q8_0"], split_max_tensors=8)
    parts = sorted(tmp_path.iterdir())
    expected = [tensor for part in parts for tensor in gguf.GGUFReader(part).tensors]
    file = GGUFFile(parts[0], use_mmap=use_mmap)
    for tensor in expected:
        assert_array_equal(file.tensor_values(tensor.name), gguf.dequantize(tensor.data, tensor.tensor_type))
    with pytest.raises(ModelFileError, match="lacks the tensor 'absent'"):
        file.tensor_bytes("absent")

    view = file.tensor_bytes(expected[-1].name)
    del file
    assert view.tobytes() == expected[-1].data.tobytes()
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
