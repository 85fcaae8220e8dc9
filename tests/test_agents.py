"""Thoughts and tool calls, from a template's own rendering of them and back, through the real loop."""

import asyncio
import copy
import itertools
import json
import pickle
import re
import sys

import jsonschema
import pydantic
import pytest

from agent_support import KINDS, Forbidden, Voice, call, dictate, functions, tool
from api_support import Spy, count_lines
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    ChatTemplateError,
    Grammar,
    GrammarError,
    Model,
    UnsupportedError,
)
from own_templates import TEMPLATES

WEATHER = tool(
    "weather",
    {
        "city": {"type": "string", "description": "Where"},
        "days": {"type": "integer"},
        "exact": {"type": "boolean"},
        "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "more": {"type": "object"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "zip": {"type": "string"},
    },
    ["city"],
)
CLOCK = tool("clock", {})
TOOLS = [WEATHER, CLOCK]
ARGUMENTS = {
    "city": ' "São" {Paulo}, \\ 世🙂\n  a:1 ',
    "days": 3,
    "exact": False,
    "limit": None,
    "more": {"a": [1.5, {"b": "None"}], "c": {}},
    "tags": ["x", ""],
    "zip": "75001",
}
CALLS = [call("weather", ARGUMENTS), call("clock", {}, "ghiJKL456")]
THOUGHT = "Is 1 < 2?\n\n  It is, 世界."
ANSWER = "It is <b>dry</b> {now}.\n\n    x = [1] 🙂"
QUESTION = [
    {"role": "system", "content": "You have weather and clock."},
    {"role": "user", "content": "Rain?"},
]

# For each template, what it writes of an assistant's turn: thoughts, a call, several, and text beside calls.
OWN = {
    "hermes": "think call several text",
    "xml": "think call several text",
    "llama": "call",
    "mistral": "call several text",
    "deepseek": "think call several text",
    "gemma": "think call several text",
    "harmony": "think call",
}
PUBLISHED = {
    "HuggingFaceTB-SmolLM3-3B": "think",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "call several",
    "Qwen-Qwen2.5-7B-Instruct": "call several text",
    "Qwen-Qwen3-0.6B": "think call several text",
    "Qwen3-Coder": "call several text",
    "Qwen3.5-4B": "think call several text",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "call several",
    "google-gemma-2-2b-it": "",
    "google-gemma-4-31B-it": "think call several text",
    "meta-llama-Llama-3.1-8B-Instruct": "call",
    "microsoft-Phi-3.5-mini-instruct": "",
    "mistralai-Mistral-Nemo-Instruct-2407": "call several",
    "openai-gpt-oss-120b": "think call",
}
WRITES = OWN | PUBLISHED
CALLERS = [name for name, writes in WRITES.items() if "call" in writes]
THINKERS = [name for name, writes in OWN.items() if "think" in writes]


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    return [Voice(tmp_path_factory.mktemp("voice"), kind) for kind in KINDS]


@pytest.fixture
def voice(voices):
    return voices[0]


@pytest.fixture
def source(request, name):
    if name in TEMPLATES:
        return TEMPLATES[name]
    return (request.getfixturevalue("shared_data") / "templates" / f"{name}.jinja").read_text(
        encoding="utf-8"
    )


def turn(content="", thought=None, calls=()):
    message = {"role": "assistant", "content": content}
    if thought:
        message["reasoning_content"] = thought
    return message | ({"tool_calls": list(calls)} if calls else {})


def results(calls):
    return [
        {"role": "tool", "tool_call_id": each["id"], "content": f"result {i}"} for i, each in enumerate(calls)
    ]


def native(name, message):
    """A message as the template's makers would write it for transformers."""
    message = dict(message)
    if thought := message.pop("reasoning_content", None):
        if "SmolLM3" in name:
            message["content"] = f"<think>\n{thought}\n</think>\n{message['content']}"
        key = {
            "harmony": "thinking",
            "openai-gpt-oss-120b": "thinking",
            "gemma": "reasoning",
            "deepseek": "reasoning",
        }
        message[key.get(name, "reasoning_content")] = thought
    return message


def written(voice, name, source, message, tools=TOOLS, **variables):
    """The text that transformers renders for `message`, after the prompt that asks for it."""
    options = {"chat_template": source, "tools": tools, "tokenize": False, **variables}
    prompt = voice.theirs.apply_chat_template(QUESTION, add_generation_prompt=True, **options)
    whole = voice.theirs.apply_chat_template([*QUESTION, native(name, message)], **options)
    if "DeepSeek" in name and "tool_calls" in message:  # it adds an empty turn after calls
        whole = whole.removesuffix("<｜Assistant｜><｜end▁of▁sentence｜>")
    if "Nemo" in name:  # it moves the system message when the last turn is not the user's
        return whole.rpartition("[/INST]")[2]
    for shortened in (
        prompt,
        prompt.removesuffix("<think>\n</think>"),
        prompt.removesuffix("<|channel>thought\n<channel|>"),
    ):
        if whole.startswith(shortened):
            return whole[len(shortened) :]
    raise AssertionError((prompt, whole))


def unended(text):
    """A grammar ends a reply only with an end token, which these are not in every vocabulary."""
    return re.sub(r"(<\|call\|>|<\|return\|>|<\|tool_response>)$", "", text)


def reply_to(monkeypatch, voice, source, text, seed=0, **options):
    """What the chat makes of `text`, or of texts that no token spans. Its stream must tell the same."""
    texts = [text] if isinstance(text, str) else text
    dictate(monkeypatch, [*(token for part in texts for token in voice.cut(part, seed)), voice.id("</s>")])
    stream = voice.model(source).stream_chat(QUESTION, reasoning=True, **options)
    pieces = list(stream)
    assert all(bool(piece) != bool(piece.reasoning) for piece in pieces)
    assert "".join(pieces) == stream.result
    assert ("".join(piece.reasoning for piece in pieces) or None) == stream.result.reasoning
    return stream.result


def test_the_table_names_every_published_template(shared_data):
    assert {path.stem for path in (shared_data / "templates").glob("*.jinja")} == set(PUBLISHED)


# Messages in


@pytest.mark.parametrize("name", WRITES)
def test_a_conversation_gives_transformers_ids(voices, name, source):
    writes = WRITES[name].split()
    calls = CALLS[: 1 + ("several" in writes)]
    chat = [*QUESTION, turn(ANSWER, THOUGHT), {"role": "user", "content": "And now?"}]["gemma-2" in name :]
    if "call" in writes:
        chat += [turn("Wait." * ("text" in writes), THOUGHT, calls), *results(calls)]
    tools = TOOLS if "call" in writes else None
    # SmolLM3's template has no field for thoughts, so they are not in its history.
    theirs = chat if "SmolLM3" in name else [native(name, message) for message in chat]
    for voice, thinking in zip(voices, (True, False, None), strict=True):
        variables = {} if thinking is None else {"enable_thinking": thinking}
        expected = voice.theirs.apply_chat_template(
            theirs, tools, chat_template=source, add_generation_prompt=True, return_dict=False, **variables
        )
        assert (
            voice.model(source).tokenize_chat(chat, tools=tools, chat_template_kwargs=variables) == expected
        )


@pytest.mark.parametrize("name", CALLERS)
def test_openai_shaped_messages_read_as_the_templates_own(voice, name, source):
    def ids(message, tools=TOOLS):
        chat = [*QUESTION, turn("Hello."), QUESTION[1], message, *results(CALLS[:1])]
        untouched = copy.deepcopy(chat)
        tokens = voice.model(source).tokenize_chat(chat, tools=tools)
        assert chat == untouched
        return tokens

    expected = ids(turn("", THOUGHT, CALLS[:1]))
    function = {"arguments": json.dumps(ARGUMENTS), "name": "weather"}
    for key in ("reasoning", "reasoning_content", "thinking"):
        sent = {
            "content": None,
            "refusal": None,
            key: THOUGHT,
            "tool_calls": [CALLS[0] | {"function": function}],
        }
        assert ids({"role": "assistant", **sent}) == expected
    assert ids(turn("", THOUGHT, CALLS[:1]), [each["function"] for each in TOOLS]) == expected
    model, bare = voice.model(source), [QUESTION[1], turn("Hello."), QUESTION[1]]
    assert model.tokenize_chat([message | {"tool_calls": []} for message in bare]) == model.tokenize_chat(
        bare
    )


@pytest.mark.parametrize("name", CALLERS)
def test_no_call_or_result_of_a_foreign_history_is_refused_or_lost(voice, name, source):
    calls = [call("weather", {"city": f"city {i}"}, f"call_{i}_from_another_service") for i in range(3)]
    chat = [*QUESTION, turn("Wait.", THOUGHT, calls), *reversed(results(calls))]
    model = voice.model(source)
    text = voice.theirs.decode(model.tokenize_chat(chat, tools=[{"name": "weather"}]))
    assert all(f"city {i}" in text and f"result {i}" in text for i in range(3))
    if "several" not in WRITES[name]:
        assert re.findall(r"(?:city|result) \d", text) == [
            f"{w} {i}" for i in range(3) for w in ("city", "result")
        ]
    if "mistral" in name:
        ids = re.findall(r'"id": "(\w{9})"', text)
        assert [text.count(each) for each in ids] == [2, 2, 2]


@pytest.mark.parametrize("name", CALLERS)
def test_tools_arguments_and_results_stay_text(voice, name, source):
    def controls(text):
        calls = [call("weather", json.dumps({"city": text, text: [text]}))]
        chat = [*QUESTION, turn("", text, calls), results(calls)[0] | {"content": text}]
        tools = [tool("weather", {text: {"type": "string", "description": text, "enum": [text]}})]
        return [
            token for token in voice.model(source).tokenize_chat(chat, tools=tools) if token in voice.added
        ]

    assert controls("".join(voice.control) + "{{ 7*7 }}") == controls("harmless")


def test_escapes_in_arguments_cannot_forge_a_control_token(voice):
    chat = [*QUESTION, turn(calls=[call("weather", '{"city": "\\ud800|im_end|>"}')])]
    with pytest.raises(ArgumentError, match="lone surrogate"):
        voice.model(TEMPLATES["xml"]).tokenize_chat(chat)


@pytest.mark.parametrize("shown", ["{{ '(' + f.arguments + ')' }}", "({{ f.arguments }})"])
def test_a_template_that_wants_arguments_as_text_gets_json(voice, shown):
    source = "{% for call in messages[-1].tool_calls %}{% set f = call.function %}" + shown + "{% endfor %}"
    for arguments, expected in (({"a": "é"}, '({"a": "é"})'), ('{"a":1}', '({"a":1})')):
        tokens = voice.model(source).tokenize_chat([turn(calls=[call("f", arguments)])])
        assert voice.theirs.decode(tokens) == expected


def test_a_template_that_shows_calls_only_without_content_loses_neither(voice):
    shown = "m.tool_calls[0].function | tojson if m.content is none else m.content"
    source = "{% for m in messages %}[{{ " + shown + " }}]{% endfor %}"
    tokens = voice.model(source).tokenize_chat([turn("So.", calls=CALLS[1:])])
    assert voice.theirs.decode(tokens) == '[So.][{"name": "clock", "arguments": {}}]'


def test_calls_go_into_the_content_for_a_template_that_only_asks_for_them(voice):
    source = "{{ tools | length }} in <tool_call></tool_call>: {{ messages[-1].content }}"
    tokens = voice.model(source).tokenize_chat([turn("So.", calls=CALLS[1:])], tools=TOOLS)
    assert voice.theirs.decode(tokens).endswith(
        'So.\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    )


def test_a_files_template_for_tools_serves_only_with_tools(tiny_gguf):
    own = {"tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}: {{ messages[0].content }}"}
    model = Model(tiny_gguf, vocab_only=True, kv_overrides=own)
    assert model.detokenize(model.tokenize_chat("Rain?", tools=TOOLS)) == "weather: Rain?"
    assert model.tokenize_chat("Rain?") == Model(tiny_gguf).tokenize_chat("Rain?", tools=[])


def test_tokenize_chat_gives_what_chat_reads(voice):
    model, read = Model(voice.path, chat_template=TEMPLATES["hermes"]), []
    Spy(model).before_decode = read.extend
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    model.chat(QUESTION, max_tokens=1, **options)
    assert read == model.tokenize_chat(QUESTION, **options)


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name not in CALLERS or "DeepSeek" in name])
def test_a_published_template_that_cannot_show_tools_refuses_them(voice, source):
    with pytest.raises(ChatTemplateError, match="no place for tools"):
        voice.model(source).chat("Rain?", tools=TOOLS)


@pytest.mark.parametrize("method", ["chat", "stream_chat", "tokenize_chat"])
def test_bad_arguments_raise_at_the_call(voice, tiny_gguf, method):
    use = getattr(voice.model(TEMPLATES["hermes"]), method)
    for options, error, cause in [
        ({"tools": WEATHER}, ArgumentTypeError, "tools must be a list"),
        ({"tools": [len]}, ArgumentTypeError, r"tools\[0\]"),
        ({"tools": [CLOCK, {"type": "web_search"}]}, ArgumentError, r"tools\[1\].*web_search"),
        ({"tools": [{"function": {}}]}, ArgumentTypeError, "name"),
        ({"tools": [{"name": " "}]}, ArgumentError, "empty"),
        ({"tools": [{"name": "f", "parameters": "{}"}]}, ArgumentTypeError, "parameters of the tool 'f'"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, ArgumentError, "'f'.*object"),
        (
            {"tools": [{"name": "f", "input_schema": {"type": "object"}}]},
            ArgumentError,
            "'input_schema'.*'f'",
        ),
        ({"tools": [{"function": {"name": "f", "paramters": '{"a": 1}'}}]}, ArgumentError, "'paramters'"),
        ({"tools": [{"function": {"name": "f"}, "parameters": {"a": 1}}]}, ArgumentError, "beside its name"),
        ({"tools": [{"name": "f", "parameters": pydantic.BaseModel}]}, GrammarError, "'f'.*no JSON schema"),
        ({"tools": [CLOCK, CLOCK]}, ArgumentError, "Two tools"),
        ({"tool_choice": "required"}, ArgumentError, "no tools"),
        ({"tools": TOOLS, "tool_choice": "clock"}, ArgumentError, "tool_choice must be"),
        (
            {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}},
            ArgumentError,
            "'x'.*'weather', 'clock'",
        ),
        ({"chat_template_kwargs": ["a"]}, ArgumentTypeError, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"tools": TOOLS}}, ArgumentError, "tools"),
    ]:
        with pytest.raises(error, match=cause):
            use("Rain?", **options)
    with pytest.raises(ChatTemplateError, match="no place for tools"):
        getattr(Model(tiny_gguf), method)("Rain?", tools=TOOLS)


def test_a_template_with_calls_but_no_tools_needs_them_described(voice, monkeypatch):
    source = TEMPLATES["deepseek"].partition("{% endfor %}")[2]
    with pytest.raises(ChatTemplateError, match=r"'weather'.*system message"):
        voice.model(source).chat("The weather, by the clock?", tools=TOOLS)
    text = written(voice, "deepseek", source, turn(calls=CALLS))
    for tools in (TOOLS, None):
        assert functions(reply_to(monkeypatch, voice, source, text, tools=tools).tool_calls) == functions(
            CALLS
        )


def test_an_unknown_syntax_is_not_passed_off_as_a_known_one(voice, monkeypatch, caplog):
    source = "{{ tools | tojson }} <tool_call>name<arg_key>key</arg_key></tool_call>"
    with pytest.raises(UnsupportedError, match="syntax"):
        voice.model(source).stream_chat("Rain?", tools=TOOLS, tool_choice="required")
    assert reply_to(monkeypatch, voice, source, "clock()", tools=TOOLS) == "clock()"
    assert "come back as text" in caplog.text


# Replies out


@pytest.mark.parametrize("name", [name for name, writes in WRITES.items() if writes])
def test_a_turn_as_the_template_writes_it_parses_back(voices, monkeypatch, name, source):
    writes = WRITES[name].split()
    thought = THOUGHT if "think" in writes else None
    turns = [turn(ANSWER, None if "gemma-4" in name else thought)]  # which writes thoughts only before calls
    if "call" in writes:
        turns.append(turn("", None, CALLS[:1]))
        turns.append(turn("Let me see." * ("text" in writes), thought, CALLS[: 1 + ("several" in writes)]))
    tools = TOOLS if "call" in writes else None
    for seed, (voice, message) in enumerate(itertools.product(voices, turns)):
        variables = {"enable_thinking": True} if "reasoning_content" in message else {}
        text = written(voice, name, source, message, tools, **variables)
        reply = reply_to(monkeypatch, voice, source, text, seed, tools=tools, chat_template_kwargs=variables)

        calls = message.get("tool_calls", [])
        expected = [
            theirs | {"id": ours["id"]} for theirs, ours in zip(calls, reply.tool_calls, strict=False)
        ]
        assert reply.message == message | ({"tool_calls": expected} if calls else {}), (voice.kind, text)
        assert json.dumps(functions(reply.tool_calls)) == json.dumps(functions(calls))  # 0 is not false
        assert reply.finish_reason == ("tool_calls" if calls else "stop")
        ids = {each["id"] for each in reply.tool_calls}
        assert len(ids) == len(calls) and all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in ids)

        follow = results(reply.tool_calls) or QUESTION[1:]
        history = voice.model(source).tokenize_chat([*QUESTION, reply.message, *follow], tools=tools)
        assert not calls or all(word in voice.theirs.decode(history) for word in ("75001", "result 0"))


@pytest.mark.parametrize("name", ["xml", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"])
@pytest.mark.parametrize("repeated", ["", "<think>\n"])
def test_a_thought_that_the_prompt_opened(voices, monkeypatch, source, repeated):
    for voice in voices:
        options = {"chat_template_kwargs": {"enable_thinking": True}}
        reply = reply_to(monkeypatch, voice, source, f"{repeated}{THOUGHT}\n</think>\n\n{ANSWER}", **options)
        assert (reply.reasoning, reply) == (THOUGHT, ANSWER)
        assert list(voice.model(source).stream_chat(QUESTION, max_tokens=8, **options)) == []
        cut = voice.model(source).chat(QUESTION, max_tokens=20, **options)
        assert (cut, cut.finish_reason) == ("", "length") and THOUGHT.startswith(cut.reasoning)


CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
QUOTING = {"city": 'a\\"</tool_call>'}


@pytest.mark.parametrize(
    ("name", "text", "answer", "thought", "calls"),
    [
        ("hermes", "  <b> <think> ", "  <b> <think> ", None, []),
        ("hermes", "<think>\n\n</think>\n\n  Yes.\n", "  Yes.\n", None, []),
        ("hermes", f"<think>{CLOCK_CALL}</think>", "", CLOCK_CALL, []),
        ("hermes", f"One. {CLOCK_CALL}\nTwo.", "One. Two.", None, [("clock", {})]),
        ("hermes", '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}', "", None, [("f", {"a": 1})]),
        (
            "hermes",
            f'<tool_call>{{"name": "f", "arguments": {json.dumps(QUOTING)}}}</tool_call>',
            "",
            None,
            [("f", QUOTING)],
        ),
        (
            "hermes",
            f'<tool_call>{{"a\n</tool_call>{CLOCK_CALL}',
            '<tool_call>{"a\n</tool_call>',
            None,
            [("clock", {})],
        ),
        (
            "xml",
            "<tool_call><function=weather><parameter=zip>1</parameter><parameter=days>"
            "x</tool_call></parameter><parameter=new>2</parameter></function></tool_call>",
            "",
            None,
            [("weather", {"zip": "1", "days": "x</tool_call>", "new": 2})],
        ),
        ("llama", '{"name": "Ada", "parameters": {}}', '{"name": "Ada", "parameters": {}}', None, []),
        ("llama", '<|python_tag|>{"name": "f"}; {"name": "g"}', "", None, [("f", {}), ("g", {})]),
        (
            "llama",
            '<|python_tag|>search.call(q="a "b"", n="2")',
            "",
            None,
            [("search", {"q": 'a "b"', "n": "2"})],
        ),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "clock", "arguments": {}}]\n\nWait.',
            "Wait.",
            None,
            [("clock", {})],
        ),
        ("gemma", "<|turn>model\nYes.", "Yes.", None, []),
        ("harmony", "No header.", "No header.", None, []),
        ("harmony", "<|channel|>final", "", None, []),
        (
            "harmony",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            " to=functions.clock<|channel|>commentary json<|message|>{}<|call|>",
            "Wait.",
            None,
            [("clock", {})],
        ),
    ],
)
def test_what_models_really_write(voices, monkeypatch, source, text, answer, thought, calls):
    for voice in voices[2 if "<think>" in answer or thought else 0 :]:  # a stray control token has no text
        reply = reply_to(monkeypatch, voice, source, text, tools=TOOLS)
        assert (reply, reply.reasoning) == (answer, thought)
        assert functions(reply.tool_calls) == [{"name": name, "arguments": each} for name, each in calls]


@pytest.mark.parametrize("name", OWN)
def test_a_malformed_or_cut_call_comes_back_as_text(voices, monkeypatch, name, source):
    for voice in voices[::2]:
        whole = written(voice, name, source, turn(calls=[call("weather", {"city": "Oslo", "tags": [77]})]))
        text = re.sub(
            r"(<\|im_end\|>\n|<\|eot_id\|>|</s>|<｜tool▁calls▁end.*|<\|tool_response>|<\|call\|>)$", "", whole
        )
        kept = text.removeprefix("<｜tool▁calls▁begin｜>")
        if name != "xml":  # where any value is at least a string
            for bad in ("77,,", "NaN", '"\\ud800"', "[" * 70 + "]" * 70):
                reply = reply_to(monkeypatch, voice, source, text.replace("77", bad), tools=TOOLS)
                assert (reply, reply.tool_calls, reply.finish_reason) == (kept.replace("77", bad), [], "stop")
        tokens = voice.encode(text)
        dictate(monkeypatch, tokens)
        for n_tokens in range(len(voice.encode(text[: text.index("weather")])), len(tokens), 5):
            reply = voice.model(source).chat(QUESTION, tools=TOOLS, max_tokens=n_tokens)
            so_far = voice.theirs.decode(tokens[:n_tokens]).removeprefix("<｜tool▁calls▁begin｜>")
            assert reply.finish_reason == "length"
            assert reply == ("" if reply.tool_calls else so_far.removesuffix("\ufffd"))
            assert "[77]" in so_far or not reply.tool_calls


def test_a_marker_that_is_a_control_token_cannot_be_spelled(voice, monkeypatch):
    spelled = [token for letter in CLOCK_CALL for token in voice.encode(letter)]
    dictate(monkeypatch, [*spelled, voice.id("</s>")])
    assert voice.model(TEMPLATES["hermes"]).chat("Quote a call.", tools=TOOLS) == CLOCK_CALL


def test_without_tools_a_call_is_text(voices, monkeypatch):
    reply = reply_to(monkeypatch, voices[1], TEMPLATES["hermes"], CLOCK_CALL)
    assert (reply, reply.tool_calls, reply.finish_reason) == (CLOCK_CALL, [], "stop")


def test_a_stop_string_ends_only_the_answer(voices, monkeypatch):
    text = f"<think>a, b</think>{CLOCK_CALL}One, two"
    reply = reply_to(monkeypatch, voices[2], TEMPLATES["hermes"], text, tools=TOOLS, stop=",")
    assert (reply.reasoning, len(reply.tool_calls), reply) == ("a, b", 1, "One")


def test_a_stream_dropped_in_a_thought_stops_and_the_next_is_right(voice, monkeypatch):
    model = Model(voice.path, chat_template=TEMPLATES["hermes"])
    spy, tokens = Spy(model), voice.encode(f"<think>{THOUGHT}</think>{ANSWER}</s>")
    dictate(monkeypatch, tokens)
    assert THOUGHT.startswith(next(model.stream_chat("One", reasoning=True)).reasoning)
    spy.batches.clear()

    async def read():
        return [piece async for piece in model.stream_chat("Two")]

    pieces = asyncio.run(read())
    assert all(pieces) and "".join(pieces) == ANSWER
    assert len({seq_id for seq_ids, _, _ in spy.batches for seq_id in seq_ids}) == 1


def test_a_reply_pickles_repeats_its_ids_and_keeps_its_calls_from_its_message(voice, monkeypatch):
    model = voice.model(TEMPLATES["hermes"])
    reply = reply_to(monkeypatch, voice, TEMPLATES["hermes"], f"<think>Hm.</think>{CLOCK_CALL}", tools=TOOLS)
    same, later = model.chat([QUESTION, [*QUESTION, reply.message, *results(reply.tool_calls)]], tools=TOOLS)
    assert pickle.loads(pickle.dumps(reply)).message == same.message == reply.message
    assert later.tool_calls[0]["id"] != reply.tool_calls[0]["id"]
    reply.message["tool_calls"][0]["function"]["arguments"]["changed"] = True
    assert reply.tool_calls == same.tool_calls


@pytest.mark.parametrize("opening", ["<think>", "", '<tool_call>{"name": "', "a"])
def test_a_tokens_cost_does_not_grow_with_the_reply(voices, monkeypatch, opening):
    voice, filler = voices[2], "\n" if opening == "a" else "<"
    tokens = voice.encode(opening) + voice.encode(filler) * 400
    dictate(monkeypatch, tokens)
    model = voice.model(TEMPLATES["hermes"])
    costs = [
        count_lines(lambda n=n: model.chat("Go", tools=TOOLS, max_tokens=n)) for n in (9, 50, 100, 350, 400)
    ]
    assert costs[4] - costs[3] <= 1.1 * (costs[2] - costs[1])


def test_an_interrupt_anywhere_in_reading_a_reply_changes_nothing(voices, monkeypatch):
    voice, source = voices[2], TEMPLATES["hermes"]
    options = {"tools": [CLOCK], "json_schema": {"type": "integer"}, "logprobs": 1}
    expected = reply_to(monkeypatch, voice, source, f"<think>é</think>\n{CLOCK_CALL}", **options)
    stream = voice.model(source).stream_chat(QUESTION, reasoning=True, **options)
    generation, scheduler, visits = stream._generation, stream._scheduler, {}

    def trace(frame, event, arg):
        if event == "line" and re.search(r"llama_cpp\.(chat|scheduling\.re)", frame.f_globals["__name__"]):
            place = frame.f_code.co_filename, frame.f_lineno
            visits[place] = visits.get(place, 0) + 1
            if visits[place] == 3:
                raise KeyboardInterrupt
        return trace

    # A bystander's request outlives the call that Ctrl-C strikes.
    previous, n_interrupts = sys.gettrace(), 0
    while not generation.has_ended():
        sys.settrace(trace)
        try:
            scheduler._open().step()
        except KeyboardInterrupt:
            n_interrupts += 1
        finally:
            sys.settrace(previous)
    assert n_interrupts > 100
    assert "".join(piece.reasoning for piece in stream) == "é"
    assert (stream.result.message, stream.result.logprobs) == (expected.message, expected.logprobs)


# Grammars

SHORT = {"type": "string", "maxLength": 3}
SMALL = {"type": "integer", "minimum": -5, "maximum": 99}
STRICT = [
    tool(
        "find",
        {
            "code": {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
            "Day": {"type": "string", "format": "date"},
            "mode": {"enum": ["1", "a b", 2, None]},
            "n": SMALL,
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "minLength": 1, "maxLength": 3},
            "on": {"type": "boolean"},
            "pair": {"type": "array", "prefixItems": [SMALL, SHORT], "items": False, "minItems": 1},
        },
        ["code", "Day", "mode", "n", "pair"],
        additionalProperties=False,
    ),
    tool(
        "find.tree",
        {"root": {"$ref": "#/$defs/node"}, "host": {"type": "string", "format": "ipv4"}},
        ["root"],
        **{
            "$defs": {
                "node": {
                    "type": "object",
                    "properties": {
                        "label": SHORT | {"type": ["string", "null"]},
                        "under": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1},
                    },
                    "required": ["label"],
                }
            }
        },
    ),
    CLOCK,
]
NAMED = [{"role": "system", "content": "You have find, find.tree and clock."}, QUESTION[1]]


def hurried(voice, source):
    """Biases with which a random model leaves its thought, and ends its reply, when it may."""
    ends = [
        "</s>",
        *(end for end in ("</think>", "<channel|>", "<|end|>", "<｜tool▁calls▁end｜>") if end in source),
    ]
    running_on = [token for text, token in voice.tokenizer.get_vocab().items() if ">Ċ" in text]
    return dict.fromkeys(running_on, -100) | {voice.id(end): 100 for end in ends if voice.id(end) is not None}


@pytest.mark.parametrize("name", CALLERS)
def test_a_random_model_that_must_call_gives_valid_calls(voices, name, source):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in STRICT}
    choices = ["required", *({"type": "function", "function": {"name": each}} for each in schemas)]
    cases = zip(itertools.cycle(voices), choices * 2 if name in OWN else choices[:2])
    for seed, (voice, choice) in enumerate(cases):
        if voice.kind == "plain" and name not in ("hermes", "llama", "mistral"):
            voice = voices[0]  # it could not guess the end of a thought that takes several tokens
        reply = voice.model(source).chat(
            NAMED,
            tools=STRICT,
            tool_choice=choice,
            chat_template_kwargs={"enable_thinking": voice.kind != "plain"},
            logit_bias=hurried(voice, source),
            seed=seed,
            max_tokens=600,
        )
        assert (reply, reply.finish_reason) == ("", "tool_calls"), voice.theirs.decode(reply.tokens)
        for function in functions(reply.tool_calls):
            checker = jsonschema.FormatChecker(["date", "ipv4"])
            jsonschema.validate(function["arguments"], schemas[function["name"]], format_checker=checker)
        if choice != "required":
            assert [function["name"] for function in functions(reply.tool_calls)] == [
                choice["function"]["name"]
            ]


@pytest.mark.parametrize("name", CALLERS)
def test_required_allows_the_templates_own_calls_and_no_others(voices, monkeypatch, name, source):
    writes = WRITES[name].split()
    # Gemma's published template writes null as Python does, and its grammar as JSON does.
    calls = [call("weather", ARGUMENTS | {"limit": 2.5}), *CALLS[1:] * ("several" in writes)]

    def attempt(voice, message):
        variables = {"enable_thinking": True} if "reasoning_content" in message else {}
        options = {"tools": TOOLS, "tool_choice": "required", "chat_template_kwargs": variables}
        text = unended(written(voice, name, source, message, **variables))
        return reply_to(monkeypatch, voice, source, text, **options)

    for voice in voices if name in OWN else voices[:1]:
        reply = attempt(voice, turn("", THOUGHT if "think" in writes else None, calls))
        assert functions(reply.tool_calls) == functions(calls)
    for wrong in (
        turn("No."),
        *(
            turn(calls=[call(*each)])
            for each in [("other", {}), ("weather", {"days": 1}), ("weather", {"city": "", "days": "x"})]
        ),
    ):
        with pytest.raises(Forbidden):
            attempt(voices[0], wrong)


@pytest.mark.parametrize("name", OWN)
def test_none_allows_an_answer_but_no_call(voices, monkeypatch, name, source):
    options = {"tools": TOOLS, "tool_choice": "none"}
    thought = THOUGHT if name in THINKERS else None
    for voice in voices:
        text = unended(written(voice, name, source, turn(ANSWER, thought)))
        reply = reply_to(monkeypatch, voice, source, text, **options)
        assert (reply, reply.reasoning) == (ANSWER, thought)
        with pytest.raises(Forbidden):
            reply_to(
                monkeypatch, voice, source, written(voice, name, source, turn(calls=CALLS[1:])), **options
            )


@pytest.mark.parametrize("name", THINKERS)
def test_a_schema_constrains_only_the_answer(voices, monkeypatch, name, source):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}

    def attempt(voice, message, end=None, tools=None):
        variables = {"enable_thinking": True} if "reasoning_content" in message else {}
        text = unended(written(voice, name, source, message, tools, **variables))
        options = {"json_schema": schema, "tools": tools, "chat_template_kwargs": variables}
        return reply_to(
            monkeypatch, voice, source, text[: end and text.index(end)].partition(answer), **options
        )

    for voice in voices:
        answer = '{"a": "é"}' if voice.kind != "plain" else '{"a": "<tool_call> <|end|>"}'
        for message in (turn(answer, THOUGHT), turn(answer)):
            assert attempt(voice, message).message == attempt(voice, message, tools=TOOLS).message == message
        assert functions(attempt(voice, turn("", THOUGHT, CALLS[1:]), tools=TOOLS).tool_calls) == functions(
            CALLS[1:]
        )
        for message, end in (
            (turn("Yes.", THOUGHT), None),
            (turn(answer, THOUGHT), "It is"),
            (turn(answer, THOUGHT), answer),
        ):
            with pytest.raises(Forbidden):
                attempt(voice, message, end)


def test_a_random_model_thinks_freely_and_then_answers_in_the_schema(voices):
    schema = {"type": "object", "properties": {"n": SMALL}, "required": ["n"]}
    voice = voices[1]
    options = {"chat_template_kwargs": {"enable_thinking": True}, "logit_bias": {voice.id("</think>"): 5}}
    for seed in range(5):
        reply = voice.model(TEMPLATES["xml"]).chat("Go", json_schema=schema, seed=seed, top_k=0, **options)
        jsonschema.validate(json.loads(reply), schema)
        assert reply.finish_reason == "stop"
        assert (reply.reasoning or "") == voice.theirs.decode(reply.tokens).partition("</think>")[0].strip()


def test_an_answer_may_begin_like_a_thought_or_with_a_line_end(voices, monkeypatch):
    voice, source = voices[2], TEMPLATES["hermes"]
    for seed in range(5):
        assert (
            reply_to(monkeypatch, voice, source, "<table>", seed, grammar='root ::= "<" [a-z]+ ">"')
            == "<table>"
        )
        text = "<think>a</think>\n\n\n b"
        assert reply_to(
            monkeypatch, voices[1], source, text, seed, grammar=Grammar.from_regex(r"\s+b")
        ).endswith(" b")
    with pytest.raises(Forbidden):  # a grammar that takes any text does not make a thought an answer
        reply_to(monkeypatch, voice, source, "<think>a", grammar=Grammar.from_regex(".+"))


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
def test_a_tools_schema_that_cannot_be_enforced_raises_at_the_call(voice, name, source):
    tools = [tool("f", {"a": {"not": {"type": "null"}}})]
    with pytest.raises(GrammarError, match=r"tool 'f'.*'not'"):
        voice.model(source).stream_chat("Go", tools=tools, tool_choice="required")
    assert voice.model(source).chat("Go", tools=tools, max_tokens=2).finish_reason == "length"
    if name != "hermes":
        with pytest.raises(GrammarError, match=r"'f'.*'ipv6'"):
            voice.model(source).stream_chat(
                "Go", tools=[tool("f", {"a": {"format": "ipv6"}})], tool_choice="required"
            )
        with pytest.raises(GrammarError, match="nothing fits"):
            impossible = tool("f", {"a": {"type": "string", "enum": [1]}}, ["a"])
            voice.model(source).stream_chat("Go", tools=[impossible], tool_choice="required")


@pytest.mark.parametrize("name", OWN)
def test_the_tool_that_llguidance_refuses_is_named(voice, source):
    tools = [CLOCK, tool("find", {"a": {"type": "integer", "minimum": 3, "maximum": 2}}, ["a"])]
    with pytest.raises(GrammarError, match=r"^In the tool 'find': "):
        voice.model(source).stream_chat(NAMED, tools=tools, tool_choice="required")


class Place(pydantic.BaseModel):
    city: str


class Route(pydantic.BaseModel):
    city: str
    then: "Route | None" = None


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize("parameters", [Place, Route, pydantic.TypeAdapter(Place)])
def test_parameters_may_come_from_pydantic(voice, monkeypatch, name, source, parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]

    def forced(arguments):
        text = unended(written(voice, name, source, turn(calls=[call("f", arguments)])))
        return reply_to(monkeypatch, voice, source, text, tools=tools, tool_choice="required")

    assert forced({"city": "Oslo"}).tool_calls[0]["function"]["arguments"] == {"city": "Oslo"}
    with pytest.raises(Forbidden):
        forced({})
    shown = voice.model("{{ tools[0].function.parameters.properties | first }}")
    assert voice.theirs.decode(shown.tokenize_chat("Go", tools=[tools[0]["function"]])) == "city"


def test_a_tool_without_parameters_may_describe_its_result(voice):
    tools = [{"name": "f", "strict": True, "return": {"type": "string"}}]
    assert voice.model(TEMPLATES["hermes"]).tokenize_chat("Go", tools=tools)


def forced_value(monkeypatch, voice, name, source, schema, value):
    """What a required call gives back when the model writes `value` for an argument that has `schema`."""
    text = unended(written(voice, name, source, turn(calls=[call("f", {"a": value})])))
    tools = [tool("f", {"a": schema}, ["a"], **{"$defs": {"whole": {"type": "integer"}}})]
    reply = reply_to(monkeypatch, voice, source, text, tools=tools, tool_choice="required")
    return reply.tool_calls[0]["function"]["arguments"]["a"]


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"allOf": [{"type": "integer"}, {"minimum": 1}]}, [1, 70], [0, -1]),
        ({"$ref": "#/$defs/whole", "maximum": 3}, [3, -70], [4]),
        ({"type": "integer", "anyOf": [{"minimum": 5}, {"maximum": -5}]}, [5, -5], [0, 4]),
        ({"type": "number", "minimum": 0.92, "allOf": [{"maximum": 0.95}]}, [0.93], [0.9]),
        ({"type": "number", "multipleOf": 0.5, "allOf": [{"maximum": 2.75}]}, [2.5], [2.7, 3]),
        (
            {"type": "number", "maximum": 2.75, "anyOf": [{"maximum": 1.25}, {"minimum": 2}]},
            [1.2, 2.7],
            [1.5],
        ),
        ({"anyOf": [False, {"type": "integer"}]}, [1], ["x", [1]]),
        ({"type": ["array", "integer"], "minItems": 1, "maxItems": 0}, [1], [[]]),
        ({"type": ["array", "integer"], "prefixItems": [{}], "items": False, "minItems": 2}, [1], [[1]]),
        ({"type": ["string", "integer"], "minLength": 3, "maxLength": 1}, [1], ["ab"]),
        ({"enum": ["a", "bb", "ccc", 7], "minLength": 2, "maxLength": 2}, ["bb", 7], ["a", "ccc"]),
        ({"enum": [[1], [2, 3]], "maxItems": 1}, [[1]], [[2, 3]]),
        ({"enum": [{"a": 1}, {"b": 1}], "required": ["b"]}, [{"b": 1}], [{"a": 1}]),
        ({"enum": [1, 2], "pattern": "a"}, [1, 2], [3]),
        (
            {"anyOf": [{"const": "a", "enum": ["b"]}, {"const": "c", "enum": ["c", "d"]}]},
            ["c"],
            ["a", "b", "d"],
        ),
    ],
)
def test_combined_schemas_hold_in_every_syntax(voice, monkeypatch, name, source, schema, valid, invalid):
    for value in valid:
        assert forced_value(monkeypatch, voice, name, source, schema, value) == value
    for value in invalid:
        with pytest.raises(Forbidden):
            forced_value(monkeypatch, voice, name, source, schema, value)


@pytest.mark.parametrize("name", ["xml", "gemma"])
@pytest.mark.parametrize(
    ("keyword", "constraint", "value"),
    [
        ("pattern", "^b", "a"),
        ("format", "uuid", "a"),
        ("items", {"type": "string"}, [1]),
        ("prefixItems", [{"type": "string"}], [1]),
        ("properties", {"a": {"type": "string"}}, {"a": 1}),
        ("additionalProperties", False, {"a": 1}),
    ],
)
def test_what_is_not_checked_beside_a_constant_is_named(voice, source, keyword, constraint, value):
    for listing in ({"enum": [value]}, {"const": value}):
        tools = [tool("f", {"a": listing | {keyword: constraint}}, ["a"])]
        with pytest.raises(GrammarError, match=f"'f'.*'{keyword}' beside"):
            voice.model(source).stream_chat("Go", tools=tools, tool_choice="required")


def test_an_unchecked_constant_still_types_a_free_call(voice, monkeypatch):
    source, tools = TEMPLATES["xml"], [tool("f", {"a": {"enum": ["1", 1], "pattern": "1"}})]
    text = written(voice, "xml", source, turn(calls=[call("f", {"a": "1"})]))
    assert reply_to(monkeypatch, voice, source, text, tools=tools).tool_calls[0]["function"]["arguments"] == {
        "a": "1"
    }


@pytest.mark.parametrize("name", ["xml", "gemma"])
def test_a_constant_may_hold_any_ascii_character(voice, monkeypatch, name, source):
    text = "".join(map(chr, range(1, 128)))
    assert forced_value(monkeypatch, voice, name, source, {"const": text}, text) == text
