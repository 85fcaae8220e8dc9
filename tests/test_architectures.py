"""Each decoder, converted from a small random model, against transformers and llama.cpp."""

import functools
import shutil

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from hf_models import CORPUS, F32_CACHE, converted, edit_json, make_llama, randomize
from llama_cpp import Batch, Context, ContextParams, Model
from llama_cpp.errors import ContextFullError, ModelFileError, SessionFileError, UnsupportedError
from peer_logprobs import TOLERANCE, assert_peer_agrees
from tiny_models import finish

LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 48, "sliding_window": 12}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
GEMMA3 = GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE}
QWEN_MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
PHI3 = {"model_type": "phi3", "pad_token_id": 0}
ALIBI = {
    "hidden_size": 96,
    "num_attention_heads": 6,
}  # slopes are irregular unless the heads are a power of 2
QWEN35 = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 1000.0}
GPT_OSS = {
    "model_type": "gpt_oss",
    "head_dim": 32,
    "sliding_window": 12,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 12,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_size_per_layer_input": 0,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
IN_BOTH = {
    "gpt-oss": GPT_OSS | {"rope_parameters": YARN},
    "gemma4-small": GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "vocab_size": 400,
        "vocab_size_per_layer_input": 400,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 4.0,
    },
    "gemma4-moe": GEMMA4_LARGE
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    "qwen35": QWEN35 | {"tie_word_embeddings": True},
    "qwen35moe": QWEN35
    | QWEN_MOE
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3moe": QWEN_MOE | {"norm_topk_prob": True, "head_dim": 32},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3": GEMMA3 | {"model_type": "gemma3_text"},
    "phi3": PHI3,
    "phi3-long": PHI3 | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
    "gpt2": {"model_type": "gpt2"},
    "bloom": ALIBI | {"model_type": "bloom"},
    "mpt": ALIBI | {"model_type": "mpt", "attn_config": {"clip_qkv": 2.0}},
    "falcon-7b": {"model_type": "falcon"},
    "falcon-40b": {"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 2},
}
# llama.cpp has no window in these, always normalizes the experts' shares, and has no biases in Falcon. It
# widens gpt-oss's YaRN to whole pairs, and takes Qwen 3.5's layers only in their usual order and sizes.
STYLES = IN_BOTH | {
    "mistral-window": {"model_type": "mistral", "sliding_window": 12},
    "phi3-window": PHI3 | {"sliding_window": 12},
    "qwen2-window": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 12,
        "max_window_layers": 1,
    },
    "gpt-oss-published": GPT_OSS | {"rope_parameters": YARN | {"truncate": False}},
    "gemma4-unified": GEMMA4_LARGE | {"model_type": "gemma4_unified_text"},
    "qwen35-irregular": QWEN35
    | {
        "layer_types": ["full_attention", "linear_attention", "linear_attention", "full_attention"],
        "linear_value_head_dim": 16,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
    },
    "qwen3moe-plain-shares": QWEN_MOE,
    "falcon-biased": {"model_type": "falcon", "multi_query": False, "bias": True},
}
IDS = np.random.default_rng(0).integers(3, 400, 80).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(style):
        folder = make_llama(tmp_path_factory.mktemp("saved") / "model", **STYLES[style])
        return folder, converted(folder)

    return make


def reference(source):
    # The other kinds of attention leave out Gemma 2's soft cap.
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")


def logits_of(network, ids=IDS):
    with torch.no_grad():
        return network(input_ids=torch.tensor([ids])).logits[0].numpy()


def assert_gives(path, expected, ids=IDS, **fields):
    with Model(path, **F32_CACHE, **fields) as model:
        assert_allclose(model.eval(ids, logits_all=True), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("style", STYLES)
def test_logits_are_those_of_transformers_in_a_prompt_and_token_by_token(saved, style):
    folder, path = saved(style)
    with Model(path, **F32_CACHE) as model, Context(model, ContextParams(**F32_CACHE)) as context:
        at_once = model.eval(IDS, logits_all=True)
        assert_allclose(at_once, logits_of(reference(folder)), atol=1e-3, rtol=0)
        for position, token in enumerate(IDS):
            context.eval([token], position)
            assert_array_equal(context.logits, at_once[position])


@pytest.mark.peer
@pytest.mark.parametrize("style", IN_BOTH)
def test_llama_cpp_agrees_on_our_file(saved, peer, tmp_path, style):
    # Its GELU is a table of F16 values, and always of the tanh form.
    tolerance = 0.03 if style.startswith(("gemma", "gpt2", "bloom", "mpt", "falcon")) else TOLERANCE
    with Model(saved(style)[1], **F32_CACHE) as model:
        assert_peer_agrees(peer, model, saved(style)[1], tmp_path, tolerance=tolerance)


def rewritten(source, target, drop=(), edit=lambda tensors: None, counts=None):
    """A copy without the keys that end in `drop`, whose dict of tensors `edit` has changed.

    `counts` are new integer keys, without the architecture's prefix.
    """
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and not name.endswith(("general.architecture", *drop)):
            writer.add_key_value(name, field.contents(), *field.types)
    for key, count in (counts or {}).items():
        writer.add_uint32(f"{writer.arch}.{key}", count)
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    edit(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish(writer)
    return target


def quieten_gemma(tensors):
    """Or so deep a model would magnify llama.cpp's rounding."""
    for name in tensors:
        if "post_" in name:
            tensors[name] *= 0.1


def add_mpts_options(tensors):
    random = np.random.default_rng(0)
    tensors["position_embd.weight"] = random.normal(0, 0.2, (2048, 96)).astype(np.float32)
    for name in (f"blk.{i}.attn_{part}" for i in range(2) for part in ("qkv", "output")):
        tensors[f"{name}.bias"] = random.normal(0, 0.2, len(tensors[f"{name}.weight"])).astype(np.float32)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("style", "changes", "edit"),
    [
        ("gemma2", {"num_hidden_layers": 46}, quieten_gemma),  # the depths of the 27B models
        ("gemma3", {"num_hidden_layers": 62}, quieten_gemma),
        ("mpt", {}, add_mpts_options),
    ],
    ids=["gemma2", "gemma3", "mpt"],
)
def test_absent_keys_and_optional_tensors_mean_what_they_do_in_llama_cpp(
    peer, tmp_path, style, changes, edit
):
    ours = converted(make_llama(tmp_path / "model", **STYLES[style] | changes))
    absent = [
        "window_pattern",
        "freq_base_swa",
        "softcapping",
        "dimension_count",
        "vocab_size",
        "query_scale",
    ]
    path = rewritten(ours, tmp_path / "theirs.gguf", absent, edit)
    with Model(path, **F32_CACHE) as model:
        assert_peer_agrees(peer, model, path, tmp_path, tolerance=0.03)


def test_the_gate_and_up_matrices_of_experts_may_be_one_tensor(saved, tmp_path):
    def join(tensors):
        for i in range(2):
            halves = [tensors.pop(f"blk.{i}.ffn_{part}_exps.weight") for part in ("gate", "up")]
            tensors[f"blk.{i}.ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1)

    folder, path = saved("qwen3moe")
    assert_gives(rewritten(path, tmp_path / "joined.gguf", edit=join), logits_of(reference(folder)))


def test_a_tensor_for_each_expert_is_refused_with_the_way_out(saved, tmp_path):
    def unstack(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            tensors |= {name.replace("_exps", f".{i}"): each for i, each in enumerate(tensors.pop(name))}

    with pytest.raises(UnsupportedError, match=r"for each expert.*newer GGUF"):
        Model(rewritten(saved("mixtral")[1], tmp_path / "older.gguf", edit=unstack))


def split_off_scales(tensors):
    """The same model, as an NVFP4 file states it."""
    random = np.random.default_rng(0)
    for name, values in list(tensors.items()):
        if name.startswith("blk.") and values.ndim > 1 and "gate_inp" not in name:
            scales = random.uniform(0.2, 5, values.shape[:-2] or 1).astype(np.float32)
            tensors[name] = (values / scales[:, None, None]).reshape(values.shape)
            tensors[name.replace("weight", "scale")] = scales
            tensors[name.replace("weight", "input_scale")] = 3 * scales


@pytest.mark.parametrize("style", ["qwen2", "qwen3moe", "phi3"])
def test_a_matrix_may_have_a_scale_of_its_own(saved, tmp_path, style):
    def edit(tensors):
        split_off_scales(tensors)
        for name in ("token_embd", "output"):
            tensors[f"{name}.weight"] /= 4
            tensors[f"{name}.scale"] = np.float32([4])

    folder, path = saved(style)
    scaled, expected = rewritten(path, tmp_path / "scaled.gguf", edit=edit), logits_of(reference(folder))
    assert_gives(scaled, expected)
    assert_gives(scaled, expected, use_mmap=False)


@pytest.mark.peer
@pytest.mark.parametrize("style", ["qwen3", "qwen3moe"])
def test_scales_mean_what_they_do_in_llama_cpp(saved, peer, tmp_path, style):
    path = rewritten(saved(style)[1], tmp_path / "scaled.gguf", edit=split_off_scales)
    with Model(path, **F32_CACHE) as model:
        assert_peer_agrees(peer, model, path, tmp_path)


@pytest.mark.parametrize("scales", [[np.nan], [1, 2]])
def test_a_wrong_scale_is_named(saved, tmp_path, scales):
    def edit(tensors):
        tensors["blk.1.ffn_up.scale"] = np.float32(scales)

    with pytest.raises(ModelFileError, match=r"blk\.1\.ffn_up\.scale"):
        Model(rewritten(saved("qwen2")[1], tmp_path / "scaled.gguf", edit=edit))


def test_a_short_context_takes_the_short_factors_of_long_rope(saved, tmp_path):
    folder, path = saved("phi3-long")
    assert_gives(path, logits_of(reference(folder), IDS[:32]), IDS[:32], n_ctx=32)
    with Model(path) as model, Context(model, ContextParams(n_ctx=32)) as short:
        short.eval(IDS[:4], 0)
        short.save_session_file(tmp_path / "session", IDS[:4])
        with pytest.raises(SessionFileError, match="LongRoPE"):
            Context(model).load_session_file(tmp_path / "session")


@pytest.mark.parametrize("style", ["mixtral", "qwen3moe"])
def test_stacked_experts_convert_like_separate_ones(saved, tmp_path, style):
    folder = shutil.copytree(saved(style)[0], tmp_path / "model")
    stacked = reference(folder).state_dict()
    assert stacked.keys() != load_file(folder / "model.safetensors").keys()
    save_file({name: values.clone() for name, values in stacked.items()}, tmp_path / "new")
    (tmp_path / "new").replace(folder / "model.safetensors")
    assert converted(folder).read_bytes() == saved(style)[1].read_bytes()


@pytest.mark.parametrize("style", ["gpt2", "falcon-40b", "mixtral"])
def test_the_size_of_a_slice_changes_nothing(saved, tmp_path, monkeypatch, style):
    folder, path = saved(style)
    monkeypatch.setattr("llama_cpp.convert.tensor_plan.SLICE_VALUES", 700)
    assert converted(shutil.copytree(folder, tmp_path / "model")).read_bytes() == path.read_bytes()


def test_the_text_part_of_a_multimodal_gemma3(saved, tmp_path):
    folder = shutil.copytree(saved("gemma3")[0], tmp_path / "model")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = AutoConfig.from_pretrained(folder).to_dict()
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    network = randomize(AutoModelForImageTextToText.from_config(config)).eval()
    network.save_pretrained(folder)
    assert_gives(converted(folder), logits_of(network))


def test_gemma3s_older_config_gives_the_same_file(saved, tmp_path):
    folder = shutil.copytree(saved("gemma3")[0], tmp_path / "model")
    older = {
        "rope_theta": 50000,
        "rope_local_base_freq": 300,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    edit_json(folder / "config.json", drop=["rope_parameters", "layer_types", "tie_word_embeddings"], **older)
    assert converted(folder).read_bytes() == saved("gemma3")[1].read_bytes()


@pytest.mark.parametrize(
    ("style", "changes"),
    [
        ("falcon-7b", {"alibi": True}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("qwen3moe", {"mlp_only_layers": [0]}),
        ("gemma3", {"use_bidirectional_attention": True}),
    ],
)
def test_a_variant_that_would_run_wrongly_is_refused_by_name(saved, tmp_path, style, changes):
    folder = shutil.copytree(saved(style)[0], tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(UnsupportedError, match=next(iter(changes))):
        converted(folder)


def test_learned_positions_bound_the_context_whatever_n_ctx_is(saved):
    with Model(saved("gpt2")[1], n_ctx=2048) as model, Context(model) as context:
        with pytest.raises(ContextFullError, match=r"513 tokens.* 512\. .*no further positions"):
            model.eval([5] * 513)
        assert len(model.generate([5] * 510, temperature=0).tokens) == 2
        with pytest.raises(ContextFullError, match=r"position 512.* only 512"):
            context.decode(Batch.get_one([5], pos_zero=512))


@pytest.mark.parametrize("stated", [100, 4096])
def test_context_length_need_not_be_the_number_of_learned_positions(saved, stated):
    folder, path = saved("gpt2")
    overrides = {"gpt2.context_length": stated}
    assert_gives(path, logits_of(reference(folder)), kv_overrides=overrides)
    with Model(path, kv_overrides=overrides) as model, pytest.raises(ContextFullError, match="513 tokens"):
        model.eval([5] * 513)


@pytest.mark.parametrize(
    "style",
    ["qwen3", "gemma3", "phi3-long", "falcon-40b", "bloom", "gpt-oss-published", "qwen35", "gemma4-small"],
)
def test_a_shift_of_all_positions_changes_no_logits(saved, style):
    with Model(saved(style)[1], **F32_CACHE) as model, Context(model, ContextParams(**F32_CACHE)) as context:
        context.eval(IDS[:-1], 0)
        context.kv_cache_seq_add(0, 0, -1, 100)
        context.decode(Batch.get_one(IDS[-1:], pos_zero=len(IDS) - 1 + 100))
        assert_allclose(context.logits, model.eval(IDS), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("style", ["qwen3", "gemma2", "gemma3", "phi3", "gpt2", "bloom", "mpt", "falcon-40b"])
def test_lora_gives_the_logits_of_peft(saved, tmp_path, style):
    folder, path = saved(style)
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(reference(folder), config).eval()
    adapted.save_pretrained(tmp_path)
    with Model(path, **F32_CACHE) as model:
        model.apply_lora_from_file(tmp_path)
        assert_allclose(model.eval(IDS, logits_all=True), logits_of(adapted), atol=1e-3, rtol=0)


def assert_lora_is_refused(path, module, folder):
    LoraConfig(r=2).save_pretrained(folder)
    factors = {f"base_model.model.{module}.lora_{half}.weight": torch.ones(2, 2) for half in "AB"}
    save_file(factors, folder / "adapter_model.safetensors")
    with (
        Model(path) as model,
        pytest.raises(UnsupportedError, match=f"'{module}'.*cannot be adapted"),
    ):
        model.apply_lora_from_file(folder)


@pytest.mark.parametrize(
    ("style", "module"),
    [("mixtral", "model.layers.0.block_sparse_moe.experts.1.w1"), ("gpt2", "transformer.wpe")],
)
def test_lora_is_refused_where_it_cannot_join(saved, tmp_path, style, module):
    assert_lora_is_refused(saved(style)[1], module, tmp_path)


def test_gpt2s_older_tokenizer_files_serve(saved, tmp_path):
    folder = shutil.copytree(saved("gpt2")[0], tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    with Model(converted(folder), vocab_only=True) as model:
        assert [model.tokenize(text) for text in CORPUS] == tokenizer(CORPUS)["input_ids"]


def test_falcons_pre_tokenizer_is_recognised(saved, tmp_path):
    from tokenizers import Regex, Tokenizer
    from tokenizers import pre_tokenizers as pre

    folder = shutil.copytree(saved("falcon-7b")[0], tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = [pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False), pre.Digits()]
    tokenizer.pre_tokenizer = pre.Sequence([*steps, pre.Split(Regex("[0-9][0-9][0-9]"), "isolated")])
    tokenizer.save(str(folder / "tokenizer.json"))
    with Model(converted(folder), vocab_only=True) as model:
        assert model.metadata["tokenizer.ggml.pre"] == "falcon"
        assert model.tokenize(CORPUS[1]) == tokenizer.encode(CORPUS[1]).ids


def test_gemmas_tokenizer_converts_with_its_runs_of_spaces(tmp_path):
    from transformers import AddedToken, GemmaTokenizer

    folder = make_llama(tmp_path / "model", tokenizer="spm", vocab_size=440)
    tokenizer = GemmaTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([AddedToken("▁▁", normalized=False)])
    tokenizer.save_pretrained(folder)
    with Model(converted(folder), vocab_only=True) as model:
        for text in CORPUS:
            assert model.tokenize(text) == tokenizer.encode(text, add_special_tokens=False)
            assert model.detokenize(model.tokenize(text)) == text


@pytest.mark.hub
def test_the_real_gpt2_gives_the_tokens_and_logits_of_transformers():
    name, text = "openai-community/gpt2", " ".join(CORPUS)
    ids = AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    with Model(f"{name}:F32", **F32_CACHE) as model:
        assert model.tokenize(text) == ids
        assert_allclose(model.eval(text, logits_all=True), logits_of(reference(name), ids), atol=1e-3, rtol=0)
