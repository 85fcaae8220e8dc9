"""`Llama` on tiny models. `Model` gives the right values, and llama-cpp-python 0.3.16 gave the shapes."""

import ctypes
import importlib
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import llama_cpp
from agent_support import dictate, tool
from api_support import Spy, edited_gguf, random_tokens, run_python, script
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    ChatTemplateError,
    ClosedError,
    ContextFullError,
    GrammarError,
    Llama,
    LlamaError,
    LlamaGrammar,
    LogitsProcessorList,
    Model,
    StoppingCriteriaList,
    UnsupportedError,
)
from llama_cpp.llama_grammar import JSON_GBNF
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from lora_files import random_factors, write_lora
from tiny_models import write_llama

pytestmark = pytest.mark.filterwarnings("error")

PROMPT = "on the wall"
CHAT = [{"role": "user", "content": "Hello"}]
END = 2
SWITCH = tool("switch", {"on": {"type": "boolean"}}, ["on"], additionalProperties=False)
CHOSEN = {"type": "function", "function": {"name": "switch"}}
CALL = '<tool_call>\n{"name": "switch", "arguments": {"on": true}}\n</tool_call>'


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return Model(tiny_gguf, n_threads=1)


@pytest.fixture
def llm(tiny_gguf):
    return Llama(tiny_gguf, n_threads=1)


@pytest.fixture
def caller(tiny_gguf):
    return Llama(tiny_gguf, n_threads=1, n_ctx=1024, chat_format="chatml-function-calling")


def choice(reply):
    (only,) = reply["choices"]
    return only


def text(reply):
    return choice(reply)["text"]


def say(monkeypatch, llm, words):
    dictate(monkeypatch, [*llm.tokenize(words.encode()), END])


def test_a_completion_is_the_models_with_the_peers_defaults(llm, model, tiny_gguf):
    expected = model.generate(PROMPT, max_tokens=16, seed=4, min_p=0.05)
    reply = llm(PROMPT, seed=4)
    assert reply.pop("id").startswith("cmpl-") and isinstance(reply.pop("created"), int)
    assert reply == {
        "object": "text_completion",
        "model": str(tiny_gguf),
        "choices": [{"text": expected, "index": 0, "logprobs": None, "finish_reason": "length"}],
        "usage": expected.usage,
    }
    assert llm.input_ids.tolist() == model.tokenize(PROMPT) + expected.tokens[:-1]
    chunks = list(llm.create_completion(model.tokenize(PROMPT), seed=4, stream=True))
    assert "".join(map(text, chunks)) == expected
    assert choice(chunks[-1]) == {"text": "", "index": 0, "logprobs": None, "finish_reason": "length"}


@pytest.mark.parametrize("stop", [None, "bc"])  # "b" is held back until the end token comes
def test_the_end_token_is_neither_counted_nor_listed(llm, monkeypatch, stop):
    say(monkeypatch, llm, "ab")
    reply = llm("x", logprobs=1, stop=stop)
    assert reply["usage"] == {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
    assert choice(reply)["logprobs"]["tokens"] == ["a", "b"]
    *chunks, last = map(choice, llm("x", logprobs=1, stop=stop, stream=True))
    assert [token for chunk in chunks for token in chunk["logprobs"]["tokens"]] == ["a", "b"]
    assert last["logprobs"] is None


def test_echoed_logprobs_belong_to_their_own_tokens(llm, model):
    found = choice(llm(PROMPT, max_tokens=1, logprobs=2, echo=True))["logprobs"]
    tokens = model.tokenize(PROMPT)
    rows = Llama.logits_to_logprobs(model.eval(tokens, logits_all=True))
    assert found["token_logprobs"][0] is None
    assert_allclose(found["token_logprobs"][1:-1], rows[range(len(tokens) - 1), tokens[1:]], atol=1e-5)


@pytest.mark.parametrize("max_tokens", [None, 0, -1])
def test_without_a_limit_the_context_ends_the_text(tiny_gguf, monkeypatch, max_tokens):
    script(monkeypatch, [100])
    assert Llama(tiny_gguf, n_ctx=40)(PROMPT, max_tokens=max_tokens)["usage"]["total_tokens"] == 40


def test_a_seed_repeats_a_series_of_different_texts(llm, tiny_gguf):
    seeded = Llama(tiny_gguf, seed=5)
    series = [text(seeded(PROMPT)) for _ in range(2)]
    assert series[0] != series[1]
    assert text(llm(PROMPT, temperature=2)) != text(llm(PROMPT, temperature=2))
    llm.set_seed(5)
    assert [text(llm(PROMPT)) for _ in range(2)] == series


def test_threads_get_what_they_would_alone(llm, model):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: text(llm(PROMPT, seed=seed)), range(8)))
    assert texts == [model.generate(PROMPT, max_tokens=16, seed=seed, min_p=0.05) for seed in range(8)]


def test_processors_and_criteria_see_the_tokens_so_far(llm):
    seen = []

    def only_a(input_ids, scores):
        seen.append(input_ids.tolist())
        return np.where(np.arange(len(scores)) == 100, 0, -np.inf)

    criteria = StoppingCriteriaList([lambda input_ids, logits: len(input_ids) == 4])
    reply = llm([50], logits_processor=LogitsProcessorList([only_a]), stopping_criteria=criteria)
    assert (text(reply), choice(reply)["finish_reason"]) == ("aaa", "stop")
    assert seen == [[50], [50, 100], [50, 100, 100]]
    with pytest.raises(ArgumentError, match="shape"):
        llm(PROMPT, logits_processor=lambda input_ids, scores: scores[:5])
    with pytest.raises(ZeroDivisionError):
        llm(PROMPT, logits_processor=[lambda input_ids, scores: 1 / 0])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda llm: llm("a" * 600, stream=True), ContextFullError),
        (lambda llm: llm(PROMPT, top_p=2, stream=True), ArgumentError),
        (lambda llm: llm(PROMPT, logits_processor=[3], stream=True), ArgumentTypeError),
        (lambda llm: llm.generate([9999]), ArgumentError),
        (lambda llm: llm.sample(), ArgumentError),
        (lambda llm: llm.create_chat_completion([{"content": "a"}], stream=True), ArgumentError),
        (lambda llm: llm.create_chat_completion(CHAT, response_format={}, stream=True), ArgumentError),
        (
            lambda llm: llm.create_chat_completion(
                [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}], stream=True
            ),
            UnsupportedError,
        ),
    ],
)
def test_bad_arguments_raise_at_the_call(llm, call, error):
    with pytest.raises(error):
        call(llm)


def test_a_dropped_iterator_stops_its_work(llm, monkeypatch):
    script(monkeypatch, [100])
    next(llm(PROMPT, max_tokens=None, stream=True))
    next(llm.generate([50]))
    assert llm.model._loaded().scheduler.n_unended == 0


def test_grammars(llm, tmp_path, monkeypatch):
    (tmp_path / "g").write_text('root ::= "yes" | "no"')
    grammar = pickle.loads(pickle.dumps(LlamaGrammar.from_file(tmp_path / "g", verbose=False)))
    assert text(llm(PROMPT, grammar=grammar)) in ("yes", "no")
    assert text(llm(PROMPT, grammar=LlamaGrammar.from_json_schema('{"const": 7}'))) == "7"
    assert llm.detokenize(list(llm.generate([50], grammar=grammar))) in (b"yes", b"no")
    assert llm.detokenize([llm.sample(grammar=grammar)]) in (b"y", b"n")
    with pytest.raises(GrammarError):
        LlamaGrammar.from_string("root ::= nothing")
    document = json.dumps({"a": [1.5e30, None, {}], "é\n": True}, indent=1)
    say(monkeypatch, llm, document)
    assert text(llm(PROMPT, max_tokens=None, grammar=LlamaGrammar.from_string(JSON_GBNF))) == document


def test_a_chat_is_the_models_with_the_peers_defaults(llm, model):
    expected = model.chat(CHAT, max_tokens=9, seed=1, temperature=0.2, min_p=0.05)
    reply = llm.create_chat_completion(CHAT, max_tokens=9, seed=1, model="mine")
    assert (reply["object"], reply["model"], reply["usage"]) == ("chat.completion", "mine", expected.usage)
    message = {"role": "assistant", "content": expected}
    assert choice(reply) == {"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}
    chunks = llm.create_chat_completion(CHAT, max_tokens=9, seed=1, stream=True)
    first, *deltas, last = (choice(chunk)["delta"] for chunk in chunks)
    assert (first, last) == ({"role": "assistant"}, {})
    assert "".join(delta["content"] for delta in deltas) == expected
    found = choice(llm.create_chat_completion(CHAT, max_tokens=3, logprobs=True, top_logprobs=2))["logprobs"]
    assert {len(each["top_logprobs"]) for each in found["content"]} == {2}


def test_response_format_takes_a_schema_in_both_places(llm):
    schema = SWITCH["function"]["parameters"]
    for given in (
        {"type": "json_object", "schema": schema},
        {"type": "json_schema", "json_schema": {"schema": schema}},
    ):
        content = choice(llm.create_chat_completion(CHAT, response_format=given))["message"]["content"]
        assert json.loads(content) in ({"on": True}, {"on": False})


def test_a_model_chooses_a_tool_and_reads_its_result(caller, monkeypatch):
    say(monkeypatch, caller, CALL)
    found = choice(caller.create_chat_completion(CHAT, tools=[SWITCH], tool_choice="auto"))
    (call,) = found["message"]["tool_calls"]
    assert call["function"] == {"name": "switch", "arguments": '{"on": true}'}
    assert (found["message"]["content"], found["finish_reason"]) == (None, "tool_calls")

    say(monkeypatch, caller, "a")
    newer = [found["message"], {"role": "tool", "tool_call_id": call["id"], "content": "lit"}]
    older = [
        {"role": "assistant", "content": None, "function_call": call["function"]},
        {"role": "function", "name": "switch", "content": "lit"},
    ]
    for turns in (newer, older):
        caller.create_chat_completion(CHAT + turns, tools=[SWITCH])
        read = caller.detokenize(caller.input_ids, special=True).decode()
        assert f"assistant\n{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nlit\n" in read
        assert json.dumps(SWITCH, ensure_ascii=False) in read


@pytest.mark.parametrize("chat_format", [None, "chatml-function-calling"])
@pytest.mark.parametrize(
    "demand",
    [
        {"tools": [SWITCH], "tool_choice": CHOSEN},
        {"functions": [SWITCH["function"]], "function_call": {"name": "switch"}},
    ],
)
def test_a_named_tool_is_called_whatever_the_template(caller, chat_format, demand):
    caller.chat_format = chat_format
    found = choice(caller.create_chat_completion(CHAT, temperature=0, **demand))
    (call,) = found["message"]["tool_calls"]
    assert found["finish_reason"] == "tool_calls"
    assert found["message"]["function_call"] == call["function"]
    assert call["function"]["name"] == "switch" and json.loads(call["function"]["arguments"]).keys() == {"on"}

    chunks = [
        choice(each) for each in caller.create_chat_completion(CHAT, temperature=0, stream=True, **demand)
    ]
    parts = [part for chunk in chunks for part in chunk["delta"].get("tool_calls", [])]
    joined = {key: "".join(part["function"].get(key, "") for part in parts) for key in ("name", "arguments")}
    assert joined == call["function"] and {part["index"] for part in parts} == {0}
    assert chunks[-1]["finish_reason"] == "tool_calls"


def test_tools_that_the_model_cannot_see_are_reported(llm):
    with pytest.warns(RuntimeWarning, match="no place for tools.*chatml-function-calling"):
        llm.create_chat_completion(CHAT, tools=[SWITCH], max_tokens=1)
    with pytest.raises(ChatTemplateError, match="chatml-function-calling"):
        llm.create_chat_completion(CHAT, tools=[SWITCH, tool("other", {})], tool_choice="required")


TURNS = [
    {"role": role, "content": content}
    for role, content in zip(("system", "user", "assistant", "user"), "SUAV", strict=True)
]
# The tiny model's BOS is <|im_start|>, and its EOS <|im_end|>.
FORMATS = {
    "alpaca": "S\n\n### Instruction:\nU\n\n### Response:\nA\n\n### Instruction:\nV\n\n### Response:\n",
    "chatml": "<s>system\nS</s>\n<s>user\nU</s>\n<s>assistant\nA</s>\n<s>user\nV</s>\n<s>assistant\n",
    "gemma": "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
    "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
    "llama-2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]",
    "llama-3": "".join(
        f"<|start_header_id|>{turn['role']}<|end_header_id|>\n\n{turn['content']}<|eot_id|>" for turn in TURNS
    )
    + "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "mistral-instruct": "[INST] S\n\nU [/INST]A</s>[INST] V [/INST]",
    "vicuna": "S USER: U ASSISTANT: A</s>USER: V ASSISTANT:",
    "zephyr": "<|system|>\nS</s>\n<|user|>\nU</s>\n<|assistant|>\nA</s>\n<|user|>\nV</s>\n<|assistant|>\n",
    "{{ messages[-1].content }}!": "V!",
}


@pytest.mark.parametrize("name", FORMATS)
def test_chat_formats(tiny_gguf, name):
    llm = Llama(tiny_gguf, chat_format=name)
    llm.create_chat_completion(TURNS, max_tokens=1)
    expected = FORMATS[name].replace("<s>", "<|im_start|>").replace("</s>", "<|im_end|>")
    assert llm.input_ids.tolist() == llm.tokenize(expected.encode(), special=True)


def test_a_formats_end_mark_stops_a_model_that_spells_it(llm, monkeypatch):
    llm.chat_format = "gemma"
    say(monkeypatch, llm, "Hi<end_of_turn>more")
    assert choice(llm.create_chat_completion(CHAT))["message"]["content"] == "Hi"


def test_a_model_without_a_template_gets_one_and_a_warning(tmp_path, model):
    path = write_llama(
        tmp_path / "m", edit=lambda writer, _: writer.kv_data[0].pop("tokenizer.chat_template")
    )
    llm = Llama(path)
    with pytest.warns(RuntimeWarning, match="no chat template.*'chatml'"):
        llm.create_chat_completion(CHAT, max_tokens=1)
    assert llm.input_ids.tolist() == model.tokenize_chat(CHAT)


def test_eval_keeps_the_scores(tiny_gguf, llm, model):
    tokens = random_tokens(9)
    expected, keeping = model.eval(tokens, logits_all=True), Llama(tiny_gguf, logits_all=True)
    for each in (llm, keeping):
        each.eval([5, 6])
        each.reset()
        each.eval([*tokens[:4], 7])
        each.n_tokens = 4
        each.eval(tokens[4:])
        assert list(each.eval_tokens) == tokens
        assert_array_equal(each.scores[each.n_tokens - 1], expected[-1])
        assert [each.sample(temp=0), each.sample(temp=0, idx=2)] == expected[[-1, 2]].argmax(1).tolist()
    assert_array_equal(keeping.eval_logits, expected)
    assert len({llm.sample(temp=5) for _ in range(20)}) > 1
    with pytest.raises(ContextFullError):
        llm.eval([5] * 600)
    assert llm.n_tokens == len(tokens)


def test_generate_yields_the_models_tokens_and_takes_more(llm, model):
    prompt = random_tokens(8)
    expected = model.generate(prompt, max_tokens=5, temperature=0).tokens
    llm.eval(prompt[:3])
    drawing = llm.generate(prompt[3:], temp=0, reset=False)
    assert list(islice(drawing, 5)) == expected
    assert llm.input_ids.tolist() == prompt + expected[:4]
    assert drawing.send([30, 31]) == model.eval([*prompt, *expected, 30, 31]).argmax()
    stopping = StoppingCriteriaList([lambda input_ids, logits: len(input_ids) == 11])
    assert list(llm.generate(prompt, temp=0, stopping_criteria=stopping)) == expected[:3]


def test_generate_goes_past_an_end_token_until_the_context_is_full(tiny_gguf, monkeypatch):
    script(monkeypatch, [100, END])
    llm, drawn = Llama(tiny_gguf, n_ctx=7), []
    with pytest.raises(ContextFullError):
        drawn.extend(llm.generate([50]))
    assert drawn == [100, END] * 3
    assert list(llm.generate([50], stopping_criteria=lambda input_ids, _: input_ids[-1] == END)) == [100, END]


def test_a_draft_saves_steps_and_changes_no_text(tiny_gguf, llm, monkeypatch):
    drafting = Llama(tiny_gguf, draft_model=LlamaPromptLookupDecoding(num_pred_tokens=100))
    assert text(drafting(PROMPT * 3, seed=1)) == text(llm(PROMPT * 3, seed=1))
    assert text(Llama(tiny_gguf, draft_model=llm)(PROMPT, seed=1)) == text(llm(PROMPT, seed=1))
    script(monkeypatch, [100, 101])
    spy = Spy(drafting.model)
    assert text(drafting("abab", max_tokens=40)) == "ab" * 20
    assert len(spy.batches) < 10


def test_embeddings_are_pooled_only_if_the_model_or_the_caller_says_so(tiny_gguf, llm, model):
    texts = [PROMPT, "a"]
    means = model.embed(texts, normalize=False)
    rows, count = llm.embed(texts, return_count=True)
    assert [len(each) for each in rows] == [len(model.tokenize(each)) for each in texts]
    assert_allclose([np.mean(each, axis=0) for each in rows], means, atol=1e-6)

    pooling = Llama(tiny_gguf, embedding=True, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_MEAN)
    assert pooling.embed(PROMPT, normalize=True) == model.embed(PROMPT).tolist()
    assert pooling.create_embedding(texts) == {
        "object": "list",
        "data": [
            {"object": "embedding", "embedding": row.tolist(), "index": i} for i, row in enumerate(means)
        ],
        "model": str(tiny_gguf),
        "usage": {"prompt_tokens": count, "total_tokens": count},
    }


def test_an_encoder_gives_each_tokens_row(tiny_gguf, tmp_path):
    path = edited_gguf(tiny_gguf, tmp_path / "m.gguf", {"llama.attention.causal": False})
    llm = Llama(path, embedding=True, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_NONE)
    assert_allclose(np.mean(llm.embed(PROMPT), axis=0), Model(path).embed(PROMPT, normalize=False), atol=1e-6)
    assert llm.n_ctx() == 512


def test_a_text_is_cut_silently_only_on_request(tiny_gguf):
    llm = Llama(tiny_gguf, n_ctx=8)
    with pytest.warns(RuntimeWarning, match="cut to the 8 tokens"):
        assert llm.embed("x" * 20) == llm.embed("x" * 8)
    assert len(llm.embed("x" * 20, truncate=True)) == 8
    with pytest.raises(ContextFullError):
        llm.embed("x" * 20, truncate=False)


def test_the_tokenizer_works_on_bytes(tiny_gguf, tmp_path, model):
    path = edited_gguf(tiny_gguf, tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": True})
    llm, data = Llama(path, vocab_only=True), "é<|im_end|>".encode()
    assert llm.tokenize(data) == [1, *model.tokenize(data.decode())]
    tokens = llm.tokenize(data, add_bos=False, special=True)
    assert [llm.detokenize([token]) for token in tokens] == [b"\xc3", b"\xa9", b""]
    assert llm.detokenize(tokens, special=True) == data
    tokenizer = llama_cpp.LlamaTokenizer.from_ggml_file(path)
    assert tokenizer.decode(tokenizer.encode(data.decode())) == "é"

    vocab, buffer = llama_cpp.llama_model_get_vocab(llm.model), ctypes.create_string_buffer(4)
    (the,) = model.tokenize(" the")
    assert llama_cpp.llama_token_to_piece(vocab, the, buffer, 4, 1, True) == 3 and buffer.value == b"the"
    assert llama_cpp.llama_token_to_piece(vocab, END, buffer, 4, 0, False) == 0
    assert llama_cpp.llama_token_to_piece(vocab, END, buffer, 99, 0, True) == -len("<|im_end|>")


def test_facts(llm):
    assert (llm.n_ctx(), llm.context_params.n_ctx, llm.n_embd(), llm.n_vocab()) == (512, 512, 64, 272)
    assert (llm.token_bos(), llm.token_eos(), llm.token_nl()) == (1, END, 3 + ord("\n"))
    assert llm.model_params.n_gpu_layers is None
    keys = (
        "llama.block_count",
        "llama.rope.freq_base",
        "tokenizer.ggml.add_bos_token",
        "tokenizer.ggml.tokens",
    )
    assert [llm.metadata.get(key) for key in keys] == ["2", "10000.000000", "false", None]


def test_a_pickled_llama_opens_again_with_its_adapter(tiny_gguf, tmp_path):
    lora = write_lora(tmp_path / "lora.gguf", random_factors(tiny_gguf))
    adapted = Model(tiny_gguf)
    adapted.apply_lora_from_file(lora, 0.5)
    with Llama(tiny_gguf, lora_path=lora, lora_scale=0.5, n_ctx=99, chat_format="gemma") as llm:
        copy = pickle.loads(pickle.dumps(llm))
    with pytest.raises(ClosedError):
        llm(PROMPT)
    copy.eval([5, 6])
    assert_array_equal(copy.scores[-1], adapted.eval([5, 6]))
    assert (copy.n_ctx(), copy.chat_format) == (99, "gemma")


def test_keywords_that_would_change_results_are_not_dropped_silently(tiny_gguf, tmp_path):
    langchains = {"n_parts": -1, "f16_kv": True, "n_batch": 8, "rope_freq_base": 10000.0, "n_threads": None}
    spy = Spy((llm := Llama(tiny_gguf, **langchains)).model)
    llm.eval(random_tokens(100))
    assert len(spy.batches) == 1
    with pytest.warns(RuntimeWarning, match="rope_freq_base=10000 replaces the model's own 500000") as caught:
        Llama(tiny_gguf, kv_overrides={"llama.rope.freq_base": 5e5}, **langchains)
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match="Did you mean 'n_gpu_layers'"):
        Llama(tiny_gguf, n_gpu_layer=1)
    for keywords in ({"chat_handler": print}, {"tokenizer": print}, {"chat_format": "functionary"}):
        with pytest.raises(UnsupportedError, match=next(iter(keywords))):
            Llama(tiny_gguf, **keywords)
    with pytest.raises(ValueError, match="does not exist") as missing:
        Llama(tmp_path / "missing.gguf")
    assert isinstance(missing.value, FileNotFoundError) and isinstance(missing.value, LlamaError)


def test_the_names_load_on_first_use_and_nothing_is_printed(tiny_gguf):
    code = """
        import sys, llama_cpp
        assert not {"llama_cpp.compat", "llama_cpp.llama_types"} & set(sys.modules)
        assert llama_cpp.llama_speculative.LlamaPromptLookupDecoding
        from llama_cpp import *
        assert Completion is not llama_cpp.llama_types.Completion and not hasattr(llama_cpp, "Lama")
        Llama(sys.argv[1], verbose=True)("a")
    """
    result = run_python(code, tiny_gguf)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    for name in ("llama", "llama_cache", "llama_tokenizer"):
        module = importlib.import_module(f"llama_cpp.{name}")
        assert all(getattr(module, each) is getattr(llama_cpp, each) for each in module.__all__)


def test_generate_draws_nothing_ahead_of_its_reader(tiny_gguf):
    llm, lengths = Llama(tiny_gguf), []

    def record(ids, logits):
        lengths.append(len(ids))
        return logits

    tokens = llm.generate([5, 6], logits_processor=record)
    next(tokens)
    llm.model.generate([7], max_tokens=20, seed=1)
    next(tokens)
    assert lengths == [2, 3]
