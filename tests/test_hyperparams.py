import gguf
import numpy as np
import pytest

from llama_cpp.architectures import find_architecture, find_for_model_type
from llama_cpp.errors import ModelFileError, UnsupportedError
from llama_cpp.gguf_file import GGUFFile
from llama_cpp.hyperparams import Hyperparams
from llama_cpp.rope import Rope

REQUIRED = {
    "vocab_size": 100,
    "context_length": 512,
    "embedding_length": 64,
    "block_count": 2,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.layer_norm_rms_epsilon": 0.5,
}


@pytest.fixture
def read(tmp_path):
    def read(changes, tokens=(), embedding_rows=0):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
        for key, value in (REQUIRED | changes).items():
            if value is not None:
                writer.add_key_value(f"llama.{key}", value, gguf.GGUFValueType.get_type(value))
        writer.add_token_list(tokens)
        if embedding_rows:
            writer.add_tensor("token_embd.weight", np.zeros((embedding_rows, 64), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Hyperparams.from_file(GGUFFile(tmp_path / "model.gguf"))

    return read


def test_optional_keys_have_the_formats_defaults(read):
    assert read({}) == Hyperparams(
        n_vocab=100,
        n_ctx_train=512,
        n_embd=64,
        n_layer=2,
        n_ff=96,
        n_head=4,
        n_head_kv=4,
        head_size=16,
        eps=0.5,
        rope=Rope(n_dims=16, base=10000.0, n_ctx_orig=512),
    )


def test_key_length_sets_the_head_size(read):
    found = read({"attention.head_count": 3, "attention.key_length": 32, "rope.dimension_count": 8})
    assert (found.head_size, found.rope.n_dims) == (32, 8)


def test_vocabulary_size_comes_from_the_key_then_the_tokens_then_the_embedding(read):
    assert read({}, ["a", "b"], 7).n_vocab == 100
    assert read({"vocab_size": None}, ["a", "b"], 7).n_vocab == 2
    assert read({"vocab_size": None}, [], 7).n_vocab == 7


def test_a_size_may_be_repeated_for_each_layer(read):
    assert read({"attention.head_count_kv": [2, 2]}).n_head_kv == 2


def test_a_layer_may_have_sizes_of_its_own(read):
    found = read({"feed_forward_length": [64, 96], "attention.head_count_kv": [2, 1]})
    assert [(each.n_ff, each.n_head_kv) for each in (found, found.block(0), found.block(1))] == [
        (96, 2),
        (64, 2),
        (96, 1),
    ]
    with pytest.raises(ModelFileError, match="one for each of the 2 layers"):
        read({"feed_forward_length": [64, 96, 96]})


def test_a_sliding_window_leaves_the_trained_length(read):
    found = read({"attention.sliding_window": 128})
    assert (found.n_ctx_train, found.sliding_window) == (512, 128)


@pytest.mark.parametrize(
    ("keys", "scale"),
    [
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, 0.25),
        ({"rope.scale_linear": 8.0}, 0.125),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, 1),
        ({"rope.scaling.factor": 0.0}, 1),
    ],
)
def test_linear_rope_scaling(read, keys, scale):
    assert read(keys).rope.scale == scale


@pytest.mark.parametrize("key", REQUIRED)
def test_a_missing_key_is_named(read, key):
    with pytest.raises(ModelFileError, match=f"'model.gguf' lacks the key 'llama.{key}'"):
        read({key: None})


@pytest.mark.parametrize(
    "key", [*REQUIRED, "attention.head_count_kv", "attention.key_length", "rope.freq_base"]
)
@pytest.mark.parametrize("value", [0, -1, "8", True, float("nan"), float("inf"), ["8"], [0, 0]])
def test_a_bad_value_is_named(read, key, value):
    with pytest.raises(ModelFileError, match=f"llama.{key} = .* is needed"):
        read({key: value})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"block_count": 2_000_000_000}, "block_count = 2000000000"),
        ({"embedding_length": 2_000_000_000}, "embedding_length"),
        ({"attention.head_count": 5}, "a divisor of the embedding length"),
        ({"attention.head_count_kv": 3}, "4 query heads.*3 key and value heads"),
        ({"rope.dimension_count": 18}, "from 1 to 16"),
        ({"rope.dimension_count": 7}, "RoPE turns pairs"),
    ],
)
def test_sizes_must_be_sane_and_fit_each_other(read, keys, message):
    with pytest.raises(ModelFileError, match=message):
        read(keys)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"rope.scaling.type": "longrope"}, "longrope"),
        ({"attention.value_length": 8}, "values of 8"),
        ({"attention.head_count": [4, 2]}, "different attention.head_count"),
    ],
)
def test_what_cannot_run_is_refused_by_name(read, keys, name):
    with pytest.raises(UnsupportedError, match=name):
        read(keys)


@pytest.mark.parametrize("name", ["mamba", "LLAMA", "", "__init__", "llama.x", "../errors"])
def test_an_unknown_architecture_lists_the_known_ones(name):
    with pytest.raises(UnsupportedError, match=f"'{name}' is not supported. The known ones are: .*llama"):
        find_architecture(name)


def test_a_file_must_name_its_architecture():
    with pytest.raises(ModelFileError, match=r"general\.architecture"):
        find_architecture(None)


def test_one_new_file_adds_an_architecture(tmp_path, monkeypatch):
    from llama_cpp import architectures

    llama = find_architecture("llama")
    (tmp_path / "new_kind.py").write_text(
        "import dataclasses\nfrom . import find_architecture, register\n"
        "register(dataclasses.replace(find_architecture('llama'), name='new-kind', model_types=('new',)))\n"
    )
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    monkeypatch.setattr(architectures, "_registered", {"llama": llama})

    assert find_architecture("new-kind").forward is llama.forward
    assert find_for_model_type("new").name == "new-kind"
