"""RoPE scaling past the trained length, judged by transformers and llama.cpp."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import llama_cpp
from api_support import edited_gguf, random_tokens
from hf_models import edit_json
from llama_cpp import ArgumentError, Model, ModelFileError
from llama_cpp.convert import convert
from peer_logprobs import assert_peer_agrees

ORIGINAL = 64  # so that a head's eight pairs fall before, in and after the blend
TOKENS = random_tokens(3 * ORIGINAL)
F32_CACHE = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
PLAIN = {"rope_type": "default"}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL}
BETAS = {"beta_fast": 2.0, "beta_slow": 0.25}
CONFIGS = {
    "linear": LINEAR,
    "yarn": YARN,
    "attention_factor": YARN | {"attention_factor": 0.9},
    "mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
    "mscale alone": YARN | {"mscale": 2.0},
    "betas": YARN | BETAS,
    "truncate": YARN | {"truncate": False, "attention_factor": 1.3},
    "implied factor": YARN | {"factor": None},
    "implied length": {"rope_type": "yarn", "factor": 4.0},
    "shrunk": YARN | {"factor": 0.5},
    "gain alone": YARN | {"factor": 1.0, "attention_factor": 1.2},
}
AS_YARN = {"rope_scaling_type": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN, "rope_freq_scale": 0.25}


@pytest.fixture
def scaled(original, tmp_path):
    """Gives the folder of the model with these RoPE settings."""

    def scaled(settings):
        folder = shutil.copytree(original, tmp_path / "model", dirs_exist_ok=True)
        edit_json(folder / "config.json", rope_parameters={"rope_theta": 10000.0} | settings)
        return folder

    return scaled


def converted(folder):
    path = folder.parent / "model.gguf"
    convert(folder, path, "F32", progress=False)
    return path


def assert_matches(path, folder, **fields):
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]
    with Model(path, **F32_CACHE, **fields) as model:
        np.testing.assert_allclose(model.eval(TOKENS, logits_all=True), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_converted_model_matches_transformers(scaled, name):
    folder = scaled(CONFIGS[name])
    assert_matches(converted(folder), folder)


@pytest.mark.parametrize(
    ("trained", "fields", "expected"),
    [
        (PLAIN, AS_YARN | {"yarn_orig_ctx": ORIGINAL}, YARN),
        (PLAIN, AS_YARN, CONFIGS["implied length"]),
        (PLAIN, AS_YARN | {"yarn_ext_factor": 0.0}, LINEAR),
        (LINEAR, {"yarn_ext_factor": 1.0, "yarn_orig_ctx": ORIGINAL}, YARN),
        (YARN, {"yarn_beta_fast": 2.0, "yarn_beta_slow": 0.25}, YARN | BETAS),
        (YARN, {"yarn_attn_factor": 0.5}, YARN | {"attention_factor": 0.5 * (1 + 0.1 * np.log(4))}),
        (YARN, {"yarn_attn_factor": -1, "yarn_beta_fast": -1, "yarn_beta_slow": -1}, YARN),
        (YARN, {"rope_freq_scale": 0.125, "rope_freq_base": 500}, YARN | {"factor": 8, "rope_theta": 500.0}),
        (YARN, {"rope_scaling_type": llama_cpp.LLAMA_ROPE_SCALING_TYPE_LINEAR}, LINEAR),
        (YARN, {"rope_scaling_type": llama_cpp.LLAMA_ROPE_SCALING_TYPE_NONE}, PLAIN),
    ],
)
def test_params_change_a_models_scaling(scaled, trained, fields, expected):
    path = converted(scaled(trained))
    assert_matches(path, scaled(expected), **fields)


def test_a_files_own_betas_are_used(scaled, tmp_path):
    keys = {f"llama.rope.scaling.yarn_{name}": value for name, value in BETAS.items()}
    path = edited_gguf(converted(scaled(YARN)), tmp_path / "betas.gguf", keys)
    assert_matches(path, scaled(YARN | BETAS))


def test_yarn_is_stated_in_llama_cpps_keys(scaled):
    path = converted(scaled(YARN))
    keys = {k: f.contents() for k, f in gguf.GGUFReader(path).fields.items() if ".rope.scaling." in k}
    assert keys == {
        "llama.rope.scaling.type": "yarn",
        "llama.rope.scaling.factor": 4,
        "llama.rope.scaling.original_context_length": ORIGINAL,
    }
    assert Model(path).rope_freq_scale_train == 0.25


@pytest.mark.peer
@pytest.mark.parametrize("name", ["yarn", "mscale", "truncate"])
def test_llama_cpp_agrees_on_our_file(scaled, peer, tmp_path, name):
    path = converted(scaled(CONFIGS[name]))
    assert_peer_agrees(peer, Model(path, **F32_CACHE), path, tmp_path)


@pytest.mark.peer
def test_llama_cpp_agrees_on_a_partial_blend(scaled, peer, tmp_path):
    path = converted(scaled(PLAIN))
    model = Model(path, **F32_CACHE, **AS_YARN, yarn_ext_factor=0.5, yarn_orig_ctx=32, yarn_beta_fast=2)
    flags = "--rope-scaling yarn --rope-scale 4 --yarn-ext-factor 0.5 --yarn-orig-ctx 32 --yarn-beta-fast 2"
    assert_peer_agrees(peer, model, path, tmp_path, *flags.split())


@pytest.mark.parametrize(
    "settings", [{"factor": -1}, {"beta_fast": 0.5}, {"rope_theta": 1}, {"truncate": "no"}, {"mscale": "1"}]
)
def test_a_bad_config_is_refused_by_its_key(scaled, settings):
    with pytest.raises(ModelFileError, match=f"has {next(iter(settings))} = "):
        converted(scaled(YARN | settings))


@pytest.mark.parametrize("fields", [{"yarn_ext_factor": 2}, {"rope_freq_base": 1}, {"yarn_beta_fast": 0.5}])
def test_bad_params_are_refused_by_name(tiny_gguf, fields):
    with pytest.raises(ArgumentError, match=f"{next(iter(fields))} must be"):
        Model(tiny_gguf, **AS_YARN, **fields).eval(TOKENS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "field", ["rope_freq_scale", "rope_freq_base", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"]
)
def test_a_value_too_small_for_32_bits_is_refused_by_name(tiny_gguf, field):
    with pytest.raises(ArgumentError, match=f"{field} must be at least"):
        Model(tiny_gguf, **AS_YARN | {field: 1e-320})
    if field in ("rope_freq_scale", "yarn_beta_slow"):  # the two that YaRN divides by
        assert np.isfinite(Model(tiny_gguf, **AS_YARN | {field: 1.2e-38}).eval(TOKENS)).all()
