"""Servers on a free port of the loopback, in this process or as the command, and ways to talk to them."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from api_support import DEADLINE
from llama_cpp.server import create_app, running

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HELLO = [{"role": "user", "content": "Hello"}]


class Client(httpx.Client):
    def __init__(self, port):
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=DEADLINE, trust_env=False)
        self.port = port

    def ask(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        response = self.post(path, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        *events, rest = response.text.split("\n\n")
        assert rest == ""
        assert all(event.startswith("data: ") for event in events)
        return [event[6:] if event == "data: [DONE]" else json.loads(event[6:]) for event in events]

    def chunks(self, path, **body):
        *chunks, last = self.events(path, **body)
        assert last == "[DONE]"
        return chunks

    def begin(self, path, body, n_declared=None):
        """A socket on which a request was sent, and nothing is read yet."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), DEADLINE)
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {n_declared or len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def metrics(self):
        figures = {}
        for family in text_string_to_metric_families(self.get("/metrics").text):
            for sample in family.samples:
                name = sample.name.removeprefix("llama_cpp_")
                figures[" ".join([name, *sample.labels.values()])] = sample.value
        return figures

    def await_metrics(self, **expected):
        deadline = time.monotonic() + DEADLINE
        while not expected.items() <= (figures := self.metrics()).items():
            assert time.monotonic() < deadline, {name: figures[name] for name in expected}
            time.sleep(0.01)
        return figures

    def await_idle(self):
        return self.await_metrics(open_requests=0, running_sequences=0, waiting_sequences=0)


@contextmanager
def serving(model, **options):
    is_ready = threading.Event()
    server = running.Server(create_app(model, **options), 0, is_ready.set, model.close)
    with running.listen("127.0.0.1", 0) as listener, Client(listener.getsockname()[1]) as client:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert is_ready.wait(DEADLINE)
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(DEADLINE)


@contextmanager
def serving_command(source, *flags):
    command = [sys.executable, "-m", "llama_cpp", "serve", source, "--port", 0, *flags]
    with subprocess.Popen(
        map(str, command), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            line = process.stderr.readline()
            announced = re.fullmatch(r"llama-cpp: Serving \S+ at http://127\.0\.0\.1:(\d+)/v1\n", line)
            assert announced, line
            with Client(int(announced[1])) as client:
                yield process, client
        finally:
            process.kill()
