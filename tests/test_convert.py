"""Conversion of weights and settings, judged by transformers, the gguf package and llama.cpp."""

import codecs
import json
import subprocess
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_models import edit_json, make_llama
from llama_cpp import Model
from llama_cpp.convert import convert
from llama_cpp.errors import ModelFileError, ModelNotFoundError, UnsupportedError
from llama_cpp.sources import resolve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,  # so that pairs fall in each of the three bands
}
STYLES = {
    "llama2": {"tokenizer": "spm", "num_key_value_heads": 4, "dtype": "float16", "max_shard_size": "100KB"},
    "llama3": {
        "tokenizer": "llama3",
        "rope_parameters": LLAMA3_SCALING | {"rope_theta": 5000.0},
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
    "mistral": {"tokenizer": "spm", "model_type": "mistral", "head_dim": 32, "sliding_window": None},
    "windowed": {"tokenizer": "spm", "model_type": "mistral", "sliding_window": 48},
    "biased": {"tokenizer": "smollm", "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}},
    "ragged": {"hidden_size": 72, "intermediate_size": 50, "vocab_size": 413},
}
IDS = np.random.default_rng(0).integers(3, 400, 48).tolist()


def converted(folder, type_name="F32"):
    output = folder.parent / f"{folder.name}-{type_name}.gguf"
    convert(folder, output, type_name, progress=False)
    return output


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def reference(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def assert_logits_match(source, original, ids=IDS):
    with torch.no_grad():
        expected = reference(original)(torch.tensor([ids])).logits[0].numpy()
    with Model(source, type_k=0, type_v=0) as model:
        np.testing.assert_allclose(model.eval(ids, logits_all=True), expected, atol=1e-3, rtol=0)


def edit_tensors(folder, changes):
    stored = load_file(folder / "model.safetensors") | changes
    save_file({name: t.clone() for name, t in stored.items() if t is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("style", STYLES)
def test_f32_gives_the_logits_of_transformers(tmp_path, style):
    folder = make_llama(tmp_path / style, **STYLES[style])
    assert_logits_match(converted(folder), folder)


@pytest.mark.hub
def test_the_real_smollm2_gives_the_tokens_and_logits_of_transformers():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    messages = [{"role": "user", "content": "Name 3 rivers of Europe, s'il vous plaît."}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(text)["input_ids"]
    with Model(SMOL) as model:
        assert model.tokenize(text, special=True) == ids
        assert model.metadata["tokenizer.chat_template"] == tokenizer.chat_template
        assert model.token_to_piece(int(model.eval("The capital of France is").argmax())) == " Paris"
    assert_logits_match(f"{SMOL}:F32", SMOL, ids)


@pytest.mark.peer
@pytest.mark.parametrize("style", ["llama2", "llama3", "windowed", "biased", "linear"])
def test_llama_cpp_continues_our_file_as_transformers_does(tmp_path, peer, style):
    folder = make_llama(tmp_path / style, **STYLES[style])
    tokenizer, prompt = AutoTokenizer.from_pretrained(folder), "The capital of France is 12345 stars"
    ids = tokenizer(prompt, return_tensors="pt")
    tokens = reference(folder).generate(**ids, max_new_tokens=12, do_sample=False)[
        0, ids.input_ids.shape[1] :
    ]
    path = converted(folder)
    with Model(path, vocab_only=True) as model:  # a random model's text is not UTF-8, so compare bytes
        expected = b"".join(model.token_to_bytes(token) for token in tokens.tolist())

    assert len(expected) >= 8
    assert greedy_in_llama_cpp(peer, path, prompt, 12).startswith(expected)


@pytest.mark.peer
@pytest.mark.hub
@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_llama_cpp_agrees_on_the_real_smollm2(peer, type_name):
    # Engines round differently, so the prompt leaves no near ties.
    path, prompt = resolve(f"{SMOL}:{type_name}"), "1, 2, 3, 4, 5,"
    with Model(path) as model:
        ours = model.generate(prompt, max_tokens=6, temperature=0)
    assert ours == " 6, 7,"
    assert greedy_in_llama_cpp(peer, path, prompt, 6).decode().startswith(ours)


def greedy_in_llama_cpp(peer, path, prompt, n_tokens):
    # Not llama-completion: it prints from a thread, and on a busy machine exits before all is written.
    command = [peer("llama-simple"), "-m", path, "-n", str(n_tokens), prompt]
    output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
    return output.partition(prompt.encode())[2]


@pytest.mark.parametrize(
    ("current", "older"),
    [
        ("llama3", {"rope_theta": 5000, "rope_scaling": LLAMA3_SCALING}),
        ("linear", {"rope_scaling": {"type": "linear", "factor": 4}}),
        ("llama2", {"rope_scaling": None}),
    ],
)
def test_the_older_form_of_config_gives_the_same_file(tmp_path, current, older):
    folder = make_llama(tmp_path / "model", **STYLES[current])
    expected = converted(folder).read_bytes()
    edit_json(folder / "config.json", drop=["rope_parameters", "head_dim"], **older)
    assert converted(folder).read_bytes() == expected


def test_mistral_has_a_window_unless_its_config_denies_it(folder):
    def window(**changes):
        edit_json(folder / "config.json", max_position_embeddings=32768, **changes)
        with Model(converted(folder), vocab_only=True) as model:
            assert model.n_ctx_train == 32768
            return model.metadata.get("llama.attention.sliding_window")

    assert window(model_type="mistral") == 4096
    assert window(sliding_window=None) is None
    assert window(model_type="llama", sliding_window=16) is None


@pytest.mark.parametrize("type_name", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_tensors_are_encoded_as_the_gguf_package_encodes_them(folder, type_name):
    exact, path = tensors(converted(folder)), converted(folder, type_name)
    assert (
        gguf.GGUFReader(path).fields["general.file_type"].contents()
        == (gguf.LlamaFileType[f"MOSTLY_{type_name}"])
    )
    assert tensors(path).keys() == exact.keys()
    for name, tensor in tensors(path).items():
        kind = Type.F32 if "norm" in name else Type[type_name]
        if (name, type_name) == ("output.weight", "Q4_0"):
            kind = Type.Q8_0
        assert tensor.tensor_type == kind
        assert tensor.data.tobytes() == gguf.quants.quantize(np.array(exact[name].data), kind).tobytes()


def test_a_tied_embedding_stays_at_8_bits_and_ragged_rows_fall_back_to_f16(tmp_path):
    folder = make_llama(tmp_path / "model", tie_word_embeddings=True, intermediate_size=50)
    path = converted(folder, "Q4_0")
    types = {name: tensor.tensor_type for name, tensor in tensors(path).items()}
    assert "output.weight" not in types
    assert types["token_embd.weight"] == Type.Q8_0
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == (Type.Q4_0, Type.F16)

    rounded = reference(folder).requires_grad_(False)
    for name, matrix in rounded.named_parameters():
        if matrix.ndim == 2:
            kind = Type.Q8_0 if "embed" in name else Type.F16 if "down" in name else Type.Q4_0
            matrix.copy_(torch.tensor(gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind)))
    expected = rounded(torch.tensor([IDS])).logits[0].numpy()
    with Model(path) as model:
        error = model.eval(IDS, logits_all=True) - expected
    # What remains is the rounding of activations to 8 bits, which random weights magnify.
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(expected)


def test_a_tied_matrix_may_be_stored_under_the_outputs_name(tmp_path):
    folder = make_llama(tmp_path / "model", tie_word_embeddings=True)
    expected = converted(folder).read_bytes()
    matrix = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(folder, {"model.embed_tokens.weight": None, "lm_head.weight": matrix} | stale)
    assert converted(folder).read_bytes() == expected


@pytest.mark.parametrize("values", [1, 3000])
def test_the_size_of_a_slice_changes_nothing(tmp_path, monkeypatch, values):
    folder = make_llama(tmp_path / "model", **STYLES["biased"])
    expected = converted(folder, "Q8_0").read_bytes()
    monkeypatch.setattr("llama_cpp.convert.tensor_plan.SLICE_VALUES", values)
    assert converted(folder, "Q8_0").read_bytes() == expected


def test_memory_stays_well_below_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("llama_cpp._native.default_thread_count", lambda: 2)  # each has rows in hand
    width = 300_000
    folder = make_llama(tmp_path / "model", num_hidden_layers=1, intermediate_size=width, dtype="bfloat16")
    tracemalloc.start()
    try:
        converted(folder, "Q8_0")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < width * 64 * 4 / 2


def test_files_with_a_bom_and_crlf_read_like_clean_ones(tmp_path):
    folder = make_llama(tmp_path / "model", max_shard_size="200KB")
    expected = converted(folder).read_bytes()
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert converted(folder).read_bytes() == expected


def test_sampling_settings_are_carried_over(folder):
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.5, "min_p": 0.25, "repetition_penalty": 1.5}
    edit_json(folder / "generation_config.json", **settings)
    fields = gguf.GGUFReader(converted(folder)).fields
    found = {key: (f.contents(), f.types[0].name) for key, f in fields.items() if "sampling" in key}
    keys = gguf.Keys.General
    assert found == {
        keys.SAMPLING_TEMP: (1, "FLOAT32"),
        keys.SAMPLING_TOP_K: (20, "INT32"),
        keys.SAMPLING_TOP_P: (0.5, "FLOAT32"),
        keys.SAMPLING_MIN_P: (0.25, "FLOAT32"),
        keys.SAMPLING_PENALTY_REPEAT: (1.5, "FLOAT32"),
    }


def assert_refused(folder, error, message, type_name="F32"):
    """The failure leaves an earlier output as it was, and nothing else."""
    output = folder.parent / "out.gguf"
    output.write_text("earlier")
    with pytest.raises(error, match=message):
        convert(folder, output, type_name, progress=False)
    assert output.read_text() == "earlier"
    assert set(folder.parent.iterdir()) == {folder, output}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "mamba"}, UnsupportedError, "'mamba'.*llama, mistral"),
        ({"model_type": None}, ModelFileError, "lacks the key 'model_type'"),
        ({"hidden_act": "gelu"}, UnsupportedError, "hidden_act = 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "already quantized, with awq"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, UnsupportedError, "'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, ModelFileError, "lacks the key 'factor'"),
        ({"rope_scaling": LLAMA3_SCALING | {"high_freq_factor": 1}}, ModelFileError, "high_freq_factor"),
        ({"rope_scaling": "linear"}, ModelFileError, "an object is needed"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ({"hidden_size": "64"}, ModelFileError, "hidden_size = '64'"),
        ({"num_attention_heads": 0}, ModelFileError, "num_attention_heads = 0"),
        ({"num_hidden_layers": 10**9}, ModelFileError, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, ModelFileError, "lacks the tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, UnsupportedError, "does not use, such as 'model.layers.1"),
        ({"intermediate_size": 32}, ModelFileError, r"gate_proj.* \(96, 64\), but \(32, 64\)"),
    ],
)
def test_a_bad_config(folder, changes, error, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, error, message)


@pytest.mark.parametrize("changes", [{"top_p": 2}, {"temperature": "hot"}, {"eos_token_id": ["</s>"]}])
def test_a_bad_generation_config(folder, changes):
    edit_json(folder / "generation_config.json", **changes)
    assert_refused(folder, ModelFileError, f"generation_config.json' has {next(iter(changes))} = ")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[]", "not a JSON object"),
        ("config.json", b"[" * 100_000, "not valid JSON"),
        ("tokenizer.json", b"{}", "not a valid tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("chat_template.jinja", b"\xff\xfe", "not UTF-8"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", b"<!DOCTYPE html><html>", "not a safetensors file"),
        ("model.safetensors", b"", "incomplete"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_is_something_else(folder, name, content, message):
    (folder / name).write_bytes(content)
    assert_refused(folder, ModelFileError, f"{name}.*{message}")


@pytest.mark.parametrize("length", [5, 100, 10_000, -1])
def test_cut_safetensors_give_both_sizes(folder, length):
    content = (folder / "model.safetensors").read_bytes()[:length]
    (folder / "model.safetensors").write_bytes(content)
    assert_refused(folder, ModelFileError, f"incomplete: .* ends at byte .* has {len(content):,} bytes")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [2**40, 2**40]}, "not the size of"),
        ({"shape": [-64]}, "no valid type, shape and offsets"),
        ({"shape": 64}, "no valid type, shape and offsets"),
        ({"dtype": None}, "no valid type, shape and offsets"),
        ({"data_offsets": [256, 0]}, "no valid type, shape and offsets"),
        ({"data_offsets": [4, 260]}, "overlaps"),
        ({"data_offsets": [2**50, 2**50 + 256]}, "incomplete"),
    ],
)
def test_a_damaged_safetensors_header(folder, changes, message):
    content = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["model.norm.weight"] |= changes
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    assert_refused(folder, ModelFileError, message)


@pytest.mark.parametrize(
    ("matrix", "type_name", "error", "message"),
    [
        (None, "F32", ModelFileError, "lacks the tensor 'lm_head.weight'"),
        (torch.ones(400, 64, dtype=torch.int8), "F32", UnsupportedError, "'lm_head.weight' as I8"),
        (torch.full((400, 64), torch.nan), "Q8_0", ModelFileError, "'output.weight' include nan"),
        (torch.full((400, 64), 1e5), "F16", UnsupportedError, "F16 cannot hold"),
    ],
)
def test_a_tensor_that_cannot_be_converted(folder, matrix, type_name, error, message):
    edit_tensors(folder, {"lm_head.weight": matrix})
    assert_refused(folder, error, message, type_name)


def test_shards_must_all_be_in_the_folder(tmp_path):
    folder = make_llama(tmp_path / "model", max_shard_size="200KB")
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    assert_refused(folder, ModelNotFoundError, shard.name)
    edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": "../x.safetensors"})
    assert_refused(folder, ModelFileError, "a safetensors file of this folder")
