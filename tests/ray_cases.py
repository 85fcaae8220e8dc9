"""Batch jobs and Ray Serve on a cluster of two nodes, both on this machine's loopback address."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest
import ray

from command_support import command_runner
from llama_cpp import Model
from llama_cpp.cli import batch

ROOT = Path(__file__).resolve().parents[1]
NODE = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "node_ip_address": "127.0.0.1"}


@pytest.fixture(scope="module")
def ray_folder():
    """Not under pytest's own, whose path is too long for a socket."""
    folder = tempfile.mkdtemp()
    with patch.dict(os.environ, RAY_TMPDIR=folder):
        yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def cluster(ray_folder):
    from ray.cluster_utils import Cluster

    from llama_cpp.jobs.cluster import loopback_only

    with loopback_only():
        cluster = Cluster(shutdown_at_exit=False)
        try:
            cluster.add_node(include_dashboard=False, no_monitor=True, include_log_monitor=False, **NODE)
            cluster.add_node(**NODE)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Gives the status, the records and standard error."""
    command = command_runner(capsys, monkeypatch)
    monkeypatch.chdir(tmp_path)

    def run(model, lines, *flags):
        write_lines(Path("in.jsonl"), lines)
        status, out, told = command("batch", model, "in.jsonl", "out.jsonl", "--overwrite", "-q", *flags)
        assert out == ""
        return status, read_lines(Path("out.jsonl")) if status != 1 else None, told

    return run


def prompts(n):
    return [{"prompt": f"the wall {i}", "seed": i, "max_tokens": 3 + i % 7} for i in range(n)]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def before_each_exchange(monkeypatch, action):
    """Have the actors call `action(lines, n_calls)`. A nested function is sent to them as code."""

    def open_worker(args, share):
        from llama_cpp.cli.batch import _open_worker

        worker, calls = _open_worker(args, share), []
        exchange = worker.exchange

        def watched(lines):
            calls.append(None)
            action(lines, len(calls))
            return exchange(lines)

        worker.exchange = watched
        return worker

    monkeypatch.setattr(batch, "_open_worker", open_worker)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_serve_replicas(cluster, tiny_gguf):
    from ray import serve

    build = runpy.run_path(str(ROOT / "examples/ray_serve.py"))["build"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    messages = [{"role": "user", "content": "Hello"}]
    ray.init(cluster.address, log_to_driver=False)
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port}, proxy_location="HeadOnly")
        serve.run(build({"model": str(tiny_gguf), "replicas": "2"}))
        deployment = serve.status().applications["default"].deployments["llama_cpp"]
        assert deployment.replica_states == {"RUNNING": 2}

        with httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=120, trust_env=False) as client:

            def streamed(seed):
                body = {"messages": messages, "seed": seed, "max_tokens": 20, "stream": True}
                with client.stream("POST", "/chat/completions", json=body) as reply:
                    *events, last = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
                assert last == "[DONE]"
                return "".join(json.loads(each)["choices"][0]["delta"].get("content", "") for each in events)

            with ThreadPoolExecutor(8) as threads:
                texts = list(threads.map(streamed, range(16)))
            assert client.post("/completions", json={}).json()["error"]["type"] == "invalid_request_error"
        with Model(tiny_gguf) as model:
            assert texts == [model.chat(messages, seed=seed, max_tokens=20) for seed in range(16)]
    finally:
        serve.shutdown()
        ray.shutdown()


def test_a_model_that_does_not_open_is_one_line(cluster, run):
    status, _, told = run("missing.gguf", prompts(1), "--ray", cluster.address)
    assert status == 1
    assert told == (
        f"llama-cpp: error: On the node {socket.gethostname()}: The file 'missing.gguf' does not exist.\n"
    )


def test_a_model_that_kills_its_actors_ends_the_job(cluster, run, tiny_gguf, monkeypatch):
    monkeypatch.setattr(batch, "_open_worker", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    status, _, told = run(tiny_gguf, prompts(1), "--ray", cluster.address)
    assert status == 1 and "error: An actor died 3 times before it had opened the model" in told


def test_an_address_where_nothing_listens_is_one_line(run, tiny_gguf):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, told = run(tiny_gguf, prompts(1), "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert status == 1 and "Cannot use Ray at" in told and len(told.splitlines()) == 1


def test_a_line_that_kills_every_actor_fails_alone(cluster, run, tiny_gguf, monkeypatch):
    lines = prompts(12)
    lines[4]["id"] = "fatal"
    _, expected, _ = run(tiny_gguf, lines)

    def die(lines, _):
        if any(b"fatal" in line.data for line in lines):
            os.kill(os.getpid(), signal.SIGKILL)

    before_each_exchange(monkeypatch, die)
    status, records, _ = run(tiny_gguf, lines, "--ray", cluster.address, "-np", 2)
    fatal = records.pop(4)
    assert (status, fatal["id"], fatal["error"]["code"]) == (3, "fatal", "worker_died")
    assert records == expected[:4] + expected[5:]


def test_killing_a_worker_and_a_node_loses_no_line(cluster, run, tiny_gguf, tmp_path, monkeypatch):
    """It comes after the others that use the cluster, which it leaves with one node."""
    lines = [*prompts(100), {"input": "the wall"}, {"messages": 3}]
    shutil.copy(tiny_gguf, "here.gguf")  # the nodes have another working folder
    _, expected, _ = run("here.gguf", lines)
    (node,) = cluster.worker_nodes
    node_id, raylet = node.node_id, node.all_processes["raylet"][0].process.pid
    killed_worker, killed_node = tmp_path / "worker", tmp_path / "node"

    def die(_, n_calls):
        """Each dies with some lines done and others in hand. Neither may end the job before that."""
        is_doomed_node = ray.get_runtime_context().get_node_id() == node_id
        mark = killed_node if is_doomed_node else killed_worker
        if n_calls == 3 and not mark.exists():
            mark.touch()
            if is_doomed_node:
                os.kill(raylet, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        deadline = time.monotonic() + 120
        while n_calls == 4 and not killed_node.exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    before_each_exchange(monkeypatch, die)
    status, records, told = run("here.gguf", lines, "--ray", cluster.address, "-np", 2)
    assert killed_worker.exists() and killed_node.exists() and told.count("An actor was lost") >= 2
    assert (status, records) == (3, expected)
    assert [each["line"] for each in records if each["error"]] == [102]


def test_local_starts_a_cluster(ray_folder, run, tiny_gguf):
    _, expected, _ = run(tiny_gguf, prompts(10))
    command = [sys.executable, "-m", "llama_cpp", "batch", tiny_gguf, "in.jsonl", "ray.jsonl", "-q"]
    child = subprocess.run([*command, "--ray", "local"], capture_output=True, text=True)
    assert (child.returncode, child.stdout) == (0, ""), child.stderr
    assert child.stderr.endswith("llama-cpp: 'ray.jsonl' has all 10 line(s). None failed.\n")
    assert read_lines(Path("ray.jsonl")) == expected
