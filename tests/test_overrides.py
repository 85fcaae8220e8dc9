"""`kv_overrides`. The right answer comes from a file that has the value itself."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from api_support import edited_gguf
from llama_cpp import (
    LLAMA_KV_OVERRIDE_TYPE_BOOL,
    LLAMA_KV_OVERRIDE_TYPE_FLOAT,
    ArgumentError,
    ArgumentTypeError,
    Model,
    ModelFileError,
    ModelKVOverride,
    ModelParams,
    UnsupportedError,
)
from tiny_models import write_llama

BASE, ADD_BOS = "llama.rope.freq_base", "tokenizer.ggml.add_bos_token"


def test_overrides_reach_the_network_the_tokenizer_and_the_metadata(tiny_gguf, tmp_path):
    def edit(writer, tensors):
        writer.add_rope_freq_base(50.0)
        writer.add_add_bos_token(True)

    overrides = {
        BASE: 50,
        ADD_BOS: np.True_,
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": "{{ messages[0].content }}",
        "new.key": 3,
    }
    with Model(tiny_gguf, kv_overrides=overrides) as model, Model(tiny_gguf) as plain:
        with Model(write_llama(tmp_path / "m.gguf", edit=edit)) as edited:
            assert_array_equal(model.eval("the other one"), edited.eval("the other one"))
        assert not np.array_equal(model.eval([5, 6, 7]), plain.eval([5, 6, 7]))
        assert (model.token_eos, plain.token_eos) == (0, 2)
        assert model.chat("the", max_tokens=1).usage["prompt_tokens"] < 4
        assert {key: model.metadata[key] for key in overrides} == overrides
        assert type(model.metadata[BASE]) is float
        assert list(model.metadata) == [*plain.metadata, "new.key"]
        assert "'new.key': 3" in repr(model.metadata)


def test_the_gems_overrides(tiny_gguf):
    length = ModelKVOverride()
    length.key, length.int_value = "llama.context_length", 16
    overrides = [
        length,
        ModelKVOverride(BASE, LLAMA_KV_OVERRIDE_TYPE_FLOAT, float_value=0.5),
        ModelKVOverride(ADD_BOS, LLAMA_KV_OVERRIDE_TYPE_BOOL, bool_value=True),
    ]
    with Model(tiny_gguf, ModelParams(kv_overrides=overrides, vocab_only=True)) as model:
        assert model.params.kv_overrides == overrides
        length.int_value = 32
        assert model.params.kv_overrides[0].int_value == 16
        assert (model.n_ctx_train, model.metadata[BASE], model.add_bos_token) == (16, 0.5, True)


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("llama.block_count", 1.0, ArgumentTypeError, "an integer there"),
        ("llama.block_count", True, ArgumentTypeError, "an integer there"),
        ("llama.block_count", -1, ArgumentError, "from 0 to 4,294,967,295"),
        (BASE, "50", ArgumentTypeError, "a float there"),
        (BASE, float("nan"), ArgumentError, "finite"),
        (BASE, None, ArgumentTypeError, "an integer, a float, a bool or a string"),
        (ADD_BOS, 1, ArgumentTypeError, "a bool there"),
        ("general.name", 1, ArgumentTypeError, "a string there"),
        ("tokenizer.ggml.tokens", "a", ArgumentTypeError, "an array there"),
        ("general.alignment", 64, ArgumentError, "where the file's tensors lie"),
    ],
)
def test_a_value_that_does_not_fit_names_its_key(tiny_gguf, key, value, error, message):
    with pytest.raises(error, match=f"'{key}'.*{message}"):
        Model(tiny_gguf, kv_overrides={key: value})


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ("a=1", ArgumentTypeError, "a dict or a list"),
        ([("a", 1)], ArgumentTypeError, r"kv_overrides\[0\]"),
        ({1: 1}, ArgumentTypeError, "A key of kv_overrides"),
        ([ModelKVOverride()], ArgumentError, "empty key"),
        ([ModelKVOverride("a"), ModelKVOverride("a")], ArgumentError, "'a' twice"),
        ([ModelKVOverride("a", float_value=2.0)], ArgumentError, "float_value for 'a'.*TYPE_INT"),
    ],
)
def test_overrides_are_checked_when_they_are_set(overrides, error, message):
    with pytest.raises(error, match=message):
        ModelParams(kv_overrides=overrides)


@pytest.mark.parametrize(
    ("key", "value", "error", "ending"),
    [
        ("llama.block_count", 0, ArgumentError, "but a whole number from 1 to 4,096 is needed"),
        (BASE, -1.0, ArgumentError, "but a positive, finite number is needed"),
        ("llama.attention.sliding_window", "a", ArgumentError, "but a whole number"),
        ("tokenizer.ggml.eot_token_id", "a", ArgumentError, "but an integer is needed"),
        ("tokenizer.chat_template.tool_use", 1, ArgumentError, "but a string is needed"),
        ("general.sampling.top_p", 2.0, ArgumentError, "but it must be from 0 to 1"),
        # Each of these could be right for another file.
        ("llama.block_count", 1, UnsupportedError, "which may be the cause"),
        ("llama.block_count", 9, ModelFileError, "which may be the cause"),
        ("llama.feed_forward_length", 32, ModelFileError, "which may be the cause"),
        ("llama.attention.head_count_kv", 3, ModelFileError, "which may be the cause"),
        ("llama.rope.scaling.type", "a", UnsupportedError, "which may be the cause"),
        ("general.architecture", "gpt2", ModelFileError, "which may be the cause"),
        ("tokenizer.ggml.model", "a", UnsupportedError, "which may be the cause"),
        ("tokenizer.ggml.model", "bert", ModelFileError, "which may be the cause"),
        ("tokenizer.ggml.model", "none", UnsupportedError, "which may be the cause"),
    ],
)
def test_a_value_that_cannot_be_used_is_blamed_on_its_override(tiny_gguf, key, value, error, ending):
    with pytest.raises(error, match=f"kv_overrides gives '{key}' the value {value!r}, {ending}"):
        Model(tiny_gguf, kv_overrides={key: value}).generate("the", max_tokens=1)


@pytest.mark.parametrize("n_blocks", [0, 9])
def test_a_bad_file_is_not_blamed_on_an_unrelated_override(tiny_gguf, tmp_path, n_blocks):
    path = edited_gguf(tiny_gguf, tmp_path / "m.gguf", {"llama.block_count": n_blocks})
    with pytest.raises(ModelFileError) as caught:
        Model(path, kv_overrides={ADD_BOS: True})
    assert "kv_overrides" not in str(caught.value)
