"""The server under many clients, rude ones, its limits and signals."""

import gc
import json
import logging
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import server_support
from api_support import DEADLINE, Spy, random_tokens, run_python
from command_support import command_runner
from llama_cpp import EngineError, Model
from llama_cpp.grammar.matcher import Matcher
from llama_cpp.server import create_app, exchange, running
from server_support import CHAT, EMBED, HELLO, TEXT, Client, serving, serving_command
from tiny_models import write_llama

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True}
CUT = "llama-cpp: The drain is over, so the open requests fail.\n"


@pytest.fixture(scope="module")
def long_gguf(tmp_path_factory):
    """A generation to the end of its context outlasts any test."""
    return write_llama(tmp_path_factory.mktemp("long") / "long.gguf", n_ctx_train=1 << 20)


@pytest.fixture
def run(capsys, monkeypatch):
    return command_runner(capsys, monkeypatch)


def count_alive(kind):
    gc.collect()
    return sum(type(each) is kind for each in gc.get_objects())


def status_of(connection):
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


@pytest.mark.parametrize("fields", [{}, {"n_ctx": 150}, {"n_seq_max": 3}, {"draft": "ngram"}])
def test_sixteen_clients_each_get_what_they_would_alone(tiny_gguf, fields):
    prompts = [random_tokens(40) + random_tokens(i + 1, i) for i in range(16)]
    reference = Model(tiny_gguf)
    expected = [reference.generate(prompt, seed=i, max_tokens=60) for i, prompt in enumerate(prompts)]
    with serving(Model(tiny_gguf, **fields)) as client, ThreadPoolExecutor(16) as pool:

        def ask(i):
            body = {"prompt": prompts[i], "seed": i, "max_tokens": 60}
            replies = client.chunks(TEXT, **body) if i % 2 else [client.ask(TEXT, **body)]
            return "".join(reply["choices"][0]["text"] for reply in replies)

        assert list(pool.map(ask, range(16))) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot(long_gguf, stream):
    with serving(Model(long_gguf, n_seq_max=2)) as client:
        connections = [client.begin(TEXT, ENDLESS | {"stream": stream}) for _ in range(3)]
        client.await_metrics(running_sequences=2, waiting_sequences=1)
        for connection in connections:
            connection.close()
        assert client.await_idle()[f"requests_total {TEXT} 499"] == 3
        client.ask(TEXT, prompt="a")


def test_one_request_cannot_take_every_slot_or_a_matcher_for_each_choice(long_gguf):
    n_before = count_alive(Matcher)
    with serving(Model(long_gguf, n_seq_max=4)) as client:
        with client.begin(
            TEXT, {"prompt": "a", "max_tokens": -1, "n": 100, "grammar": "root ::= [a-z]{90000}"}
        ):
            client.await_metrics(running_sequences=2)
            reply = client.ask(TEXT, prompt=["a"] * 50, max_tokens=2, grammar='root ::= "b"')
            assert [choice["text"] for choice in reply["choices"]] == ["b"] * 50
            assert count_alive(Matcher) - n_before == 2
        client.await_idle()


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="the system has no such timeout")
def test_the_system_is_told_to_drop_a_client_that_reads_nothing():
    listener = running.listen("127.0.0.1", 0)
    with listener, socket.create_connection(listener.getsockname()), listener.accept()[0] as connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 60_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_leave_through_middleware(long_gguf, monkeypatch, capfd, stream):
    def with_middleware(model):
        app = create_app(model)
        app.middleware("http")(lambda request, call_next: call_next(request))
        return app

    monkeypatch.setattr(server_support, "create_app", with_middleware)
    with serving(Model(long_gguf)) as client:
        with client.begin(TEXT, ENDLESS | {"stream": stream}):
            client.await_metrics(running_sequences=1)
        client.await_idle()
    assert capfd.readouterr().err == ""


def test_a_full_queue_refuses_before_the_body_has_come(long_gguf):
    with serving(Model(long_gguf), max_queue=2) as client:
        with client.begin(TEXT, ENDLESS), client.begin(TEXT, ENDLESS):
            client.await_metrics(open_requests=2)
            assert status_of(client.begin(TEXT, b"", n_declared=100)) == 429
            response = client.post(TEXT, json={"prompt": "a"})
            assert (response.headers["retry-after"], response.json()["error"]["code"]) == ("1", "queue_full")
            assert client.get("/health").status_code == 200
        client.await_idle()
        client.ask(TEXT, prompt="a")


def test_a_large_body_is_refused_before_it_has_come(tiny_gguf):
    with serving(Model(tiny_gguf), max_body_bytes=100) as client:
        assert status_of(client.begin(TEXT, b"", n_declared=101)) == 413
        assert client.post(TEXT, content=iter([b" " * 60] * 2)).json()["error"]["code"] == "request_too_large"
        assert client.post(TEXT, content=b'{"prompt": "a"}'.ljust(100)).status_code == 200


def test_a_body_that_never_comes_loses_its_place(tiny_gguf, monkeypatch):
    monkeypatch.setattr(exchange, "STALL_SECONDS", 0.05)
    with serving(Model(tiny_gguf)) as client:
        assert status_of(client.begin(TEXT, b"{", n_declared=10)) == 408
        client.await_idle()


@pytest.mark.parametrize("error", [EngineError("It broke."), KeyError("a fault of ours")])
def test_a_failed_step_is_reported_and_the_server_goes_on(tiny_gguf, caplog, error):
    model = Model(tiny_gguf)

    def fail_soon():
        spy = Spy(model)

        def fail(tokens):
            if len(spy.batches) > 3:
                raise error

        spy.before_decode = fail
        return spy

    with serving(model) as client, caplog.at_level(logging.ERROR):
        spy = fail_soon()
        assert client.events(TEXT, **ENDLESS)[-1]["error"]["type"] == "server_error"
        spy.before_decode = lambda tokens: None
        client.await_idle()
        client.ask(TEXT, prompt="a")
        fail_soon()
        assert client.post(TEXT, json=ENDLESS).status_code == 500
    assert [record.exc_info[1] for record in caplog.records] == [error, error]


def test_closing_the_model_ends_open_requests(long_gguf):
    model = Model(long_gguf)
    with serving(model) as client:
        connection = client.begin(TEXT, ENDLESS)
        client.await_metrics(running_sequences=1)
        model.close()
        assert status_of(connection) == 503
        assert client.get("/health").status_code == client.post(TEXT, json={"prompt": "a"}).status_code == 503


def test_sigterm_drains(tiny_gguf):
    body = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "seed": 1, "n": 8}
    with serving_command(tiny_gguf, "-t", 1, "-np", 2) as (process, client):
        expected = client.ask(TEXT, **body)["usage"]["total_tokens"]
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        with client.stream("POST", TEXT, json=body) as response:
            process.send_signal(signal.SIGTERM)
            *_, usage, done = filter(None, response.iter_lines())
        assert (json.loads(usage[6:])["usage"]["total_tokens"], done) == (expected, "data: [DONE]")
        assert process.communicate(timeout=DEADLINE) == ("", "")
        assert process.returncode == 0


def test_a_drain_takes_no_new_client_and_ends_at_a_second_ctrl_c(long_gguf):
    with serving_command(long_gguf, "-t", 1) as (process, client), client.begin(TEXT, ENDLESS) as connection:
        client.await_metrics(running_sequences=1)
        process.send_signal(signal.SIGINT)
        with pytest.raises(httpx.TransportError):
            client.await_metrics(running_sequences=0)
        with pytest.raises(ConnectionRefusedError):
            client.begin(TEXT, ENDLESS)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=DEADLINE) == ("", CUT)
        assert (process.returncode, status_of(connection)) == (130, 503)


def test_a_drain_has_a_limit(long_gguf):
    with serving_command(long_gguf, "--drain-seconds", 0) as (process, client):
        with client.stream("POST", TEXT, json=ENDLESS | {"stream": True}) as response:
            process.terminate()
            *_, last = filter(None, response.iter_lines())
        assert json.loads(last[6:])["error"]["type"] == "server_error"
        assert process.communicate(timeout=DEADLINE) == ("", CUT)
        assert process.returncode == 0


def test_what_keeps_the_server_from_starting_is_one_line(run, tiny_gguf, tmp_path):
    (broken := tmp_path / "broken.jinja").write_text("{{ m.content }")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in [
            (["--port", taken.getsockname()[1]], "in use"),
            (["--port", 0, "--chat-template-file", broken], "template is broken"),
            (["--port", 65536], "--port must be"),
            (["--port", 0, "--api-key", ""], "--api-key must be"),
            (["--port", 0, "--max-queue", 0], "--max-queue must be"),
        ]:
            status, out, err = run("serve", tiny_gguf, *flags)
            assert (status, out, err.count("\n")) == (1, "", 1)
            assert cause in err


def test_a_missing_extra_is_named(tiny_gguf):
    code = """
        import sys
        sys.modules["fastapi"] = None
        from llama_cpp.cli import main
        sys.exit(main(["serve", sys.argv[1]]))
    """
    result = run_python(code, tiny_gguf)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "[server]" in result.stderr


JUNK = [None, True, -1, 1.5, 10**30, "", "x", "\ud800", [], [[]], [None], [{}], [1, "a"], {}, {"type": []}]
JUNK += [
    {"type": "json_schema", "json_schema": 1},
    [{"role": "user", "content": [7]}],
    {"5": []},
    {"a": {"b": 1}},
]
FIELDS = """
    messages prompt input tools tool_choice response_format stop seed logit_bias n stream stream_options echo
    suffix logprobs top_logprobs max_tokens temperature grammar json_schema chat_template_kwargs dimensions
    encoding_format reasoning_effort best_of
"""


def sound_request(rng):
    common = {"max_tokens": rng.randrange(12), "stream": rng.random() < 0.5, "n": rng.choice([1, 1, 2])}
    prompt = random_tokens(40)[: rng.randrange(40)] + random_tokens(rng.randrange(1, 30), rng.randrange(999))
    schema = {"type": "object", "properties": {f"k{rng.randrange(999)}": {"type": "integer"}}}
    return rng.choice(
        [
            (TEXT, common | {"prompt": prompt}),
            (TEXT, common | {"prompt": prompt, "echo": True, "logprobs": 2}),
            (CHAT, common | {"messages": [{"role": "user", "content": str(rng.random())}], "logprobs": True}),
            (CHAT, common | {"messages": HELLO, "json_schema": schema}),
            (EMBED, {"input": [prompt, "a text"]}),
        ]
    )


def test_any_value_in_any_field_is_served_or_refused(tiny_gguf):
    bodies = {TEXT: {"prompt": "a"}, CHAT: {"messages": HELLO}, EMBED: {"input": "a"}}
    with serving(Model(tiny_gguf, n_threads=1)) as client:
        for path, body in bodies.items():
            for name in FIELDS.split():
                for value in JUNK:
                    response = client.post(path, content=json.dumps({"max_tokens": 1} | body | {name: value}))
                    assert response.status_code in (200, 400), (path, name, value)


def test_two_thousand_mixed_requests_leave_no_trace(long_gguf):
    local = threading.local()

    def one(index):
        rng = random.Random(index)
        path, body = sound_request(rng)
        if not hasattr(local, "client"):
            clients.append(own := Client(client.port))
            local.client = own
        if index % 10 == 3:  # malformed
            data = json.dumps(body | {"prompt": {}, "messages": rng.choice(JUNK), "input": 5})
            assert local.client.post(path, content=data[: rng.choice([None, 9])]).status_code == 400
        elif index % 10 == 7:  # abandoned: half sent, sent, or half answered
            how = rng.randrange(3)
            with client.begin(
                TEXT, ENDLESS | {"stream": how == 2}, n_declared=999 * (how == 0)
            ) as connection:
                if how == 2:
                    connection.recv(1)
        else:
            (local.client.chunks if body.pop("stream", False) else local.client.ask)(path, **body)

    clients, memory = [], []
    with (
        serving_command(long_gguf, "-t", 1, "-c", 20_000, "-np", 8) as (process, client),
        ThreadPoolExecutor(12) as pool,
    ):
        for start in range(0, 2000, 500):
            list(pool.map(one, range(start, start + 500)))
            figures = client.await_idle()
            memory.append(figures.get("process_resident_memory_bytes", 0))
        for each in clients:
            each.close()
        process.terminate()
        assert process.communicate(timeout=DEADLINE) == ("", "")
    statuses = {name.split()[-1] for name in figures if name.startswith("requests_total")}
    assert statuses == {"200", "400", "499"}
    assert memory[-1] - memory[1] < 4 << 20, memory  # 4 KiB for each of the last thousand
