"""gpt-oss, Qwen 3.5 and Gemma 4 in the forms that they are published in, and what only they have."""

import functools
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hf_models import F32_CACHE, converted, edit_json, make_llama
from llama_cpp import Batch, Context, ContextParams, Model
from llama_cpp.cli import main
from llama_cpp.convert import convert
from llama_cpp.errors import ModelFileError, UnsupportedError
from peer_logprobs import assert_peer_agrees
from quantize_support import contents, quantized, tensors, types, values
from test_architectures import (
    GPT_OSS,
    IDS,
    STYLES,
    assert_gives,
    assert_lora_is_refused,
    logits_of,
    reference,
    rewritten,
)
from test_architectures import saved as saved

FAMILIES = ["gpt-oss", "qwen35", "qwen35moe", "gemma4-small", "gemma4-moe"]


@pytest.fixture
def copied(saved, tmp_path):
    return lambda style: shutil.copytree(saved(style)[0], tmp_path / "model")


def edit_weights(folder, edit, file="model.safetensors"):
    weights = edit(load_file(folder / file))
    save_file({name: each.clone().contiguous() for name, each in weights.items()}, folder / "new")
    (folder / "new").replace(folder / file)


def evaluated(path, ids=IDS, **fields):
    with Model(path, **fields) as model:
        return model.eval(ids, logits_all=True)


# The same bits


@pytest.mark.parametrize("type_name", ["F32", "MXFP4_MOE"])
@pytest.mark.parametrize("style", FAMILIES)
def test_threads_cuts_and_neighbours_change_no_bit(saved, tmp_path, style, type_name):
    path, rng = quantized(saved(style)[1], tmp_path / "m.gguf", type_name), np.random.default_rng(1)
    ids = rng.integers(3, 400, 300).tolist()  # more than one span of attention
    expected = evaluated(path, ids, n_threads=1, n_threads_batch=1)
    for n_threads, n_ubatch in [(2, 1), (3, 5), (2, 67)]:
        found = evaluated(path, ids, n_threads=n_threads, n_threads_batch=n_threads, n_ubatch=n_ubatch)
        assert_array_equal(found, expected)
    with Model(path) as model, Context(model, ContextParams(n_seq_max=4, n_threads=3)) as context:
        assert_array_equal(model.eval(ids), expected[-1])
        lengths = [0] * 4
        while lengths[2] < 200:
            batch, ours = Batch(70), {}
            for row, owner in enumerate(
                rng.choice(4, rng.choice([1, 3, 9, 70]), p=[0.1, 0.1, 0.7, 0.1]).tolist()
            ):
                batch.add(
                    ids[lengths[2]] if owner == 2 else int(rng.integers(400)), lengths[owner], [owner], True
                )
                ours |= {row: lengths[2]} if owner == 2 else {}
                lengths[owner] += 1
            context.decode(batch)
            for row, position in ours.items():
                assert_array_equal(context.logits_ith(row), expected[position])


# Checkpoints as they are published


@pytest.mark.parametrize(
    ("style", "model_type", "others"),
    [
        ("qwen35", "qwen3_5", ["model.visual.blocks.0.attn.qkv.weight", "mtp.fc.weight"]),
        ("qwen35moe", "qwen3_5_moe", ["model.visual.merger.norm.bias", "mtp.layers.0.mlp.gate.weight"]),
        (
            "gemma4-small",
            "gemma4",
            [
                "model.vision_tower.std_bias",
                "model.audio_tower.output_proj.weight",
                "model.embed_vision.embedding_projection.weight",
                "model.embed_audio.embedding_projection.weight",
                "model.language_model.layers.5.self_attn.k_proj.weight",
                "model.language_model.layers.5.self_attn.k_norm.weight",
                "model.language_model.layers.5.self_attn.v_proj.weight",
            ],
        ),
        ("gemma4-moe", "gemma4", ["model.vision_tower.std_bias"]),
    ],
)
def test_the_text_part_of_a_multimodal_checkpoint_gives_the_same_file(
    saved, copied, style, model_type, others
):
    folder = copied(style)
    stacked = reference(folder).state_dict()
    text = json.loads((folder / "config.json").read_text())
    if is_tied := text.pop("tie_word_embeddings"):
        del stacked["lm_head.weight"]
    if text.pop("per_layer_config", None):
        text |= {key: value for key, value in STYLES[style].items() if "global" in key}
    config = {"model_type": model_type, "text_config": text, "tie_word_embeddings": is_tied}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {name.replace("model.", "model.language_model.", 1): each for name, each in stacked.items()}
    edit_weights(folder, lambda _: weights | dict.fromkeys(others, torch.ones(2)))
    assert converted(folder).read_bytes() == saved(style)[1].read_bytes()


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A gpt-oss with MXFP4 experts and the older config, and the same with transformers' reading of them."""
    plain = make_llama(tmp_path_factory.mktemp("plain") / "model", **STYLES["gpt-oss"], intermediate_size=160)
    folder = shutil.copytree(plain, tmp_path_factory.mktemp("packed") / "model")
    weights, decoded, random = load_file(plain / "model.safetensors"), {}, torch.Generator().manual_seed(0)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        n, n_in, n_out = weights.pop(name).shape
        blocks = torch.randint(256, (n, n_out, n_in // 32, 16), dtype=torch.uint8, generator=random)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8, generator=random)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_weights(folder, lambda _: weights)
    edit_weights(plain, lambda old: old | decoded)
    scaling = dict(STYLES["gpt-oss"]["rope_parameters"])
    older = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    edit_json(
        folder / "config.json",
        drop=["rope_parameters"],
        quantization_config={"quant_method": "mxfp4"},
        **older,
    )
    return folder, plain


def test_packed_experts_are_carried_over_without_loss(packed, tmp_path):
    ours, exact = (tensors(converted(folder)) for folder in packed)
    assert ours.keys() == exact.keys()
    for name, tensor in ours.items():
        assert tensor.tensor_type.name == ("MXFP4" if name.endswith("_exps.weight") else "F32")
        assert_array_equal(values(tensor), values(exact[name]))
    # A quantized matrix meets its input rounded to int8, and now and then that changes a token's experts.
    errors = np.abs(evaluated(packed[0].with_suffix(".gguf"), **F32_CACHE) - logits_of(reference(packed[1])))
    assert np.median(errors) < 0.03


def test_packed_experts_keep_their_blocks_in_any_type(packed, tmp_path):
    def experts(path):
        return {name: each for name, each in contents(path).items() if "_exps" in name}

    source = converted(packed[0])
    convert(packed[0], tmp_path / "converted.gguf", "Q8_0", progress=False)
    for path in (tmp_path / "converted.gguf", quantized(source, tmp_path / "quantized.gguf", "Q8_0")):
        assert experts(path) == experts(source)
        assert types(path)["blk.0.attn_q.weight"] == "Q8_0"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: scales * 0 + 255, "include nan"),
        (torch.Tensor.float, "must be U8"),
        (lambda s: s[1:], "shape"),
    ],
)
def test_damaged_scales_are_named(packed, tmp_path, change, message):
    folder, name = (
        shutil.copytree(packed[0], tmp_path / "model"),
        "model.layers.1.mlp.experts.down_proj_scales",
    )
    edit_weights(folder, lambda weights: weights | {name: change(weights[name])})
    with pytest.raises(ModelFileError, match=f"{name}.*{message}"):
        converted(folder)


@pytest.mark.parametrize(
    ("style", "changes", "named"),
    [
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt-oss", {"rope_parameters": {"rope_type": "yarn", "beta_fast": 16}}, "beta_fast"),
        ("gpt-oss", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("qwen35", {"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4"),
        ("qwen35", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen35moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-moe", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "yarn"),
        ("gemma4-moe", {"per_layer_config": {"1": {"head_dim": 64}}}, "per_layer_config"),
        ("gemma4-moe", {"num_kv_shared_layers": 4}, "cache of another model"),
    ],
)
def test_an_option_that_would_run_wrongly_is_refused_by_name(copied, style, changes, named):
    folder = copied(style)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UnsupportedError, match=named):
        converted(folder)


# Files as llama.cpp's converter writes them


def as_published(style, weights):
    for name in [name for name in weights if "ffn_gate_exps.weight" in name and style != "gpt-oss"]:
        halves = [weights.pop(name.replace("gate", part)) for part in ("gate", "up")]
        weights[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)
    for name in list(weights):
        if "ffn_gate_inp_shexp" in name:
            weights[name] = weights[name][0]
        if (
            style == "gemma4-small"
            and name.startswith(("blk.0.", "blk.1.", "blk.2."))
            and name[6:12] in ("attn_k", "attn_v")
        ):
            weights[f"blk.{int(name[4]) + 3}{name[5:]}"] = weights[name]
        if style.startswith("qwen35") and name.startswith("blk.3."):
            weights[name.replace("blk.3.", "blk.4.")] = weights[name]
    if style.startswith("qwen35"):
        shapes = {"eh_proj": (64, 128), "enorm": 64, "hnorm": 64, "shared_head_norm": 64}
        weights |= {
            f"blk.4.nextn.{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()
        }


def as_the_other_converter_writes(source, style, path):
    absent = ["vocab_size", "keys_are_values", "yarn_whole_pairs"]
    absent += {"gpt-oss": ["window_pattern", "dimension_count"], "qwen35moe": [".feed_forward_length"]}.get(
        style, []
    )
    keys = {"block_count": 5, "nextn_predict_layers": 1} if style.startswith("qwen35") else {}
    return rewritten(source, path, absent, functools.partial(as_published, style), keys)


@pytest.mark.parametrize("style", FAMILIES)
def test_the_other_converters_keys_and_tensors_give_the_same_logits(saved, tmp_path, style):
    folder, source = saved(style)
    path = as_the_other_converter_writes(source, style, tmp_path / "theirs.gguf")
    # Such a file has gpt-oss's own YaRN.
    assert_gives(path, logits_of(reference(saved("gpt-oss-published")[0] if style == "gpt-oss" else folder)))


@pytest.mark.peer
@pytest.mark.parametrize("style", [style for style in FAMILIES if style != "gpt-oss"])
def test_llama_cpp_reads_the_other_converters_file_alike(saved, peer, tmp_path, style):
    path = as_the_other_converter_writes(saved(style)[1], style, tmp_path / "theirs.gguf")
    with Model(path, **F32_CACHE) as model:
        assert_peer_agrees(peer, model, path, tmp_path, tolerance=0.03)


@pytest.mark.peer
def test_llama_cpp_differs_on_the_yarn_of_gpt_oss_only_by_rounding_its_blend(peer, tmp_path):
    sizes = {"head_dim": 64, "max_position_embeddings": 131072}
    path = converted(make_llama(tmp_path / "model", **GPT_OSS | sizes))
    with Model(path, **F32_CACHE) as model:
        assert_peer_agrees(peer, model, path, tmp_path, tolerance=0.03)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            assert_peer_agrees(peer, model, path, tmp_path)
    with Model(path, **F32_CACHE, kv_overrides={"gpt-oss.rope.scaling.yarn_whole_pairs": True}) as model:
        assert_peer_agrees(peer, model, path, tmp_path)


def test_layer_types_of_another_length_are_counted(copied):
    folder = copied("gpt-oss")
    edit_json(folder / "config.json", layer_types=["full_attention"] * 3)
    with pytest.raises(ModelFileError, match="3 layer_types, but num_hidden_layers is 2"):
        converted(folder)


def test_info_shows_the_layers_heads_the_window_and_the_experts(saved, capsys):
    path, config = saved("gemma4-moe")[1], STYLES["gemma4-moe"]
    capsys.readouterr()
    assert main(["info", str(path)]) == 0
    rows = dict(map(str.strip, row.split("  ", 1)) for row in capsys.readouterr().out.splitlines())
    assert re.fullmatch(r"\d in \d layers?, \d in \d layers?", rows["key-value heads"])
    shown = [int(rows[label]) for label in ("sliding window", "experts", "experts used")]
    assert shown == [config[key] for key in ("sliding_window", "num_experts", "top_k_experts")]


def test_a_missing_tensor_without_a_suffix_is_named(saved, tmp_path):
    path = rewritten(saved("qwen35")[1], tmp_path / "m.gguf", edit=lambda weights: weights.pop("blk.1.ssm_a"))
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'blk\.1\.ssm_a' of shape \(6,\)"):
        Model(path)


@pytest.mark.peer
@pytest.mark.parametrize("style", FAMILIES)
def test_quantizing_chooses_llama_quantizes_types_and_llama_cpp_runs_the_result(peer, tmp_path, style):
    wide = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    source = converted(make_llama(tmp_path / "model", **STYLES[style] | wide))
    for type_name in ("Q4_K_M", "MXFP4_MOE"):
        ours, theirs = quantized(source, tmp_path / "ours.gguf", type_name), tmp_path / "theirs.gguf"
        for command in (
            ["llama-quantize", source, theirs, type_name, "1"],
            ["llama-simple", "-m", ours, "-n", "1", "a"],
        ):
            subprocess.run(
                [peer(command[0]), *command[1:]], stdin=subprocess.DEVNULL, capture_output=True, check=True
            )
        assert types(ours) == types(theirs)
        exact = evaluated(source).ravel()
        our_error, their_error = (np.abs(evaluated(path).ravel() - exact).mean() for path in (ours, theirs))
        assert our_error < 1.25 * their_error


# Other inputs


@pytest.mark.parametrize("style", FAMILIES)
def test_lora_gives_the_logits_of_peft(saved, tmp_path, style):
    folder, path = saved(style)
    torch.manual_seed(0)
    network = reference(folder)
    linear = [name for name, each in network.named_modules() if isinstance(each, torch.nn.Linear)]
    targets = "|".join(name for name in linear if name != "lm_head")
    adapted = get_peft_model(
        network, LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    )
    adapted.eval().save_pretrained(tmp_path)
    if style != "gpt-oss":  # training often adapts the vision tower too
        tower = "visual" if "qwen" in style else "vision_tower"
        unused = {
            f"base_model.model.model.{tower}.proj.lora_{half}.weight": torch.ones(2, 2) for half in "AB"
        }
        edit_weights(tmp_path, lambda weights: weights | unused, "adapter_model.safetensors")
    with Model(path, **F32_CACHE) as model:
        model.apply_lora_from_file(tmp_path)
        assert_allclose(model.eval(IDS, logits_all=True), logits_of(adapted), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("style", "module"),
    [
        ("gpt-oss", "model.layers.0.mlp.experts"),
        ("qwen35", "model.layers.0.linear_attn.conv1d"),
        ("gemma4-small", "model.embed_tokens_per_layer"),
    ],
)
def test_lora_is_refused_where_it_cannot_join(saved, tmp_path, style, module):
    assert_lora_is_refused(saved(style)[1], module, tmp_path)


def test_given_vectors_take_the_layer_inputs_of_padding(saved):
    folder, path = saved("gemma4-small")
    network, vectors = reference(folder), torch.randn(1, 20, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        rows = network.model.get_per_layer_inputs(torch.zeros(1, 20, dtype=torch.long))
        expected = network(inputs_embeds=vectors, per_layer_inputs=rows).logits[0, -1]
    with Model(path) as model, Context(model, ContextParams(**F32_CACHE)) as context:
        context.eval_embd(vectors[0].numpy(), 0)
        assert_allclose(context.logits, expected, atol=1e-3, rtol=0)
