"""LoRA and control vectors, judged by PEFT, transformers, llama.cpp and NumPy."""

import codecs
import shutil

import gguf
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

import llama_cpp
from api_support import edited_gguf, random_tokens
from hf_models import edit_json, make_llama
from llama_cpp import ArgumentError, Context, ContextParams, Model, ModelFileError, UnsupportedError
from llama_cpp.adapters import read_lora
from llama_cpp.convert import convert
from llama_cpp.gguf_file import GGUFFile
from lora_files import random_factors, write_lora
from peer_logprobs import assert_peer_agrees
from tiny_models import exact_logits, write_llama

pytestmark = pytest.mark.filterwarnings("ignore::Warning:peft")

TOKENS = random_tokens(40)
F32_CACHE = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
ENDS = ["embed_tokens", "lm_head"]
Q = "blk.0.attn_q.weight"
PEFT_Q = "base_model.model.model.layers.0.self_attn.q_proj"


def converted(folder, output, type_name="F32"):
    convert(folder, output, type_name, progress=False)
    return output


def train(base, folder, *, decoder_only=False, **config):
    """Save a PEFT adapter with random factors, and give the whole model that it is in."""
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_pretrained(base)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config)
    adapted = get_peft_model(network.model if decoder_only else network, config)
    for name, values in adapted.named_parameters():
        if "lora_" in name:
            values.data.normal_(std=0.1)
    adapted.save_pretrained(folder)
    return network, adapted


def torch_logits(network):
    with torch.no_grad():
        return network(torch.tensor([TOKENS])).logits[0].numpy()


def adapted_logits(path, *adapters):
    with Model(path, **F32_CACHE) as model:
        for adapter, scale in adapters:
            model.apply_lora_from_file(adapter, scale)
        return model.eval(TOKENS, logits_all=True)


def context_logits(context):
    context.eval(TOKENS, 0)
    return context.logits


def merged_logits(path, target, *scaled_factors):
    """NumPy's logits for the model's decoded weights plus the updates."""
    types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}

    def merge(name, stored):
        updates = (
            scale * factors[name][1] @ factors[name][0]
            for factors, scale in scaled_factors
            if name in factors
        )
        return gguf.dequantize(stored, types[name]) + sum(updates)

    return exact_logits(edited_gguf(path, target, edit_tensor=merge), TOKENS)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def base(original, tmp_path_factory):
    return converted(original, tmp_path_factory.mktemp("base") / "base.gguf")


@pytest.fixture(scope="module")
def trained(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(original, folder, target_modules=["q_proj", *ENDS])
    return folder


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "adapter")


@pytest.fixture(scope="module")
def tiny_lora(tiny_gguf, tmp_path_factory):
    return write_lora(tmp_path_factory.mktemp("lora") / "lora.gguf", random_factors(tiny_gguf))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"use_rslora": True, "r": 1},
        {"rank_pattern": {"q_proj": 7, r"^model\..+\.1\.(mlp|ffn)\.\w+_.*": 2}, "use_rslora": True},
        {"alpha_pattern": {r"layers\.\d+\.\w+\.q.*p.*o.*": 5}},
        {"alpha_pattern": {"0.self_attn.k_proj": 20, "k_proj": 1, "proj": 99}},
        {"target_modules": ["v_proj", *ENDS]},
        {"target_modules": ["k_proj"], "layers_to_transform": [1], "fan_in_fan_out": True},
        {"decoder_only": True},
    ],
    ids=str,
)
def test_a_peft_folder_gives_the_merged_models_logits(original, base, tmp_path, config, caplog):
    network, adapted = train(original, tmp_path, **config)
    edit_json(tmp_path / "adapter_config.json", fan_in_fan_out=config.get("fan_in_fan_out", False))
    adapted.merge_and_unload()
    expected = torch_logits(network)
    assert_close(adapted_logits(base, (tmp_path, 1)), expected)
    assert np.abs(adapted_logits(base) - expected).max() > 0.1
    assert "does not know" not in caplog.text


def test_a_tied_matrix_takes_one_update_for_the_lookup_and_one_for_the_head(tmp_path):
    folder = make_llama(tmp_path / "model", tie_word_embeddings=True, attention_bias=True, head_dim=32)
    path = converted(folder, tmp_path / "tied.gguf")
    for modules in (ENDS[:1], ENDS[1:], [*ENDS, "k_proj"]):
        # Not merged: that would put each update into both uses, which is not the model that was trained.
        network, _ = train(folder, tmp_path / "adapter", target_modules=modules)
        assert_close(adapted_logits(path, (tmp_path / "adapter", 1)), torch_logits(network))


def test_a_gguf_adapter_gives_the_same_as_its_peft_folder(base, trained, tmp_path):
    stored = load_file(trained / "adapter_model.safetensors")

    def pair(module, a="lora_A.weight", b="lora_B.weight"):
        return (stored[f"base_model.model.{module}.{half}"] for half in (a, b))

    a, b = pair("model.embed_tokens", "lora_embedding_A", "lora_embedding_B")
    factors = {"token_embd.weight": (b.T, a.T), "output.weight": tuple(pair("lm_head"))}
    neighbours = np.arange(64).reshape(4, 2, 8).transpose(0, 2, 1).ravel()
    for i in range(2):
        a, b = pair(f"model.layers.{i}.self_attn.q_proj")
        factors[f"blk.{i}.attn_q.weight"] = a, b[neighbours]
    path = write_lora(tmp_path / "lora.gguf", factors, alpha=6.0)
    assert_close(adapted_logits(base, (path, 1)), adapted_logits(base, (trained, 1)))
    assert read_lora(path, GGUFFile(base), 1).digest == read_lora(trained, GGUFFile(base), 1).digest


@pytest.mark.peer
def test_llama_cpp_agrees_on_a_gguf_adapter(base, peer, tmp_path):
    path = write_lora(tmp_path / "lora.gguf", random_factors(base), alpha=5.0)
    model = Model(base, **F32_CACHE)
    model.apply_lora_from_file(path, 0.5)
    assert_peer_agrees(peer, model, base, tmp_path, "--lora-scaled", f"{path}:0.5")


def test_adapters_are_scaled_and_add_up(tiny_gguf, tiny_lora, tmp_path):
    halves = {
        name: (a.astype("f2"), b.astype("f2")) for name, (a, b) in random_factors(tiny_gguf, 16, 1).items()
    }
    second = write_lora(tmp_path / "second.gguf", halves, alpha=8.0)
    exact = {name: (a.astype("f4"), b.astype("f4")) for name, (a, b) in halves.items()}
    expected = merged_logits(
        tiny_gguf, tmp_path / "merged.gguf", (random_factors(tiny_gguf), 0.7), (exact, -0.25)
    )
    assert_close(adapted_logits(tiny_gguf, (tiny_lora, 0.7), (second, -0.5)), expected)
    assert_close(adapted_logits(tiny_gguf, (tiny_lora, 0)), exact_logits(tiny_gguf, TOKENS))


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_K"])
def test_an_adapter_works_over_quantized_weights(tmp_path, type_name):
    path = write_llama(tmp_path / "model.gguf", types=[type_name], n_embd=256, n_ff=256)
    factors = random_factors(path)
    expected = merged_logits(path, tmp_path / "merged.gguf", (factors, 1))
    actual = adapted_logits(path, (write_lora(tmp_path / "lora.gguf", factors), 1))
    # Activations are rounded to 8 bits, so the measure is the error that this causes with no adapter.
    plain = exact_logits(path, TOKENS)
    rounding = (adapted_logits(path) - plain).std() / plain.std()
    assert (actual - expected).std() / expected.std() < 3 * rounding
    assert (plain - expected).std() / expected.std() > 20 * rounding


def test_a_warm_cache_does_not_outlive_a_new_adapter(tiny_gguf, tiny_lora):
    model = Model(tiny_gguf, **F32_CACHE)
    model.eval(TOKENS)
    model.embed(TOKENS)
    model.apply_lora_from_file(tiny_lora)
    cold = Model(tiny_gguf, **F32_CACHE)
    cold.apply_lora_from_file(tiny_lora)
    np.testing.assert_array_equal(model.eval(TOKENS), cold.eval(TOKENS))
    np.testing.assert_array_equal(model.embed(TOKENS), cold.embed(TOKENS))


def test_a_contexts_adapter_is_its_own_and_a_models_is_shared(tiny_gguf, tiny_lora):
    model = Model(tiny_gguf, **F32_CACHE)
    first, second = (Context(model, ContextParams(logits_all=True, **F32_CACHE)) for _ in range(2))
    plain, once, twice = (adapted_logits(tiny_gguf, (tiny_lora, scale)) for scale in range(3))
    first.apply_lora_from_file(tiny_lora)
    assert_close(context_logits(first), once)
    assert_close(context_logits(second), plain)
    assert_close(model.eval(TOKENS, logits_all=True), plain)
    model.apply_lora_from_file(tiny_lora)
    assert_close(context_logits(first), twice)
    assert_close(context_logits(second), once)


def test_a_session_belongs_to_its_adapter(tiny_gguf, tiny_lora, tmp_path):
    def context(*scales):
        context = Context(Model(tiny_gguf))
        for scale in scales:
            context.apply_lora_from_file(tiny_lora, scale)
        return context

    saver, loader = context(1), context(1)
    saver.eval(TOKENS, 0)
    saver.save_session_file(tmp_path / "session", TOKENS)
    for other in (context(), context(0.5)):
        with pytest.raises(llama_cpp.SessionFileError, match="adapter"):
            other.load_session_file(tmp_path / "session")
    loader.load_session_file(tmp_path / "session")
    for each in (saver, loader):
        each.eval([30], len(TOKENS))
    np.testing.assert_array_equal(loader.logits, saver.logits)


def test_a_refused_adapter_changes_nothing(tiny_gguf, base, tmp_path):
    model = Model(tiny_gguf)
    before = model.eval(TOKENS)
    with pytest.raises(ModelFileError, match=r"'token_embd.weight' updates a matrix of shape \(400, 64\)"):
        model.apply_lora_from_file(write_lora(tmp_path / "lora.gguf", random_factors(base)))
    np.testing.assert_array_equal(model.eval(TOKENS), before)


def test_the_digest_is_fixed_and_covers_values_and_scale(tiny_gguf, tmp_path):
    def digest(value=1, scale=1.0):
        factors = {Q: (np.full((2, 64), value, np.float32), np.ones((64, 2), np.float32))}
        return read_lora(write_lora(tmp_path / "lora.gguf", factors), GGUFFile(tiny_gguf), scale).digest

    assert digest().startswith("edcc17f2a63fe68b")  # stored sessions hold it
    assert len({digest(), digest(value=2), digest(scale=2.0)}) == 3


def test_a_folder_may_be_named_by_its_files_and_saved_with_a_bom(base, adapter, monkeypatch):
    expected = read_lora(adapter, GGUFFile(base), 1).digest
    config = adapter / "adapter_config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("HOME", str(adapter.parent))
    for path in (config, adapter / "adapter_model.safetensors", "~/adapter"):
        assert read_lora(path, GGUFFile(base), 1).digest == expected


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q8_0", "Q4_0"])
def test_a_saved_embedding_must_be_the_models_own(original, adapter, tmp_path, type_name):
    file = GGUFFile(converted(original, tmp_path / "base.gguf", type_name))
    assert "token_embd.weight" in read_lora(adapter, file, 1).factors
    stored = load_file(adapter / "adapter_model.safetensors")
    stored["base_model.model.model.embed_tokens.base_layer.weight"][-1] *= 2
    save_file(stored, adapter / "adapter_model.safetensors")
    with pytest.raises(UnsupportedError, match=r"replaces all of 'token_embd.weight'"):
        read_lora(adapter, file, 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"use_dora": True}, UnsupportedError, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, UnsupportedError, "modules_to_save"),
        ({"bias": "all"}, UnsupportedError, "trained biases"),
        ({"lora_bias": True}, UnsupportedError, "lora_bias"),
        ({"trainable_token_indices": [0]}, UnsupportedError, "trainable_token_indices"),
        ({"layer_replication": [[0, 2], [1, 2]]}, UnsupportedError, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, UnsupportedError, "aLoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, UnsupportedError, "pissa_niter_4"),
        ({"peft_type": "IA3"}, UnsupportedError, "IA3"),
        ({"r": 8}, ModelFileError, "a rank of 8, but its tensors have 4"),
        ({"lora_alpha": "16"}, ModelFileError, "lora_alpha"),
        ({"alpha_pattern": {"q_proj(": 1}}, ModelFileError, r"q_proj\("),
        ({"rank_pattern": {"((.*)*)*X": 3}}, ModelFileError, "over 10,000,000 ways"),
        ({"rank_pattern": {"(.|.?){40}X": 3}}, ModelFileError, "over 10,000,000 ways"),
        ({"rank_pattern": {"(?=(){999999999})": 3}}, ModelFileError, "over 10,000,000 ways"),
    ],
)
def test_a_config_beyond_plain_lora_is_refused_by_name(base, adapter, changes, error, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(error, match=message):
        read_lora(adapter, GGUFFile(base), 1)


def test_patterns_share_a_limit_of_time(base, adapter, monkeypatch):
    monkeypatch.setattr("llama_cpp.adapters.patterns.MAX_SECONDS", 0)
    edit_json(adapter / "adapter_config.json", alpha_pattern={".*.*X": 1})
    with pytest.raises(ModelFileError, match="take over 0 s to match"):
        read_lora(adapter, GGUFFile(base), 1)


def test_an_unknown_setting_is_logged(base, adapter, caplog):
    edit_json(adapter / "adapter_config.json", use_novelty=True)
    read_lora(adapter, GGUFFile(base), 1)
    assert "use_novelty" in caplog.text


@pytest.mark.parametrize(
    ("name", "shape", "error", "message"),
    [
        (f"{PEFT_Q}.lora_B.weight", None, ModelFileError, "lacks the matrix lora_B of '.*q_proj'"),
        (f"{PEFT_Q}.lora_B.weight", (32, 4), ModelFileError, rf"q_proj' .* \(32, 64\), but '{Q}' has"),
        (f"{PEFT_Q}.lora_B.weight", (64, 5), ModelFileError, "not matrices of one rank"),
        (f"{PEFT_Q}.lora_B.bias", (64,), UnsupportedError, "lora_B.bias"),
        (f"{PEFT_Q}.lora_magnitude_vector", (64,), UnsupportedError, "lora_magnitude_vector"),
        (f"{PEFT_Q}.base_layer.weight", (64, 64), UnsupportedError, "replaces all of .*q_proj"),
        (f"{PEFT_Q.replace('0', '2')}.lora_A.weight", (4, 64), ModelFileError, "no tensor for .*layers.2"),
        ("transformer.h.0.attn.c_attn.lora_A.weight", (4, 64), ModelFileError, "no tensor for .*c_attn"),
        ("base_model.model.lm_head.base_layer.weight", (402, 64), ModelFileError, r"shape \(402, 64\)"),
    ],
)
def test_a_peft_tensor_that_does_not_fit_is_named(base, adapter, name, shape, error, message):
    stored = load_file(adapter / "adapter_model.safetensors") | {name: shape and np.ones(shape, np.float32)}
    save_file({k: v for k, v in stored.items() if v is not None}, adapter / "adapter_model.safetensors")
    with pytest.raises(error, match=message):
        read_lora(adapter, GGUFFile(base), 1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"architecture": "qwen2"}, ModelFileError, "'qwen2', and the model's is 'llama'"),
        ({"keys": {"general.type": "model"}}, ModelFileError, "not a LoRA adapter"),
        ({"keys": {"adapter.type": "ia3"}}, UnsupportedError, "'ia3'"),
        ({"keys": {"adapter.alora.invocation_tokens": [5]}}, UnsupportedError, "aLoRA"),
        ({"alpha": float("nan")}, ModelFileError, "adapter.lora.alpha"),
        ({"tensors": {f"{Q}.lora_a": None}}, ModelFileError, f"lacks the tensor '{Q}.lora_a'"),
        ({"tensors": {f"{Q}.lora_a": None, f"{Q}.lora_b": None}}, ModelFileError, "holds no LoRA"),
        ({"tensors": {f"{Q}.lora_a": np.full((3, 64), np.inf, "f4")}}, ModelFileError, "not finite"),
        ({"tensors": {"output.bias": np.ones(4, "f4")}}, UnsupportedError, "output.bias"),
        ({"tensors": {"output_norm.weight": np.ones(64, "f4")}}, UnsupportedError, "all of 'output_norm"),
    ],
)
def test_a_bad_gguf_adapter_is_refused_by_name(tiny_gguf, tmp_path, changes, error, message):
    path = write_lora(tmp_path / "lora.gguf", {Q: random_factors(tiny_gguf)[Q]}, **changes)
    with pytest.raises(error, match=message):
        read_lora(path, GGUFFile(tiny_gguf), 1)


def test_what_is_no_adapter_is_explained(base, original, adapter):
    def refused(path, error, message, scale=1):
        with pytest.raises(error, match=message):
            read_lora(path, GGUFFile(base), scale)

    refused(adapter, ArgumentError, "overflows", scale=3e38)
    refused(adapter / "absent", FileNotFoundError, "absent' does not exist")
    refused("", FileNotFoundError, "does not exist")
    refused(original, FileNotFoundError, "lacks the file 'adapter_config.json'")
    refused(base, ModelFileError, "not a LoRA adapter")
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    refused(adapter, ModelFileError, "incomplete")
    weights.rename(adapter / "adapter_model.bin")
    refused(adapter, UnsupportedError, "pickle")


def test_control_vectors_match_hooks_in_transformers(tmp_path):
    folder = make_llama(tmp_path / "model", num_hidden_layers=4)
    network = AutoModelForCausalLM.from_pretrained(folder)
    context = Context(
        Model(converted(folder, tmp_path / "m.gguf")), ContextParams(logits_all=True, **F32_CACHE)
    )
    rows = np.random.default_rng(0).standard_normal((3, 64), np.float32)

    def steered(layers):
        hooks = [
            network.model.layers[i].register_forward_hook(lambda _, __, x, i=i: x + torch.tensor(rows[i - 1]))
            for i in layers
        ]
        logits = torch_logits(network)
        for hook in hooks:
            hook.remove()
        return logits

    # Each call replaces the last. Layer 0 has no row, and the data may end before the range does.
    for data, first, last, layers in [
        (rows, 1, 3, [1, 2, 3]),
        (rows.ravel().tolist(), 2, 2, [2]),
        (rows[:2], 0, 3, [1, 2]),
        (rows, -1, -1, [1, 2, 3]),
        (rows, 2, -1, [2, 3]),
        (rows, -1, 1, [1]),
        (rows, 3, 99, [3]),
        (None, 1, 3, []),
    ]:
        context.apply_control_vector(data, 64, first, last)
        assert_close(context_logits(context), steered(layers))


def test_a_control_vector_that_reaches_no_layer_is_refused(tmp_path):
    model = Model(write_llama(tmp_path / "m.gguf", n_layer=4))
    for n_rows, first, last, message in [
        (1, 2, 3, r"1 row\(s\).* layers 2 to 3.*np.tile\(direction, \(3, 1\)\)"),
        (0, -1, -1, "0 row"),
        (3, 3, 1, "il_start=3 to il_end=1 .* 1 to 3"),
        (4, 4, 9, "1 to 3"),
        (3, 0, 0, "1 to 3"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            Context(model).apply_control_vector(np.ones(n_rows * model.n_embd), model.n_embd, first, last)
