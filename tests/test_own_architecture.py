"""`llama_cpp.graph.architecture`, with the manual's example."""

import re
from pathlib import Path

import gguf
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import OlmoConfig, OlmoForCausalLM

from hf_models import randomize
from llama_cpp import Model
from llama_cpp.errors import ArgumentError, ArgumentTypeError, ModelFileError, UnsupportedError
from llama_cpp.graph import architecture
from tiny_models import finish

IDS = list(range(3, 40))


@pytest.fixture(autouse=True)
def forgotten_afterwards(monkeypatch):
    monkeypatch.setattr("llama_cpp.architectures._users", {})


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    """A GGUF with the gguf package's names, and transformers' logits."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    network = randomize(
        OlmoForCausalLM(OlmoConfig(vocab_size=50, clip_qkv=1.5, eos_token_id=0, **sizes))
    ).eval()
    path = tmp_path_factory.mktemp("olmo") / "olmo.gguf"
    writer, names = gguf.GGUFWriter(path, "olmo"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.OLMO, 2)
    writer.add_context_length(64)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(96)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_layer_norm_eps(1e-5)
    writer.add_clamp_kqv(1.5)
    for name, values in network.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(4, 2, 8, 64).transpose(1, 2).reshape(64, 64)
        writer.add_tensor(names.get_name(name, [".weight"]), values.numpy())
    finish(writer)
    with torch.no_grad():
        return path, network(torch.tensor([IDS])).logits[0].numpy()


def test_the_manuals_example_gives_the_logits_of_transformers(olmo):
    path, expected = olmo
    with pytest.raises(UnsupportedError, match=r"'olmo' is not supported.*bert, bloom, .*qwen3moe\."):
        Model(path)
    page = (Path(__file__).parents[1] / "docs/own-architecture.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    with Model(path, type_k=0, type_v=0) as model:
        assert_allclose(model.eval(IDS, logits_all=True), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("ending", "error", "message"),
    [
        (lambda g, hp, x, table: g.linear(x, table), ArgumentError, "never calls g.output"),
        (lambda g, hp, x, table: g.output(x, table) and None, ArgumentError, r"returns None.*\(tokens, 50\)"),
        (lambda g, hp, x, table: g.output(x, table)[:, :7], ArgumentError, r"\(tokens, 7\).*\(tokens, 50\)"),
        (lambda g, hp, x, table: g.output(x[:, :8]), ArgumentError, r"\(tokens, 8\).*\(tokens, 64\)"),
        (lambda g, hp, x, table: hp.read("depth", int), ModelFileError, "lacks the key 'olmo.depth'"),
        (lambda g, hp, x, table: hp.read("attention.clamp_kqv", int), ModelFileError, "1.5, but an integer"),
    ],
)
def test_a_mistake_is_explained_at_load(olmo, ending, error, message):
    @architecture("olmo")
    def forward(g, hp, w):
        table = w("token_embd", hp.n_vocab, hp.n_embd)
        return ending(g, hp, g.embed(table), table)

    with pytest.raises(error, match=message):
        Model(olmo[0])


def test_the_decorator_checks_its_arguments():
    with pytest.raises(ArgumentTypeError, match="name"):
        architecture(lambda g, hp, w: None)
    with pytest.raises(ArgumentError, match="'neox'"):
        architecture("new", rope="neox")
