"""A mistake, or a damaged file, gets an error that names it."""

import copy
import pickle

import numpy as np
import pytest
from gguf import GGUFReader

from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    Context,
    ContextParams,
    EngineError,
    Grammar,
    GrammarError,
    Llama,
    Model,
    UnsupportedError,
)
from llama_cpp.graph import Graph, architecture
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


HUGE = 10**5000  # Python writes out no integer of over 4,300 digits
TOOL = {"name": "f", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"top_k": HUGE}, ArgumentError, "top_k.*not <an integer of 16,610 bits>"),
        ({"max_tokens": -HUGE}, ArgumentError, "max_tokens.*a negative integer"),
        ({"temperature": HUGE}, ArgumentError, "temperature"),
        ({"logit_bias": {HUGE: 1}}, ArgumentError, "logit_bias"),
        ({"grammar": [HUGE]}, ArgumentTypeError, "grammar"),
        ({"json_schema": {"const": HUGE}}, GrammarError, "digits"),
        ({"tools": [TOOL], "tool_choice": HUGE}, ArgumentError, "tool_choice"),
        ({"tools": [TOOL | {"type": HUGE}]}, ArgumentError, r"tools\[0\]\['type'\]"),
        ({"tools": [TOOL | {"parameters": {"default": HUGE}}]}, ArgumentError, "'default'.*4,300 digits"),
        ({"chat_template_kwargs": {"a": {HUGE: 1}}}, ArgumentError, "A key of a"),
    ],
)
def test_a_huge_integer_in_an_option_is_named(tiny_gguf, options, error, named):
    with pytest.raises(error, match=named):
        Model(tiny_gguf, chat_template="{{ messages }}").chat("a", **options)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda path: Model(path, n_ctx=HUGE), ArgumentError),
        (lambda path: Model(path, kv_overrides={"a": HUGE}), ArgumentError),
        (lambda path: Model(path).eval([HUGE]), ArgumentError),
        (lambda path: Model(path).chat([{HUGE: "a"}]), ArgumentError),
        (lambda path: Model(path).chat([{"role": "user", "content": [{"type": HUGE}]}]), UnsupportedError),
        (lambda path: Llama(path).create_chat_completion("a", response_format={"type": HUGE}), ArgumentError),
        (lambda _: architecture("a", rope=HUGE), ArgumentError),
        (lambda _: Graph(HUGE), ArgumentError),
        (lambda _: Graph().input(2, HUGE), ArgumentError),
        (lambda _: Graph().input(2) + HUGE, ArgumentError),
        (lambda _: Graph().input(2) * HUGE, ArgumentError),
        (lambda _: Graph().clamp([1.0], most=HUGE), ArgumentError),
        (lambda _: Graph().rms_norm([1.0], HUGE), ArgumentError),
    ],
)
def test_a_huge_integer_is_described_by_its_size(tiny_gguf, call, error):
    with pytest.raises(error, match="an integer of 16,610 bits"):
        call(str(tiny_gguf))
