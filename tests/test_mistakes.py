"""A mistake, or a damaged file, gets an error that names it."""

import copy
import pickle

import numpy as np
import pytest
from gguf import GGUFReader

from llama_cpp import ArgumentError, Context, ContextParams, EngineError, Grammar, GrammarError, Llama, Model
from tiny_models import write_llama


def test_damaged_weights_give_no_embeddings(tmp_path):
    path = write_llama(tmp_path / "nan.gguf")
    next(t for t in GGUFReader(path, "r+").tensors if t.name == "blk.1.ffn_down.weight").data[:] = np.nan
    for owner in (Model(path), Llama(str(path), embedding=True)):
        with pytest.raises(EngineError, match="embeddings are not finite"):
            owner.embed("ab")


@pytest.mark.parametrize("change", [-np.inf, np.nan])
def test_a_logits_processor_is_blamed_for_its_logits(tiny_gguf, change):
    with pytest.raises(ArgumentError, match="A logits processor"):
        Llama(str(tiny_gguf))("a", max_tokens=1, logits_processor=[lambda _, logits: logits + change])


def test_an_echo_of_none_is_no_echo(tiny_gguf):
    llama = Llama(str(tiny_gguf))
    none, false = (llama("a", max_tokens=2, temperature=0, echo=echo)["choices"] for echo in (None, False))
    assert none == false


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_models_and_contexts_are_not_copied(tiny_gguf, duplicate):
    model = Model(tiny_gguf)
    for original in (model, Context(model, ContextParams())):
        with pytest.raises(TypeError, match=f"A {type(original).__name__} cannot be copied"):
            duplicate(original)


def test_too_large_a_step_names_its_settings(tiny_gguf):
    with pytest.raises(ArgumentError, match="n_batch and n_ubatch must be from 1 to 65,536"):
        Model(tiny_gguf, n_batch=65537, n_ubatch=65537)


def test_a_number_too_small_for_a_float_states_the_least(tiny_gguf):
    with pytest.raises(ArgumentError, match=r"at least 1\.17549e-38"):
        Model(tiny_gguf).generate("a", repeat_penalty=1e-45)


def test_a_constant_must_be_finite():
    with pytest.raises(GrammarError, match="JSON cannot hold"):
        Grammar.from_json_schema({"const": float("nan")})
