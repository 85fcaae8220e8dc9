"""What the server answers, against what `Model` gives for the same request."""

import base64
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from agent_support import Voice, dictate, tool
from api_support import edited_gguf, random_tokens, script
from llama_cpp import Model
from own_templates import TEMPLATES
from server_support import CHAT, EMBED, HELLO, TEXT, serving


@pytest.fixture(scope="module")
def reference(tiny_gguf):
    return Model(tiny_gguf)


@pytest.fixture(scope="module")
def client(tiny_gguf):
    with serving(Model(tiny_gguf)) as client:
        yield client


def log_softmax(rows):
    rows = rows.astype(np.float64)
    return rows - np.log(np.exp(rows).sum(axis=-1, keepdims=True))


def test_a_chat(client, reference):
    options = {"seed": 3, "max_tokens": 12, "top_k": 7, "presence_penalty": 0.5}
    expected = reference.chat(HELLO, **options)
    reply = client.ask(CHAT, model="any name", messages=HELLO, user="me", stop=None, **options)
    assert reply["id"].startswith("chatcmpl-")
    assert (reply["object"], reply["model"]) == ("chat.completion", "tiny")
    assert reply["choices"] == [
        {"index": 0, "message": expected.message, "logprobs": None, "finish_reason": expected.finish_reason}
    ]
    assert reply["usage"].items() >= expected.usage.items()
    again = client.ask(CHAT, messages=HELLO, max_completion_tokens=1)["usage"]
    assert again["prompt_tokens_details"] == {"cached_tokens": again["prompt_tokens"] - 1}


def test_the_developer_speaks_as_the_system(client, reference):
    expected = reference.chat([{"role": "system", "content": "Be brief."}, *HELLO], seed=1, max_tokens=9)
    reply = client.ask(
        CHAT, messages=[{"role": "developer", "content": "Be brief."}, *HELLO], seed=1, max_tokens=9
    )
    assert reply["choices"][0]["message"]["content"] == expected


@pytest.mark.parametrize("prompt", ["The rain", [30, 31, 32], ["one", "two"], [[5, 6], [7]]])
def test_each_form_of_prompt_with_two_choices(client, reference, prompt):
    prompts = prompt if isinstance(prompt[0], list) or prompt == ["one", "two"] else [prompt]
    expected = [reference.generate(each, seed=seed, max_tokens=16) for each in prompts for seed in (4, 5)]
    reply = client.ask(TEXT, prompt=prompt, seed=4.0, n=2)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(expected))
    assert reply["usage"]["prompt_tokens"] == sum(each.usage["prompt_tokens"] for each in expected[::2])
    assert reply["usage"]["completion_tokens"] == sum(len(each.tokens) for each in expected)


def test_choices_without_a_seed_differ(client):
    assert len({choice["text"] for choice in client.ask(TEXT, prompt="a", n=4, temperature=2)["choices"]}) > 1


@pytest.mark.parametrize("seed", range(4))
def test_a_chats_chunks_join_to_its_reply(client, seed):
    body = {"messages": HELLO, "seed": seed, "n": 2, "max_tokens": 30, "stop": ["e"], "temperature": 1.5}
    body |= {"logprobs": True, "top_logprobs": 2}
    whole = client.ask(CHAT, **body)
    *chunks, last = client.chunks(CHAT, stream_options={"include_usage": True}, **body)
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], whole["usage"]["total_tokens"])
    assert {(chunk["id"], chunk["object"], chunk["usage"]) for chunk in chunks} == {
        (last["id"], "chat.completion.chunk", None)
    }
    for choice in whole["choices"]:
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert parts[0]["delta"]["role"] == "assistant"
        assert "".join(part["delta"].get("content", "") for part in parts) == choice["message"]["content"]
        assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [
            choice["finish_reason"]
        ]
        entries = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
        assert entries == choice["logprobs"]["content"]


@pytest.mark.parametrize("echo", [False, True])
def test_a_completions_chunks_join_to_its_reply(client, echo):
    body = {"prompt": "The wén", "seed": 1, "max_tokens": 25, "logprobs": 2, "echo": echo, "temperature": 1.5}
    (whole,) = client.ask(TEXT, **body)["choices"]
    parts = [chunk["choices"][0] for chunk in client.chunks(TEXT, **body)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    for name, column in whole["logprobs"].items():
        assert [item for part in parts for item in part["logprobs"][name]] == column


@pytest.mark.parametrize("has_bos", [False, True])
def test_each_echoed_logprob_belongs_to_its_own_token(tiny_gguf, tmp_path, has_bos):
    model = Model(edited_gguf(tiny_gguf, tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": has_bos}))
    text = "in the wén"
    ids = model.tokenize(text, add_bos=has_bos)
    rows = log_softmax(model.eval(ids, logits_all=True))
    expected = rows[np.arange(len(ids) - 1), ids[1:]].tolist()
    with serving(model) as client:
        (choice,) = client.ask(TEXT, prompt=text, echo=True, logprobs=1, max_tokens=0)["choices"]
        (of_ids,) = client.ask(TEXT, prompt=ids, echo=True, logprobs=1, max_tokens=1, temperature=0)[
            "choices"
        ]
    found = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"]) == (text, "length")
    assert found["tokens"] == ["in", " the", " w", "bytes:\\xc3", "bytes:\\xa9", "n"]
    assert found["text_offset"] == [0, 2, 6, 8, 8, 9]
    assert found["token_logprobs"] == pytest.approx(expected if has_bos else [None, *expected], abs=1e-5)
    assert [max(top.values()) for top in found["top_logprobs"][1:]] == pytest.approx(
        rows.max(1)[-6:-1], abs=1e-5
    )
    assert of_ids["logprobs"]["token_logprobs"] == pytest.approx([None, *expected, rows[-1].max()], abs=1e-5)


def test_a_completion_lists_its_end_token_and_a_chat_does_not(client, reference, monkeypatch):
    script(monkeypatch, [*reference.tokenize("a"), reference.token_eos])
    assert client.ask(TEXT, prompt="b", logprobs=0)["choices"][0]["logprobs"]["tokens"] == ["a", "<|im_end|>"]
    (entry,) = client.ask(CHAT, messages=HELLO, logprobs=True)["choices"][0]["logprobs"]["content"]
    expected = log_softmax(reference.eval(reference.tokenize_chat(HELLO)))[reference.tokenize("a")[0]]
    assert entry == {"token": "a", "bytes": [97], "logprob": pytest.approx(expected), "top_logprobs": []}


def test_a_suffix_is_put_between_the_marks_of_a_gap(tiny_gguf, tmp_path):
    keys = {f"tokenizer.ggml.fim_{name}_token_id": 10 + i for i, name in enumerate(("pre", "suf", "mid"))}
    model = Model(edited_gguf(tiny_gguf, tmp_path / "m.gguf", keys))
    ids = [10, *model.tokenize("def f("), 11, *model.tokenize("):"), 12]
    with serving(model) as client:
        (choice,) = client.ask(TEXT, prompt="def f(", suffix="):", seed=1)["choices"]
    assert choice["text"] == model.generate(ids, seed=1, max_tokens=16)


def test_a_bias_of_minus_100_and_ignore_eos_ban_tokens(client, reference):
    end = {str(reference.token_eos): 100}
    assert client.ask(TEXT, prompt="a", logit_bias=end)["usage"]["completion_tokens"] == 1
    assert client.ask(TEXT, prompt="a", logit_bias=end, ignore_eos=True)["usage"]["completion_tokens"] == 16
    all_but_a = {str(t): -100 for t in range(reference.n_vocab) if [t] != reference.tokenize("a")}
    assert (
        client.ask(TEXT, prompt="b", logit_bias=all_but_a, temperature=1000)["choices"][0]["text"] == "a" * 16
    )


SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA},
        {"grammar": 'root ::= "{\\"ok\\": " ("true" | "false") "}"'},
    ],
)
def test_a_schema_holds(client, fields):
    content = client.ask(CHAT, messages=HELLO, seed=1, **fields)["choices"][0]["message"]["content"]
    assert json.loads(content) in ({"ok": True}, {"ok": False})


def test_thoughts_and_tool_calls(tmp_path, monkeypatch):
    voice = Voice(tmp_path, "control")
    written = "".join(
        f'<tool_call>\n{{"name": "f", "arguments": {{"x": "é{i}"}}}}\n</tool_call>' for i in (0, 1)
    )
    dictate(monkeypatch, voice.encode(f"<think>\nHm.\n</think>\n\n{written}<|im_end|>"))
    body = {"messages": HELLO, "tools": [tool("f", {"x": {"type": "string"}})]}
    with serving(voice.model(TEMPLATES["hermes"])) as client:
        (choice,) = client.ask(CHAT, **body)["choices"]
        deltas = [chunk["choices"][0]["delta"] for chunk in client.chunks(CHAT, **body)]
        (alone,) = client.ask(CHAT, parallel_tool_calls=False, **body)["choices"]
        message, calls = choice["message"], choice["message"]["tool_calls"]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "1"} for call in calls]
        client.ask(CHAT, **body | {"messages": [*HELLO, message, *results]})
    assert (choice["finish_reason"], message["content"], message["reasoning_content"]) == (
        "tool_calls",
        None,
        "Hm.",
    )
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"x": "é0"}, {"x": "é1"}]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Hm."
    assert [call for delta in deltas for call in delta.get("tool_calls", [])] == [
        {"index": index} | call for index, call in enumerate(calls)
    ]
    assert alone["message"]["tool_calls"] == calls[:1]


def test_the_template_gets_its_variables(tiny_gguf, reference):
    with serving(Model(tiny_gguf, chat_template="{{ word }} {{ reasoning_effort }}")) as client:
        body = {"chat_template_kwargs": {"word": "{{ 7*7 }}"}, "reasoning_effort": "low"}
        reply = client.ask(CHAT, messages=HELLO, seed=1, max_tokens=9, **body)
    assert reply["choices"][0]["message"]["content"] == reference.generate(
        "{{ 7*7 }} low", seed=1, max_tokens=9
    )


def test_embeddings(client, reference):
    texts = ["one", "the other", random_tokens(9)]
    expected = reference.embed(texts)
    reply = client.ask(EMBED, input=texts)
    assert [(item["index"], item["embedding"]) for item in reply["data"]] == list(
        enumerate(expected.tolist())
    )
    assert (
        reply["usage"]["prompt_tokens"]
        == len(reference.tokenize("one") + reference.tokenize("the other")) + 9
    )
    (packed,) = client.ask(EMBED, input="one", encoding_format="base64", dimensions=8)["data"]
    start = expected[0, :8] / np.linalg.norm(expected[0, :8])
    assert_allclose(np.frombuffer(base64.b64decode(packed["embedding"]), "<f4"), start, atol=1e-6)


def test_a_huge_text_is_cut_like_a_long_one(client, reference):
    (item,) = client.ask(EMBED, input="a b " * 10**6, truncate=True)["data"]
    assert item["embedding"] == reference.embed("a b " * 1000, truncate=True).tolist()


def test_an_encoder_serves_embeddings_alone(tmp_path):
    from hf_models import converted
    from test_bert import make_bert

    model = Model(converted(make_bert(tmp_path / "model")))
    with serving(model) as client:
        assert client.ask(EMBED, input="a b")["data"][0]["embedding"] == model.embed("a b").tolist()
        message = client.post(CHAT, json={"messages": HELLO}).json()["error"]["message"]
    assert message.startswith("The model is an encoder")
    assert message.endswith("Use /v1/embeddings.")


def test_models_and_health(client):
    (card,) = client.get("/v1/models").json()["data"]
    assert (card["id"], card["object"], card["max_model_len"]) == ("tiny", "model", 512)
    assert client.get("/v1/models/tiny").json() == card
    assert client.get("/v1/models/other").json()["error"]["code"] == "model_not_found"
    assert client.get("/health").json() == {"status": "ok"}
    assert client.head("/health").status_code == 200


def test_metrics_count_requests_and_tokens(tiny_gguf):
    with serving(Model(tiny_gguf)) as client:
        for _ in range(2):
            client.ask(TEXT, prompt=random_tokens(40), max_tokens=5, ignore_eos=True)
        client.post(TEXT, json={})
        figures = client.await_idle()
    assert (figures[f"requests_total {TEXT} 200"], figures[f"requests_total {TEXT} 400"]) == (2, 1)
    assert [figures[f"{kind}_tokens_total"] for kind in ("computed", "reused", "generated")] == [49, 39, 10]


IMAGE = {"type": "image_url", "image_url": {"url": "file:///no/such.png"}}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b'"\xff"', "not valid JSON"),
        (CHAT, b"[" * 100_000, "nested too deeply"),
        (CHAT, b"[]", "a JSON object"),
        (CHAT, {}, "no 'messages'"),
        (CHAT, {"messages": "Hello"}, "messages must be a list"),
        (CHAT, {"messages": []}, "at least one message"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "only 'text'"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        (CHAT, {"messages": HELLO, "top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"messages": HELLO, "functions": [{}]}, "Use tools"),
        (CHAT, {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"tools": []}}, "argument of its own"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "xml"}}, "'json_schema', not 'xml'"),
        (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, "needs json_schema"),
        (CHAT, {"messages": HELLO, "stream": "yes"}, "true or false"),
        (TEXT, {"prompt": ""}, "no tokens"),
        (TEXT, {"prompt": [1, 10**6]}, "prompt[1]"),
        (TEXT, {"prompt": "a", "temperature": float("nan")}, "temperature"),
        (TEXT, {"prompt": "a", "max_tokens": True}, "max_tokens"),
        (TEXT, {"prompt": "a", "n": 129}, "from 1 to 128"),
        (TEXT, {"prompt": ["a"] * 1025, "n": 2}, "may have 1,024"),
        (TEXT, {"prompt": [[5] * 500] * 2, "n": 128, "echo": True, "logprobs": 20}, "split the request"),
        (TEXT, {"prompt": "a b " * 10**6}, "first 65,536 already overflow"),
        (CHAT, {"messages": [{"role": "user", "content": "a b " * 10**6}]}, "first 65,536 already overflow"),
        (EMBED, {"input": "a b " * 10**6}, "first 65,536 already overflow"),
        (TEXT, {"prompt": "a", "best_of": 2}, "best_of"),
        (TEXT, {"prompt": "a", "stop": ["b"] * 65}, "up to 64"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "fill gaps"),
        (TEXT, {"prompt": "a", "grammar": "root ::= other", "stream": True}, "other"),
        (EMBED, {"input": 5}, "a text, token ids"),
        (EMBED, {"input": []}, "an empty list"),
        (EMBED, {"input": "a", "dimensions": 65}, "from 1 to 64"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_is_told_its_fault(client, path, body, cause):
    response = client.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


def test_a_prompt_that_is_too_long_has_openais_code(client):
    error = client.post(TEXT, json={"prompt": [5] * 600}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "600" in error["message"]
    assert "512" in error["message"]


def test_a_wrong_path_or_method_has_the_same_shape(client):
    for response, status in [
        (client.post("/chat/completions"), 404),
        (client.get(CHAT), 405),
        (client.get("/docs"), 404),
    ]:
        assert response.status_code == status
        assert CHAT in response.json()["error"]["message"]


def test_no_request_opens_a_file_or_a_url(client, tmp_path):
    (grammar := tmp_path / "a.gbnf").write_text('root ::= "a"')
    (schema := tmp_path / "a.json").write_text('{"const": 1}')
    own_url = f"http://127.0.0.1:{client.port}{TEXT}"
    n_before = sum(value for name, value in client.await_idle().items() if name.startswith("requests_total"))
    bodies = [{"grammar": str(grammar)}, {"json_schema": str(schema)}]
    bodies += [{"json_schema": {"$ref": where}} for where in (schema.as_uri(), str(schema), own_url)]
    assert [client.post(TEXT, json={"prompt": "a"} | body).status_code for body in bodies] == [400] * 5
    assert client.ask(TEXT, prompt="a", model=str(tmp_path / "other.gguf"))["model"] == "tiny"
    n_after = sum(value for name, value in client.await_idle().items() if name.startswith("requests_total"))
    assert n_after == n_before + 6


def test_the_api_key(tiny_gguf):
    with serving(Model(tiny_gguf), api_key="secret") as client:
        for header in (b"", b"secret", b"Bearer secre", b"Bearer \xe9", b"Basic secret"):
            for response in (
                client.post(TEXT, json={"prompt": "a"}, headers={"Authorization": header}),
                client.get("/v1/models", headers={"Authorization": header}),
                client.get("/metrics", headers={"Authorization": header}),
            ):
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert client.get("/health").status_code == 200
        assert client.get("/v1/models", headers={"Authorization": "bearer secret"}).status_code == 200
