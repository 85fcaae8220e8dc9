import copy
import dataclasses
import pickle
from pathlib import Path

import gguf
import pytest

import llama_cpp
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    ContextParams,
    GrammarElement,
    LlamaError,
    ModelKVOverride,
    ModelParams,
    ModelQuantizeParams,
    UnsupportedError,
)


def test_fields_work_by_position():
    assert " ".join(field.name for field in dataclasses.fields(ContextParams)) == (
        "seed n_ctx n_batch n_ubatch n_seq_max n_threads n_threads_batch rope_scaling_type rope_freq_base "
        "rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow yarn_orig_ctx "
        "pooling_type defrag_thold type_k type_v logits_all embeddings offload_kqv"
    )
    assert llama_cpp.Params(5, 64) == ContextParams(seed=5, n_ctx=64)
    assert ModelParams(0, 2, 1, (1, 3), True, False, True, {}) == ModelParams(
        n_gpu_layers=0,
        split_mode=llama_cpp.LLAMA_SPLIT_MODE_ROW,
        main_gpu=1,
        tensor_split=[1, 3],
        vocab_only=True,
        use_mmap=False,
        use_mlock=True,
        kv_overrides={},
    )
    with pytest.raises(ArgumentTypeError, match="8 fields"):
        ModelParams(*range(9))


def test_an_unknown_field_is_refused_with_a_hint():
    with pytest.raises(ArgumentTypeError, match=r"'nctx'\. Did you mean 'n_ctx'"):
        ContextParams(nctx=1)
    params = ModelParams()
    with pytest.raises(AttributeError, match="n_ctx") as caught:
        params.n_ctx = 1
    assert isinstance(caught.value, LlamaError)
    assert not hasattr(params, "n_ctx")


@pytest.mark.parametrize(
    ("kind", "name", "value", "error"),
    [
        (ContextParams, "n_ctx", -1, ArgumentError),
        (ContextParams, "n_ctx", 2**31, ArgumentError),
        (ContextParams, "n_ctx", "512", ArgumentTypeError),
        (ContextParams, "n_batch", 0, ArgumentError),
        (ContextParams, "n_threads", 2.0, ArgumentTypeError),
        (ContextParams, "n_threads", 10**6, ArgumentError),
        (ContextParams, "n_seq_max", 65537, ArgumentError),
        (ContextParams, "rope_freq_base", float("nan"), ArgumentError),
        (ContextParams, "rope_freq_scale", 1e300, ArgumentError),
        (ContextParams, "rope_scaling_type", 9, ArgumentError),
        (ContextParams, "logits_all", "no", ArgumentTypeError),
        (ContextParams, "type_v", llama_cpp.GGML_TYPE_BF16, UnsupportedError),
        (ModelParams, "tensor_split", "3,1", ArgumentTypeError),
    ],
)
def test_a_bad_value_is_refused_by_name(kind, name, value, error):
    with pytest.raises(error, match=name):
        kind(**{name: value})
    params = kind()
    with pytest.raises(error, match=name):
        setattr(params, name, value)
    assert params == kind()


@pytest.mark.parametrize(
    ("kind", "field", "name", "constant"),
    [
        (ModelQuantizeParams, "ftype", "Q4_K_M", "LLAMA_FTYPE_MOSTLY_Q4_K_M"),
        (ModelQuantizeParams, "ftype", "F32", "LLAMA_FTYPE_ALL_F32"),
        (ContextParams, "type_k", "Q8_0", "GGML_TYPE_Q8_0"),
        (ContextParams, "type_v", "F32", "GGML_TYPE_F32"),
        (ContextParams, "pooling_type", "MEAN", "LLAMA_POOLING_TYPE_MEAN"),
        (ContextParams, "rope_scaling_type", "YARN", "LLAMA_ROPE_SCALING_TYPE_YARN"),
        (ModelParams, "split_mode", "ROW", "LLAMA_SPLIT_MODE_ROW"),
        (ModelKVOverride, "tag", "BOOL", "LLAMA_KV_OVERRIDE_TYPE_BOOL"),
        (GrammarElement, "type", "ALT", "LLAMA_GRETYPE_ALT"),
    ],
)
def test_a_choice_is_a_constant_of_its_own_family_or_a_name(kind, field, name, constant):
    expected = getattr(llama_cpp, constant)
    for value in (expected, int(expected), name, name.lower(), constant.title()):
        assert getattr(kind(**{field: value}), field) is expected
    with pytest.raises(ArgumentTypeError, match=f"{field} must .*{name}.* not LLAMA_VOCAB_TYPE_SPM"):
        kind(**{field: llama_cpp.LLAMA_VOCAB_TYPE_SPM})
    with pytest.raises(ArgumentError, match=f"{field} must .*{name}.* not 'best'"):
        kind(**{field: "best"})


def test_file_types_and_tensor_types_are_told_apart():
    for wrong in (llama_cpp.GGML_TYPE_Q8_0, gguf.GGMLQuantizationType.Q8_0):
        with pytest.raises(ArgumentTypeError, match="Q8_0, which is of another family"):
            ModelQuantizeParams(ftype=wrong)
    with pytest.raises(ArgumentTypeError, match="F16, F32, Q8_0, Q4_0, not LLAMA_FTYPE_MOSTLY_Q8_0"):
        ContextParams(type_k=llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0)
    for right in ("q4_k", gguf.LlamaFileType.MOSTLY_Q4_K_M):
        assert ModelQuantizeParams(ftype=right).ftype is llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M


def test_params_are_mutable_and_can_be_copied():
    params = ContextParams(n_ctx=7)
    params.type_k = 0
    assert params.type_k is llama_cpp.GGML_TYPE_F32
    for twin in (copy.deepcopy(params), pickle.loads(pickle.dumps(params)), dataclasses.replace(params)):
        assert twin == params != ContextParams(n_ctx=7)


@pytest.mark.parametrize(
    ("prefix", "reference"),
    [
        ("GGML_TYPE_", gguf.GGMLQuantizationType),
        ("LLAMA_POOLING_TYPE_", gguf.PoolingType),
        ("LLAMA_TOKEN_TYPE_", gguf.TokenType),
    ],
)
def test_constants_have_ggufs_numbers(prefix, reference):
    names = {name.removeprefix(prefix) for name in llama_cpp.__all__ if name.startswith(prefix)}
    names -= {"UNSPECIFIED", "UNDEFINED"}  # which no file holds
    assert len(names) >= 5
    assert {name: getattr(llama_cpp, prefix + name) for name in names} == {
        name: reference[name] for name in names
    }


def test_versions():
    engine_version = (Path(__file__).parents[1] / "vendor/ggml/VERSION").read_text().strip()
    assert llama_cpp.__version__ == llama_cpp.VERSION
    assert llama_cpp.LLAMA_CPP_VERSION == llama_cpp.GGML_VERSION == engine_version


def test_every_error_is_public_and_also_a_built_in():
    errors = [value for value in vars(llama_cpp.errors).values() if isinstance(value, type)]
    assert {error.__name__ for error in errors} <= set(llama_cpp.__all__)
    for error in set(errors) - {LlamaError}:
        assert issubclass(error, LlamaError)
        assert issubclass(error, ValueError | TypeError | RuntimeError | OSError | MemoryError | ImportError)
