"""`model_quantize` and the command, judged by the gguf package."""

import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from dataclasses import asdict

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from block_formats import BLOCK_TYPES, SMALL_LAYOUTS, add_tensor, random_matrix
from hf_models import make_llama
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    FileAccessError,
    Model,
    ModelFileError,
    ModelNotFoundError,
    ModelQuantizeParams,
    UnsupportedError,
    cli,
    constants,
    model_quantize,
)
from llama_cpp.description import describe
from llama_cpp.gguf_file import GGUFFile
from llama_cpp.sources import convert_source, resolve
from quantize_support import contents, quantized, tensors, types, values, write_older_imatrix, write_tensors
from tiny_models import finish, write_llama

SIZES = {"types": ["F16"], "n_embd": 256, "n_ff": 96}
UP, EXPERTS = "blk.0.ffn_up.weight", "blk.0.ffn_up_exps.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("source") / "f16.gguf", **SIZES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_the_params_are_the_gems_and_are_checked():
    assert list(asdict(ModelQuantizeParams()).items()) == [
        ("n_thread", 0),
        ("ftype", constants.LLAMA_FTYPE_MOSTLY_Q5_1),
        ("allow_requantize", False),
        ("quantize_output_tensor", True),
        ("only_copy", False),
        ("pure", False),
        ("keep_split", False),
        ("imatrix", None),
    ]
    with pytest.raises(UnsupportedError, match=r"LLAMA_FTYPE_MOSTLY_IQ3_S.*run, but not written.*Q4_K_M"):
        ModelQuantizeParams().ftype = constants.LLAMA_FTYPE_MOSTLY_IQ3_S
    for fields in ({"ftype": 2.0}, {"n_threads": 1}, {"imatrix": 3}, {"pure": "no"}):
        with pytest.raises(ArgumentTypeError, match=next(iter(fields))):
            ModelQuantizeParams(**fields)


def assert_no_worse_than_the_gguf_package(tensor, exact):
    plain = gguf.dequantize(gguf.quantize(exact.astype(np.float32), tensor.tensor_type), tensor.tensor_type)
    assert np.linalg.norm(values(tensor) - exact) <= np.linalg.norm(plain - exact)


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_a_pure_file_has_one_type_and_nothing_is_printed(source, out, capfd, type_name):
    before = tensors(source)
    for name, tensor in tensors(quantized(source, out, type_name, pure=True)).items():
        assert tensor.tensor_type == (Type.F32 if "norm" in name else Type[type_name])
        assert_no_worse_than_the_gguf_package(tensor, values(before.pop(name)))
    assert not before
    assert capfd.readouterr() == ("", "")


def test_a_mix_has_fallbacks_and_runs(source, out):
    found = types(quantized(source, out, "Q4_K_M"))
    expected = {"token_embd": "Q4_K", "output": "Q6_K", "blk.0.attn_v": "Q4_K", "blk.1.attn_v": "Q6_K"}
    expected |= {"blk.0.ffn_down": "Q5_0", "blk.1.ffn_down": "Q8_0", "output_norm": "F32"}
    assert {name: found[f"{name}.weight"] for name in expected} == expected
    with Model(source) as exact, Model(out) as rounded:
        assert rounded.desc.endswith("Q4_K_M")
        assert np.corrcoef(exact.eval("the other"), rounded.eval("the other"))[0, 1] > 0.95


@pytest.mark.parametrize("pure", [False, True])
def test_tensors_of_any_shape(tmp_path, out, pure):
    arrays = {
        "ragged.weight": noise(3, 50),
        "narrow.weight": noise(3, 32),
        "four.weight": noise(2, 3, 2, 256),
        "row.weight": noise(1, 256),
        "matrix.bias": noise(2, 256).astype(np.float16),
        "ids": np.arange(7, dtype=np.int32),
    }
    quantized(write_tensors(tmp_path / "in.gguf", arrays), out, "Q6_K", pure=pure)
    assert list(types(out).values()) == ["F16", "Q8_0", "Q6_K", "F32", "F16", "I32"]
    for name, tensor in tensors(out).items():
        found = tensor.data if name == "ids" else values(tensor)
        np.testing.assert_allclose(found, arrays[name], atol=0.1)


def test_threads_and_the_size_of_a_job_change_nothing(source, out, monkeypatch):
    expected = quantized(source, out, "Q3_K_M", n_thread=1).read_bytes()
    monkeypatch.setattr("llama_cpp.quantizing.tensors.CHUNK_VALUES", 5000)
    monkeypatch.setattr("llama_cpp.quantizing.recoding._COPY_BYTES", 100)
    assert quantized(source, out, "Q3_K_M", n_thread=5).read_bytes() == expected


def test_every_key_keeps_its_type_and_bytes(tmp_path, out):
    writer = gguf.GGUFWriter(tmp_path / "in.gguf", "unheard")
    writer.add_custom_alignment(256)
    for kind in set(Value) - {Value.ARRAY}:
        value = b"not UTF-8 \xff\0" if kind == Value.STRING else 1
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, Value.ARRAY, kind)
    writer.add_tensor("a.weight", noise(3, 32))
    writer.add_tensor("b.bias", noise(5))
    finish(writer)

    def keys(path):
        fields = gguf.GGUFReader(path).fields
        return {key: b"".join(map(bytes, f.parts)) for key, f in fields.items() if key != "GGUF.kv_count"}

    before, after = keys(tmp_path / "in.gguf"), keys(quantized(tmp_path / "in.gguf", out, "Q8_0"))
    assert list(after.items())[:-2] == list(before.items())
    assert list(after)[-2:] == ["general.file_type", "general.quantization_version"]
    np.testing.assert_array_equal(tensors(out)["b.bias"].data, noise(5))


def test_only_copy_gives_the_same_file(source, out):
    assert quantized(source, out, "Q2_K", only_copy=True).read_bytes() == source.read_bytes()


def test_the_output_tensor_can_be_left_alone(source, out):
    quantized(source, out, "Q4_0", quantize_output_tensor=False)
    assert contents(out)["output.weight"] == contents(source)["output.weight"]
    assert types(out)["token_embd.weight"] == "Q4_0"


def test_requantizing_must_be_allowed(source, tmp_path, out):
    eight = quantized(source, tmp_path / "eight.gguf", "Q8_0")
    with pytest.raises(ArgumentError, match=r"'token_embd\.weight' is Q8_0.*allow_requantize"):
        quantized(eight, out, "Q4_0")
    quantized(eight, out, "Q4_0", allow_requantize=True)
    assert types(out)[UP] == "Q4_0"
    assert_no_worse_than_the_gguf_package(tensors(out)[UP], values(tensors(eight)[UP]))
    assert contents(quantized(eight, out, "Q8_0")) == contents(eight)


def test_every_format_can_be_requantized(tmp_path, out):
    writer, rng = gguf.GGUFWriter(tmp_path / "in.gguf", "unheard"), np.random.default_rng(0)
    for name in BLOCK_TYPES:
        if name not in SMALL_LAYOUTS:
            add_tensor(writer, f"{name}.weight", random_matrix(rng, name, 3, 256), name)
    finish(writer)
    after = tensors(quantized(tmp_path / "in.gguf", out, "Q8_0", allow_requantize=True))
    for name, tensor in tensors(tmp_path / "in.gguf").items():
        assert after[name].tensor_type == Type.Q8_0
        assert np.linalg.norm(values(after[name]) - values(tensor)) < 0.01 * np.linalg.norm(values(tensor))


def test_mxfp4_is_for_experts_unless_pure(source, experts, out, caplog):
    assert types(quantized(experts, out, "MXFP4_MOE")) == {EXPERTS: "MXFP4"}
    assert describe(GGUFFile(out)).endswith(" MXFP4_MOE")
    assert set(types(quantized(source, out, "MXFP4_MOE", pure=True)).values()) == {"MXFP4", "F32"}
    assert not caplog.text
    assert set(types(quantized(source, out, "MXFP4_MOE")).values()) == {"Q8_0", "F32"}
    assert "becomes Q8_0" in caplog.text
    assert describe(GGUFFile(out)).endswith(" Q8_0")


def test_a_split_model_is_joined_or_kept_split(source, tmp_path, out):
    write_llama(tmp_path / "in.gguf", split_max_tensors=8, **SIZES)
    parts = sorted(tmp_path.iterdir())
    whole = quantized(source, tmp_path / "whole.gguf", "Q4_K_S", keep_split=True)
    assert quantized(parts[1], out, "Q4_K_S").read_bytes() == whole.read_bytes()

    quantized(parts[2], tmp_path / "kept.gguf", "Q4_K_S", keep_split=True)
    kept = sorted(tmp_path.glob("kept*"))
    assert [path.name for path in kept] == [f"kept-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert [list(tensors(path)) for path in kept] == [list(tensors(path)) for path in parts]
    assert contents(*kept) == contents(whole)
    with Model(kept[0]) as split, Model(whole) as joined:
        np.testing.assert_array_equal(split.eval("the"), joined.eval("the"))

    for output, keep_split in ((tmp_path / "in.gguf", True), (parts[0], True), (parts[2], False)):
        with pytest.raises(FileAccessError, match="one of the input files"):
            quantized(parts[0], output, "Q4_0", keep_split=keep_split)


def test_bad_paths_are_refused(source, tmp_path, out):
    (tmp_path / "link").symlink_to(source)
    for paths, error, message in [
        ((source, source), FileAccessError, "one of the input files"),
        ((source, tmp_path / "link"), FileAccessError, "one of the input files"),
        ((source, tmp_path), FileAccessError, "not a regular file"),
        ((source, tmp_path / "no" / "out"), FileAccessError, "does not exist"),
        ((source, f"{tmp_path}/new/"), FileAccessError, "names a folder"),
        ((source, f"{tmp_path}/new/."), FileAccessError, "names a folder"),
        ((tmp_path / "absent", out), ModelNotFoundError, "absent"),
        ((tmp_path, out), ModelFileError, "llama-cpp convert"),
        ((source, None), ArgumentTypeError, "output_path"),
        ((source, out, {"ftype": 2}), ArgumentTypeError, "ModelQuantizeParams"),
    ]:
        with pytest.raises(error, match=message):
            model_quantize(*paths)
    assert list(tmp_path.iterdir()) == [tmp_path / "link"]


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.nan, ModelFileError, "'b.weight' include nan"),
        (-np.inf, ModelFileError, "'b.weight' include inf"),
        (-1e9, UnsupportedError, "'b.weight', which Q4_K cannot hold"),
    ],
)
def test_a_bad_weight_is_named_and_an_earlier_output_stays(tmp_path, out, value, error, message):
    bad = noise(4, 256)
    bad[3, 7] = value
    path = write_tensors(tmp_path / "in.gguf", {"a.weight": noise(4, 256), "b.weight": bad})
    out.write_text("earlier")
    with pytest.raises(error, match=message):
        quantized(path, out, "Q4_K_S")
    assert out.read_text() == "earlier"
    assert set(tmp_path.iterdir()) == {path, out}


def test_progress_counts_up_to_the_tensors_bytes(source, out):
    calls = []
    model_quantize(str(source), str(out), progress=lambda *call: calls.append(call))
    total = sum(tensor.n_bytes for tensor in tensors(out).values())
    assert calls == sorted(set(calls))
    assert (calls[0], calls[-1]) == ((0, total), (total, total))


def test_ctrl_c_leaves_no_file_and_no_thread(source, out):
    def interrupt(done, total):
        if done > total / 2:
            signal.raise_signal(signal.SIGINT)

    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        model_quantize(source, out, progress=interrupt)
    assert not list(out.parent.iterdir())
    assert set(threading.enumerate()) <= threads


def test_an_input_that_shrinks_is_an_error(tmp_path, out):
    path = write_tensors(tmp_path / "in.gguf", {"a.weight": noise(64, 256)})
    with pytest.raises(ModelFileError, match="cut short"):
        model_quantize(path, out, progress=lambda *_: os.truncate(path, 5000))


@pytest.mark.parametrize("type_name", ["F16", "Q8_0"])
def test_memory_stays_well_below_one_tensor(tmp_path, out, type_name):
    matrix = np.ones((20_000, 1024), np.float16)
    path = write_tensors(tmp_path / "in.gguf", {"a.weight": matrix})
    tracemalloc.start()
    try:
        quantized(path, out, type_name, n_thread=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < matrix.nbytes / 3


def test_quantizing_imports_no_slow_library(source, out):
    code = "import sys, llama_cpp; llama_cpp.model_quantize(*sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, source, out], text=True).split()
    assert not {"gguf", "tqdm", "tokenizers", "huggingface_hub"} & set(modules)


@pytest.fixture
def experts(tmp_path):
    return write_tensors(tmp_path / "experts.gguf", {EXPERTS: noise(3, 40, 256)})


def test_each_expert_follows_its_own_importances_in_both_formats(experts, tmp_path, out):
    means = np.ones((3, 256), np.float32)
    means[0, 0::16] = means[1, 1::16] = 1024
    counts = np.array([[2], [8], [0]], np.float32)  # no token met the last
    newer = write_tensors(
        tmp_path / "m.gguf", {f"{EXPERTS}.in_sum2": means * counts, f"{EXPERTS}.counts": counts}
    )
    older = write_older_imatrix(tmp_path / "m.dat", {EXPERTS: means})
    expected = contents(quantized(experts, out, "Q3_K_S", imatrix=newer))
    assert gguf.GGUFReader(out).fields["quantize.imatrix.file"].contents() == "m.gguf"
    assert contents(quantized(experts, out, "Q3_K_S", imatrix=str(older))) == expected

    errors = np.square(values(tensors(out)[EXPERTS]) - noise(3, 40, 256)).reshape(3, -1, 16).mean(axis=1)
    assert errors[0, 0] < errors[0, 1] / 2
    assert errors[1, 1] < errors[1, 0] / 2
    assert errors[2].min() > errors[2].max() / 2


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({EXPERTS: np.ones(256)}, f"256 values for '{EXPERTS}', which needs 768"),
        ({UP: np.ones(256)}, f"no tensor '{UP}'"),
        ({EXPERTS: np.full(768, np.nan)}, f"'{EXPERTS}' are negative or not finite"),
        ({EXPERTS: -np.ones(768)}, f"'{EXPERTS}' are negative or not finite"),
        ({}, "no entries"),
    ],
)
def test_an_importance_matrix_that_does_not_fit(experts, tmp_path, out, columns, message):
    with pytest.raises(ModelFileError, match=message):
        quantized(experts, out, "Q4_0", imatrix=write_older_imatrix(tmp_path / "m.dat", columns))
    assert not out.exists()


def test_a_file_that_is_no_importance_matrix(experts, tmp_path, out):
    path = write_older_imatrix(tmp_path / "m.dat", {EXPERTS: np.ones(768)})
    whole = path.read_bytes()
    for content in (
        b"",
        whole[:6],
        whole[:-1],
        b"Some calibration text.\n" * 9,
        b"\xff" * 64,
        experts.read_bytes(),
    ):
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match=r"m\.dat' is not an importance matrix"):
            quantized(experts, out, "Q4_0", imatrix=path)
    with pytest.raises(ModelNotFoundError, match="absent"):
        quantized(experts, out, "Q4_0", imatrix=tmp_path / "absent")


def test_tensors_without_importances_are_told_of(source, tmp_path, out, caplog):
    quantized(source, out, "Q4_0", imatrix=write_older_imatrix(tmp_path / "m.dat", {UP: np.ones(256)}))
    assert "no entry for 13 tensor(s), such as 'blk.0.attn_q.weight'" in caplog.text


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    return make_llama(
        tmp_path_factory.mktemp("wide"), hidden_size=256, num_key_value_heads=1, dtype="float16"
    )


@pytest.mark.parametrize(
    ("spelling", "type_name"),
    [
        ("q4_k", "Q4_K_M"),
        ("Q2_K_S", "Q2_K_S"),
        ("Q5_1", "Q5_1"),
        ("iq4_xs", "IQ4_XS"),
        ("mxfp4", "MXFP4_MOE"),
    ],
)
def test_converting_equals_quantizing(wide_folder, tmp_path, out, spelling, type_name):
    convert_source(wide_folder, tmp_path / "f32.gguf", "F32")
    direct = resolve(f"{wide_folder}:{spelling}", cache_dir=tmp_path)
    assert direct.name.endswith(f"-{type_name}.gguf")
    assert direct.read_bytes() == quantized(tmp_path / "f32.gguf", out, type_name).read_bytes()


def test_a_conversion_to_q4_0_keeps_an_output_of_8_bits(wide_folder, out):
    convert_source(wide_folder, out, "Q4_0")
    assert types(out)["output.weight"] == "Q8_0"


def test_the_command(source, wide_folder, tmp_path, out, capsys):
    def run(*args):
        return cli.main(["quantize", *map(str, args)]), *capsys.readouterr()

    imatrix = write_older_imatrix(tmp_path / "m.dat", {UP: np.arange(256)})
    status, printed, notes = run(source, out, "q3_k", "--pure", "--leave-output-tensor", "--imatrix", imatrix)
    assert (status, printed) == (0, f"{out}\n")
    assert "to Q3_K_M" in notes and "100%" in notes
    fields = {"pure": True, "quantize_output_tensor": False, "imatrix": imatrix}
    assert out.read_bytes() == quantized(source, tmp_path / "api.gguf", "Q3_K_M", **fields).read_bytes()

    again = tmp_path / "again.gguf"
    assert run(out, again, "copy", "-q") == (0, f"{again}\n", "")
    assert again.read_bytes() == out.read_bytes()
    assert run(out, again, "Q2_K", "--allow-requantize", "-t", 1, "-q")[0] == 0
    for type_name, message in (("Q2_K", "--allow-requantize"), ("IQ3_S", "can be run, but not written")):
        status, _, notes = run(out, again, type_name)
        assert (status, notes.count("\n")) == (1, 1)
        assert message in notes

    assert run(wide_folder, out, "Q6_K", "--cache-dir", tmp_path)[0] == 0
    assert types(out)[UP] == "Q6_K"
