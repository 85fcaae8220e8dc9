"""`llama_cpp.graph.architecture`, with the manual's example."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from transformers import OlmoConfig, OlmoForCausalLM

from hf_models import randomize
from llama_cpp import Batch, Context, ContextParams, Model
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
        (lambda g, hp, x, table: hp.read("olmo.attention.clamp_kqv", int, 0), ModelFileError, "1.5, but an"),
        (lambda g, hp, x, table: hp.read("general.name", str, ""), ArgumentError, "keys under 'olmo.'"),
        (lambda g, hp, x, table: g.linear(table, x), ArgumentError, r"weight \(50, 64\) as x.*swap"),
        (
            lambda g, hp, x, table: g.attention(x[:, None], x, x),
            ArgumentError,
            r"k has the shape \(tokens, 64\)",
        ),
        (lambda g, hp, x, table: g.attention([1.0], x, x), ArgumentError, r"q has the shape \(1\)"),
        (
            lambda g, hp, x, table: g.attention(*[x[:, None]] * 2, g.heads(x, 8)),
            ArgumentError,
            "in k as in v",
        ),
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


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda blk: blk("attn_q.weight", 64, 64), "ask for 'attn_q'"),
        (lambda blk: blk.optional("attn_q.bias", 64), r"call bias\('attn_q', size\)"),
        (lambda blk: blk.bias("attn_q.bias", 64), "without '.bias'"),
        (lambda blk: blk.shape("attn_q.weight"), "without '.weight'"),
        (lambda blk: blk.shape("blk.0.attn_q"), "adds 'blk.0.' itself"),
    ],
)
def test_a_weights_name_with_too_much_in_it_is_explained(olmo, ask, message):
    architecture("olmo")(lambda g, hp, w: ask(w.block(0)))
    with pytest.raises(ArgumentError, match=message):
        Model(olmo[0])


def test_values_and_array_take_the_same_names(olmo):
    found = []

    @architecture("olmo")
    def forward(g, hp, w):
        blk = w.block(0)
        found.extend(
            ask(name, 64, 64) for ask in (blk.values, blk.array) for name in ("attn_q", "attn_q.weight")
        )
        assert blk.values("attn_q.bias", 64) is None
        blk.array("attn_q.bias", 64)

    with pytest.raises(ModelFileError, match=r"lacks the tensor 'blk\.0\.attn_q\.bias'"):
        Model(olmo[0])
    assert [each.tobytes() for each in found] == [found[0].tobytes()] * 4


def register_two_layers(after_rope, *, turns_values=False):
    """The second layer has no RoPE, though the first one's reaches it through attention."""

    @architecture("olmo")
    def forward(g, hp, w):
        x = g.embed(w("token_embd", hp.n_vocab, 64))
        for i in range(2):
            blk = w.block(i)
            for name in ("attn_output", "ffn_gate", "ffn_up", "ffn_down"):
                blk(name, *blk.shape(name))
            q, k, v = (g.heads(g.linear(g.norm(x), blk(f"attn_{part}", 64, 64)), 16) for part in "qkv")
            if i == 0:
                q, k = g.rope(q, hp.rope), after_rope(g, g.rope(k, hp.rope), hp)
                q, v = q.reshape(-1, -1, k.shape[2]), k if turns_values else v[:, : k.shape[1]]
            x = x + g.repeat(g.attention(q, k, v), x.shape)
        return g.output(g.norm(x), w("output", hp.n_vocab, 64))


def last_logits(path, edit=None):
    with Model(path) as model, Context(model, ContextParams(type_k=0, type_v=0)) as context:
        context.decode(Batch.get_one(IDS))
        n_past = len(IDS) + (edit(context) if edit else 0)
        context.decode(Batch.get_one([5], pos_zero=n_past))
        return context.logits_ith(-1).copy()


@pytest.mark.parametrize(
    "after_rope",
    [
        lambda g, k, hp: k * 0.5,
        lambda g, k, hp: g.rms_norm(k) / 3,
        lambda g, k, hp: np.arange(1, 5)[:, None] * g.cpy(k),
        lambda g, k, hp: g.heads(-k.reshape(-1, 64), 16),
        lambda g, k, hp: g.repeat(k[:, 1::2], k.shape),
    ],
)
def test_a_shift_passes_ops_that_commute_with_rope(olmo, after_rope):
    register_two_layers(after_rope)
    shifted = last_logits(olmo[0], lambda context: context.kv_cache_seq_add(0, 0, -1, 7) or 7)
    # Only distances count, so moving every token changes nothing but the rounding.
    assert_allclose(shifted, last_logits(olmo[0]), atol=1e-4)


@pytest.mark.parametrize(
    ("after_rope", "cause"),
    [
        (lambda g, k, hp: g.rms_norm(k, np.arange(16)), "`mul` after RoPE"),
        (lambda g, k, hp: g.norm(k) * 2, "`norm`"),
        (lambda g, k, hp: k + 1, "`scale`"),
        (lambda g, k, hp: 1 / k, "`div`"),
        (lambda g, k, hp: k * g.sum_rows(k), "`sum_rows`"),
        (lambda g, k, hp: g.rope(k, hp.rope), "`rope`"),
        (lambda g, k, hp: k.reshape(-1, 2, 32), "`view`"),
        (lambda g, k, hp: g.heads(k.reshape(-1, 64)[:, 1:33], 16), "`view`"),
        (lambda g, k, hp: k, "values come from RoPE"),
    ],
)
def test_any_other_shift_is_refused_and_changes_nothing(olmo, after_rope, cause):
    def try_shifts(context):
        context.kv_cache_seq_add(0, 0, -1, 0)
        with pytest.raises(UnsupportedError, match=f"cannot be shifted.*{cause}"):
            context.kv_cache_seq_add(0, 0, -1, -3)
        with pytest.raises(UnsupportedError, match=cause):
            context.kv_cache_seq_div(0, 0, -1, 2)
        assert context.kv_cache_token_count == context.kv_cache_seq_pos_max(0) + 1 == len(IDS)
        return 0

    register_two_layers(after_rope, turns_values="values" in cause)
    assert_array_equal(last_logits(olmo[0], try_shifts), last_logits(olmo[0]))
