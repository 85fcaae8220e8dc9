"""Our quantized files beside those of llama-quantize."""

import subprocess

import gguf
import numpy as np
import pytest
from gguf import GGUFValueType as Value

from hf_models import CORPUS
from llama_cpp.gguf_file import GGUFFile
from llama_cpp.quantizing.file_types import TYPE_NAMES
from quantize_support import contents, quantized, tensors, values, write_older_imatrix, write_tensors
from tiny_models import write_llama

pytestmark = pytest.mark.peer

MIXES = [name for name in TYPE_NAMES if "_K" in name] + ["Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "MXFP4_MOE"]
LAYOUTS = {
    "grouped": {"n_layer": 33, "n_head_kv": 2},
    "tied, with narrow rows": {"n_layer": 17, "n_head_kv": 4, "width": 288, "tied": True},
    "70B": {"n_layer": 80, "n_head_kv": 1},
    "eight experts": {"n_layer": 9, "n_expert": 8},
    "four experts, some attention": {"n_layer": 16, "n_expert": 4, "attention_step": 3},
    "falcon": {"n_layer": 16, "architecture": "falcon"},
    "bert": {"n_layer": 8, "architecture": "bert", "tied": True},
}


def call(*command, folder=None):
    result = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    assert result.returncode == 0, result.stderr[-1000:]
    return result.stdout


def both(peer, source, folder, type_name, imatrix=None):
    """Our file and llama-quantize's, which have the same tensor types and size."""
    ours, theirs = quantized(source, folder / "ours.gguf", type_name, imatrix=imatrix), folder / "theirs.gguf"
    flags = ["--imatrix", imatrix.name] if imatrix else []  # it records the path, and we the name
    call(peer("llama-quantize"), *flags, source, theirs, type_name, "1", folder=imatrix and imatrix.parent)
    # The gguf package would take seconds over all these lists of tensors.
    found, expected = ({name: t.type for name, t in GGUFFile(p).tensors.items()} for p in (ours, theirs))
    assert found == expected, type_name
    assert ours.stat().st_size == theirs.stat().st_size, type_name
    return ours, theirs


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "f16.gguf"
    return write_llama(path, types=["F16"], n_embd=256, n_ff=160, n_head_kv=1)


@pytest.fixture(scope="module")
def imatrices(peer, source):
    text, paths = source.with_name("text"), [source.with_name(f"imatrix.{kind}") for kind in ("gguf", "dat")]
    text.write_text(" ".join(CORPUS), encoding="utf-8")
    for path in paths:
        flags = ["-c", "64", "-t", "1", "--no-ppl", "--output-format", path.suffix[1:]]
        call(peer("llama-imatrix"), "-m", source, "-f", text, "-o", path, *flags)
    return paths


def squared_error(source, result, imatrix):
    exact, sums = tensors(source), tensors(imatrix) if imatrix else {}
    total = 0
    for name, tensor in tensors(result).items():
        weights = sums[f"{name}.in_sum2"].data if f"{name}.in_sum2" in sums else 1
        total += (np.square(values(tensor) - values(exact[name])) * weights).sum()
    return total


@pytest.mark.parametrize(
    ("type_name", "weighted"),
    [(name, False) for name in TYPE_NAMES if name != "Q2_K_S"]  # llama-quantize refuses that
    + [
        (name, True)
        for name in (
            "Q4_0",
            "Q4_1",
            "Q5_0",
            "Q5_1",
            "Q2_K_S",
            "Q3_K_S",
            "Q4_K_S",
            "Q5_K_S",
            "Q6_K",
            "IQ4_NL",
            "IQ4_XS",
        )
    ],
)
def test_llama_cpp_runs_our_file_and_has_no_smaller_error(
    peer, source, imatrices, tmp_path, type_name, weighted
):
    imatrix = imatrices[0] if weighted else None
    ours, theirs = both(peer, source, tmp_path, type_name, imatrix)
    assert squared_error(source, ours, imatrix) <= squared_error(source, theirs, imatrix)
    assert b"the other" in call(peer("llama-simple"), "-m", ours, "-n", "1", "the other")


def test_llama_cpp_runs_our_mxfp4(peer, source, tmp_path):
    ours = quantized(source, tmp_path / "ours.gguf", "MXFP4_MOE", pure=True)
    assert b"the other" in call(peer("llama-simple"), "-m", ours, "-n", "1", "the other")


def test_both_formats_of_llama_imatrix_say_the_same(peer, source, imatrices, tmp_path):
    newer = squared_error(source, both(peer, source, tmp_path, "Q3_K_M", imatrices[0])[0], imatrices[0])
    older = squared_error(source, both(peer, source, tmp_path, "Q3_K_M", imatrices[1])[0], imatrices[0])
    assert older == pytest.approx(newer, rel=1e-4)  # the two round their means apart
    assert newer < squared_error(source, quantized(source, tmp_path / "plain", "Q3_K_M"), imatrices[0])


def test_llama_cpp_joins_our_parts(peer, source, tmp_path):
    call(peer("llama-gguf-split"), "--split-max-tensors", "12", source, tmp_path / "in")
    quantized(tmp_path / "in-00001-of-00002.gguf", tmp_path / "out.gguf", "Q5_K_M", keep_split=True)
    first = tmp_path / "out-00001-of-00002.gguf"
    call(peer("llama-simple"), "-m", first, "-n", "1", "the")
    call(peer("llama-gguf-split"), "--merge", first, tmp_path / "joined.gguf")
    assert contents(tmp_path / "joined.gguf") == contents(quantized(source, tmp_path / "whole", "Q5_K_M"))


def write_layout(
    folder, n_layer, n_head_kv=8, width=256, tied=False, n_expert=0, attention_step=1, architecture="llama"
):
    """A model that has two rows in each matrix, and an importance matrix for it."""
    matrix, experts = np.ones((2, width), np.float16), np.ones((n_expert, 2, width), np.float16)
    layer = {"ffn_down": matrix}
    if n_expert:
        layer = {"ffn_gate_inp": matrix, "ffn_down_exps": experts, "ffn_down_shexp": matrix}
    names = ["attn_qkv"] if architecture == "falcon" else ["attn_k", "attn_v"]
    attention = dict.fromkeys([*names, "attn_output"], matrix)
    arrays = {
        f"blk.{i}.{name}.weight": array
        for i in reversed(range(n_layer))
        for name, array in (layer if i % attention_step else layer | attention).items()
    }
    if architecture == "bert":
        arrays |= {"cls.weight": matrix, "cls.output.weight": matrix}
    imatrix = write_older_imatrix(
        folder / "m.dat", {name: array[..., 0, :] for name, array in arrays.items()}
    )
    others = ["token_embd", "per_layer_token_embd", "position_embd", "blk.0.ssm_conv1d", "blk.0.attn_q_norm"]
    if architecture == "bert":
        others += ["token_types", "token_embd_norm", "blk.0.layer_output_norm"]
    arrays |= {f"{name}.weight": matrix for name in others + ["output"] * (not tied)}
    counts = {
        "context_length": 8,
        "embedding_length": width,
        "block_count": n_layer,
        "attention.head_count": 8,
        "attention.head_count_kv": n_head_kv,
        "expert_count": n_expert,
        "expert_used_count": min(n_expert, 2),
    }
    keys = [(f"{architecture}.{key}", count, Value.UINT32) for key, count in counts.items()]
    for key in (gguf.Keys.Attention.LAYERNORM_EPS, gguf.Keys.Attention.LAYERNORM_RMS_EPS):
        keys.append((key.format(arch=architecture), 1e-5, Value.FLOAT32))
    return write_tensors(folder / "in.gguf", arrays, architecture, keys), imatrix


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_mixes_are_those_of_llama_quantize(peer, tmp_path, layout):
    path, imatrix = write_layout(tmp_path, **LAYOUTS[layout])
    for type_name in ("Q4_0", "IQ4_XS"):
        both(peer, path, tmp_path, type_name)
    for type_name in ["Q3_K_S", "Q4_K_M"] if layout == "70B" else MIXES:  # its rule is short, and it is large
        both(peer, path, tmp_path, type_name, imatrix)
