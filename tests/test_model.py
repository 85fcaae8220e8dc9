"""Loading, the readers, and what `eval`, `generate` and `chat` give."""

import copy
import pickle

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import llama_cpp
from api_support import edited_gguf, plain_loop, random_tokens, script
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    ChatTemplateError,
    ClosedError,
    Completion,
    Context,
    ContextFullError,
    ContextParams,
    EngineError,
    Model,
    ModelFileError,
    ModelParams,
)

PROMPT = random_tokens(12)


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return Model(tiny_gguf)


def test_readers_agree_with_the_gguf_package(model, tiny_gguf):
    reader = gguf.GGUFReader(tiny_gguf)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    texts = keys["tokenizer.ggml.tokens"]
    assert (model.n_vocab, model.n_ctx_train, model.n_embd, model.n_layer) == (
        len(texts),
        keys["llama.context_length"],
        keys["llama.embedding_length"],
        keys["llama.block_count"],
    )
    assert model.size == sum(tensor.n_bytes for tensor in reader.tensors)
    assert model.n_params == sum(tensor.n_elements for tensor in reader.tensors)
    assert model.desc.split()[::2] == ["llama", "F32"]
    assert model.metadata["tokenizer.chat_template"] == keys["tokenizer.chat_template"]
    assert model.vocab_type is llama_cpp.LLAMA_VOCAB_TYPE_BPE
    assert (model.rope_type, model.rope_freq_scale_train) == (0, 1)
    assert [model.text(token) for token in range(model.n_vocab)] == texts
    assert [model.type(token) for token in range(model.n_vocab)] == keys["tokenizer.ggml.token_type"]
    assert model.token_eos == keys["tokenizer.ggml.eos_token_id"]
    assert model.token_is_eog(model.token_eos)
    assert not model.token_is_eog(model.token_nl)
    assert model.token_to_piece(model.token_nl) == "\n"
    assert (model.token_cls, model.token_sep, model.token_prefix, model.token_middle) == (-1,) * 4


@pytest.mark.parametrize("vocab_only", [False, True])
def test_the_trained_rope_scale_needs_no_weights(tiny_gguf, tmp_path, vocab_only):
    for factor, scale in ((4.0, 0.25), (0.0, 1)):
        keys = {"llama.rope.scaling.factor": factor, "llama.rope.scale_linear": 8.0}
        path = edited_gguf(tiny_gguf, tmp_path / f"{factor}.gguf", keys)
        assert Model(path, vocab_only=vocab_only).rope_freq_scale_train == scale


def test_tokens_and_text(model):
    text = "Grüße, 世界 🙂\n"
    tokens = model.tokenize(text)
    assert model.detokenize(np.array(tokens)) == text
    assert b"".join(map(model.token_to_bytes, tokens)) == text.encode()
    assert "\ufffd" in "".join(map(model.token_to_piece, tokens))

    (end,) = model.tokenize("<|im_end|>", special=True)
    assert end not in model.tokenize("<|im_end|>")
    assert model.token_to_piece(end) == ""
    assert model.tokenize(text, len(tokens)) == tokens
    with pytest.raises(ArgumentError, match=f"{len(tokens)} tokens, but n_max_tokens is 2"):
        model.tokenize(text, n_max_tokens=2)


def test_vocab_only_opens_a_file_without_tensors(shared_data):
    path = shared_data / "vocab/ggml-vocab-llama-spm.gguf"
    model = Model(path, ModelParams(vocab_only=True, use_mmap=False))
    assert model.tokenize("Hello world", add_bos=True) == [1, 15043, 3186]
    assert (model.token_bos, model.add_bos_token, model.add_eos_token) == (1, True, False)
    assert model.vocab_type is llama_cpp.LLAMA_VOCAB_TYPE_SPM
    assert model.type(13) is llama_cpp.LLAMA_TOKEN_TYPE_BYTE
    assert model.score(15043) == gguf.GGUFReader(path).fields["tokenizer.ggml.scores"].contents(15043)
    for run in (model.eval, model.generate, model.stream, lambda _: Context(model)):
        with pytest.raises(ArgumentError, match="vocab_only"):
            run("Hello")

    falcon = Model(shared_data / "vocab/ggml-vocab-falcon.gguf", vocab_only=True)
    assert (falcon.desc, falcon.n_vocab, falcon.n_embd, falcon.size) == ("falcon", 65024, 4544, 0)


def test_an_empty_model_is_loaded_and_freed(tiny_gguf, model):
    late = Model(n_ctx=20)
    assert late.empty
    with pytest.raises(FileNotFoundError):
        late.load(tiny_gguf.with_name("absent.gguf"), ModelParams(vocab_only=True))
    assert late.empty
    assert late.params == ModelParams()
    late.load(tiny_gguf, ModelParams(use_mmap=False))
    assert (late.empty, late.params.use_mmap) == (False, False)
    assert_array_equal(late.eval(PROMPT), model.eval(PROMPT))
    with pytest.raises(ContextFullError, match="20"):
        late.eval([1] * 21)
    with pytest.raises(EngineError, match="already loaded"):
        late.load(tiny_gguf)

    late.free()
    late.close()
    assert late.empty
    for use in (late.eval, late.generate, late.chat, late.stream, late.tokenize, lambda _: late.n_vocab):
        with pytest.raises(ClosedError):
            use("Hello")
    late.load(tiny_gguf)
    assert_array_equal(late.eval(PROMPT), model.eval(PROMPT))


def test_keywords_override_a_copy_of_the_params(tiny_gguf):
    params = ContextParams(n_ctx=8)
    assert Model(tiny_gguf, params, n_ctx=16).eval([1] * 16).ndim == 1
    assert params.n_ctx == 8
    with pytest.raises(ArgumentTypeError, match="Did you mean 'n_threads'"):
        Model(tiny_gguf, n_thread=1)
    with pytest.raises(ArgumentTypeError, match="params"):
        Model(tiny_gguf, {"n_ctx": 8})


def test_a_wish_that_cannot_be_met_warns_at_the_callers_line(tiny_gguf):
    with pytest.warns(RuntimeWarning, match="on the CPU") as caught:
        Model(tiny_gguf, n_gpu_layers=-1)
    assert [warning.filename for warning in caught] == [__file__]


def test_eval_does_not_depend_on_earlier_calls(model):
    context = Context(model, ContextParams(logits_all=True))
    context.eval(PROMPT, 0)
    for length in (12, 12, 5, 9, 1):
        logits = model.eval(PROMPT[:length])
        assert logits.dtype == np.float32
        assert_array_equal(logits, context.logits[length - 1])
        assert_array_equal(model.eval(PROMPT[:length], logits_all=True), context.logits[:length])


def test_text_gets_one_bos_if_the_model_asks(tiny_gguf, tmp_path, model):
    (bos,) = model.tokenize("<|im_start|>", special=True)
    keys = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": bos}
    asking = Model(edited_gguf(tiny_gguf, tmp_path / "m.gguf", keys))
    expected = model.eval([bos, *model.tokenize("Hello")])
    assert_array_equal(asking.eval("Hello"), expected)
    assert_array_equal(asking.eval("<|im_start|>Hello"), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 0, "top_p": 0.7, "min_p": 0.01},
        {"temperature": 0, "repeat_penalty": 0.5, "repeat_last_n": 3},
        {"frequency_penalty": -1.0},
        {"presence_penalty": -5.0},
        {"presence_penalty": -5.0, "repeat_last_n": 0},
    ],
)
def test_generate_equals_a_plain_loop(model, settings):
    completion = model.generate(PROMPT, max_tokens=20, seed=5, **settings)
    assert completion.tokens == plain_loop(model, PROMPT, 20, seed=5, **settings)


def test_repeat_last_n_of_minus_one_is_the_whole_text(model):
    prompt, settings = random_tokens(150), {"frequency_penalty": -2.0, "seed": 1}
    tokens = model.generate(prompt, max_tokens=10, repeat_last_n=-1, **settings).tokens
    assert tokens == plain_loop(model, prompt, 10, repeat_last_n=999, **settings)
    assert tokens != plain_loop(model, prompt, 10, **settings)


def test_the_files_sampling_keys_are_the_defaults(tiny_gguf, tmp_path, model):
    keys = {"temp": 2.0, "top_k": 9, "top_p": 0.75, "min_p": 0.25, "penalty_repeat": 0.5, "penalty_last_n": 4}
    keys = {f"general.sampling.{name}": value for name, value in keys.items()}
    tuned = Model(edited_gguf(tiny_gguf, tmp_path / "m.gguf", keys))
    settings = {"temperature": 2.0, "top_p": 0.75, "min_p": 0.25, "repeat_penalty": 0.5, "repeat_last_n": 4}
    for given, top_k in (({}, 9), ({"top_k": None}, 9), ({"top_k": 2}, 2)):
        expected = plain_loop(model, PROMPT, 30, seed=1, top_k=top_k, **settings)
        assert tuned.generate(PROMPT, max_tokens=30, seed=1, **given).tokens == expected

    wrong = Model(edited_gguf(tiny_gguf, tmp_path / "wrong.gguf", {"general.sampling.top_p": 7.0}))
    with pytest.raises(ModelFileError, match=r"general\.sampling\.top_p.*Pass top_p"):
        wrong.generate(PROMPT)
    assert wrong.generate(PROMPT, top_p=0.95, seed=1, max_tokens=5).tokens == plain_loop(
        model, PROMPT, 5, seed=1
    )


def test_a_seed_repeats_cold_and_warm_and_no_seed_does_not(tiny_gguf):
    model, settings = Model(tiny_gguf), {"max_tokens": 30, "temperature": 5}
    cold = model.generate(PROMPT, seed=9, **settings).tokens
    assert model.generate(PROMPT, seed=9, **settings).tokens == cold
    assert Model(tiny_gguf, seed=9).generate(PROMPT, **settings).tokens == cold
    assert Model(tiny_gguf, seed=9).generate(PROMPT, seed=0, **settings).tokens != cold
    for seed in (None, -1, llama_cpp.LLAMA_DEFAULT_SEED):
        runs = [model.generate(PROMPT, seed=seed, **settings) for _ in range(4)]
        assert len({tuple(run.tokens) for run in runs}) > 1
        assert len({tuple(run.tokens) for run in model.generate([PROMPT] * 4, seed=seed, **settings)}) > 1


def test_a_list_of_prompts_gives_what_each_gives_alone(model):
    prompts = ["Once upon a time", PROMPT, np.array(PROMPT[:3]), "Once"]
    settings = {"max_tokens": 8, "seed": 2}
    alone = [model.generate(prompt, **settings) for prompt in prompts]
    assert all(isinstance(completion, Completion) for completion in alone)
    assert [c.tokens for c in model.generate(prompts, **settings)] == [c.tokens for c in alone]
    assert model.generate(iter(prompts), **settings) == alone
    assert model.generate(np.array([PROMPT, PROMPT]), **settings) == [alone[1]] * 2
    assert model.generate([]) == []


def test_a_tensor_of_ids_is_one_prompt(model):
    import torch

    settings = {"max_tokens": 4, "seed": 2}
    assert model.generate(torch.tensor(PROMPT), **settings).tokens == plain_loop(model, PROMPT, 4, seed=2)


def test_a_list_of_pydantic_messages_is_one_chat(model):
    class Message:
        """As pydantic's models, it iterates over its fields but is no mapping."""

        def model_dump(self):
            return {"role": "user", "content": "Hello"}

        def __iter__(self):
            return iter(self.model_dump().items())

    settings = {"max_tokens": 4, "seed": 2}
    assert model.chat([Message()], **settings).tokens == model.chat("Hello", **settings).tokens


def test_chat_is_generate_on_the_templates_text(model):
    settings = {"max_tokens": 8, "seed": 2}
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    messages = [{"role": "user", "content": "Hello"}]
    expected = model.generate(prompt, **settings)
    for reply in (
        model.chat("Hello", **settings),
        model.chat(messages, **settings),
        *model.chat([messages, "Hello"], **settings),
    ):
        assert (reply, reply.tokens, reply.usage) == (expected, expected.tokens, expected.usage)
    assert "".join(model.stream_chat(messages, **settings)) == expected


def test_a_template_can_be_given_and_a_broken_one_fails_only_chat(tiny_gguf, model):
    settings = {"max_tokens": 5, "seed": 2}
    own = Model(tiny_gguf, chat_template="Q: {{ messages[0].content }} A:")
    assert own.chat("Why", **settings).tokens == model.generate("Q: Why A:", **settings).tokens
    broken = Model(tiny_gguf, chat_template="{% if %}")
    assert broken.generate(PROMPT, **settings) == model.generate(PROMPT, **settings)
    with pytest.raises(ChatTemplateError):
        broken.stream_chat("Why")


def test_only_a_reply_loses_sentencepieces_opening_space(tmp_path, monkeypatch):
    from hf_models import make_llama

    model = Model(f"{make_llama(tmp_path / 'model', tokenizer='spm')}:F32", cache_dir=tmp_path / "cache")
    script(monkeypatch, [*model.tokenize("the end"), model.token_eos])
    assert model.generate("This is") == " the end"
    assert model.chat("Hello") == "the end"
    assert model.generate([model.token_bos]) == "the end"


def test_how_a_generation_ends(model, monkeypatch):
    (letter,) = model.tokenize("a")
    script(monkeypatch, [letter, letter, model.token_eos])
    ended = model.generate(PROMPT)
    assert (ended, ended.finish_reason, ended.tokens) == ("aa", "stop", [letter, letter, model.token_eos])
    assert ended.usage == {"prompt_tokens": 12, "completion_tokens": 3, "total_tokens": 15}
    assert model.generate(PROMPT, max_tokens=3).finish_reason == "stop"

    script(monkeypatch, [letter])
    for max_tokens, n_expected in ((2, 2), (0, 0), (None, 500), (10**6, 500)):
        cut = model.generate(PROMPT, max_tokens=max_tokens)
        assert (cut, cut.finish_reason) == ("a" * n_expected, "length")
    assert len(model.generate(PROMPT)) == 256
    assert model.chat("Hello").usage["total_tokens"] == 512


def test_a_completion_is_a_string_that_pickles_and_copies(model):
    reply = model.chat("Hello", max_tokens=5)
    assert reply.message == {"role": "assistant", "content": reply}
    assert type(reply.message["content"]) is str
    pickled = [pickle.loads(pickle.dumps(reply, protocol)) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    for twin in (copy.copy(reply), copy.deepcopy(reply), *pickled):
        assert type(twin) is Completion
        assert (twin, twin.tokens, twin.finish_reason, twin.usage) == (
            reply,
            reply.tokens,
            reply.finish_reason,
            reply.usage,
        )


@pytest.mark.parametrize("method", ["eval", "generate", "stream"])
def test_a_bad_prompt_raises_at_the_call(model, method):
    for prompt, error, pattern in [
        ([1] * 600, ContextFullError, "600 tokens.* 512.*trained length"),
        ([1, -1], ArgumentError, r"prompt\[1\].*-1"),
        ([model.n_vocab], ArgumentError, str(model.n_vocab)),
        ([2**70], ArgumentError, "token id"),
        ([1.0], ArgumentTypeError, "integer"),
        (b"Hello", ArgumentTypeError, "bytes"),
        (None, ArgumentTypeError, "None"),
        ({1, 2}, ArgumentTypeError, "set"),
        ([{"role": "user", "content": "Hello"}], ArgumentTypeError, "call chat"),
        ({"role": "user", "content": "Hello"}, ArgumentTypeError, "call chat"),
    ]:
        with pytest.raises(error, match=pattern):
            getattr(model, method)(prompt)


@pytest.mark.parametrize("method", ["eval", "stream", "stream_chat"])
def test_a_call_for_one_prompt_refuses_a_list_of_them(model, method):
    for prompts in (["a", "b"], ([1], [2]), np.ones((2, 2), int)):
        with pytest.raises(ArgumentTypeError, match="takes one"):
            getattr(model, method)(prompts)


@pytest.mark.parametrize("role", ["user", "system", "tool"])
@pytest.mark.parametrize("key", ["text", "Content"])
def test_a_message_without_content_shows_its_keys(model, role, key):
    with pytest.raises(ArgumentError, match=rf"messages\[0\] has no 'content'.*\['role', '{key}'\]"):
        model.chat([{"role": role, key: "Hello"}])


def test_a_broken_template_is_reported_in_whole_sentences(tiny_gguf):
    for source in ("{{ a b }}", "{% if a %}"):
        with pytest.raises(ChatTemplateError, match=r"broken at line 1: .*[^.]\. Pass a"):
            Model(tiny_gguf, chat_template=source).chat("Hello")


def test_a_prompt_that_is_too_long_is_told_what_limits_it(tiny_gguf):
    with pytest.raises(ContextFullError, match=r"holds 20\. Shorten the prompt, or raise n_ctx"):
        Model(tiny_gguf, n_ctx=20).eval([1] * 21)


def test_a_prompt_needs_a_token_and_room_for_one(model):
    with pytest.raises(ArgumentError, match="no tokens"):
        model.eval([])
    with pytest.raises(ContextFullError, match="reply"):
        model.generate([1] * 512)
    assert len(model.generate([1] * 511).tokens) == 1


@pytest.mark.parametrize(
    "method", ["detokenize", "token_to_piece", "token_to_bytes", "text", "score", "type", "token_is_eog"]
)
def test_a_token_outside_the_vocabulary_is_a_value_error(model, method):
    for token in (-1, model.n_vocab):
        with pytest.raises(ValueError, match=str(token)):
            getattr(model, method)([token] if method == "detokenize" else token)


@pytest.mark.parametrize("method", ["generate", "chat", "stream", "stream_chat"])
def test_a_bad_keyword_raises_at_the_call(model, method):
    for name, value, error in [
        ("temperature", -1, ArgumentError),
        ("temperature", float("inf"), ArgumentError),
        ("temperature", "0", ArgumentTypeError),
        ("top_k", 1.5, ArgumentTypeError),
        ("top_p", 1.5, ArgumentError),
        ("min_p", float("nan"), ArgumentError),
        ("repeat_penalty", 0, ArgumentError),
        ("repeat_last_n", -2, ArgumentError),
        ("seed", 2**64, ArgumentError),
        ("max_tokens", -1, ArgumentError),
        ("stop", ["a", ""], ArgumentError),
        ("stop", [1], ArgumentTypeError),
        ("max_new_tokens", 1, ArgumentTypeError),
    ]:
        with pytest.raises(error, match=name):
            getattr(model, method)("Hello", **{name: value})


@pytest.mark.hub
def test_a_real_model(smol_gguf):
    model = Model(smol_gguf)
    assert model.desc == "llama 135M Q8_0"
    assert model.token_to_piece(int(model.eval("The capital of France is").argmax())) == " Paris"
    reply = model.chat("What is the capital of France?", temperature=0, max_tokens=400)
    assert "Paris" in reply
    assert reply.finish_reason == "stop"
