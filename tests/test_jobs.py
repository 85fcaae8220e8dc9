"""`llama-cpp batch` on one machine."""

import gzip
import itertools
import json
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from command_support import command_runner
from llama_cpp import Model, cli
from llama_cpp.errors import ArgumentError, EngineError
from llama_cpp.jobs import Worker, job, sizing, worker
from llama_cpp.jobs.input_file import MAX_LINE_BYTES, InputFile
from llama_cpp.jobs.journal import Journal
from llama_cpp.safe_files import locked
from llama_cpp.scheduling.batcher import Batcher
from tiny_models import write_llama

RELEASED = Path(__file__).parent / "released"
MESSAGES = [{"role": "user", "content": "Hello"}]
NO_END = {"0": -100, "2": -100}  # bans the tokens that end a text


def prompts(n):
    return [{"id": i, "prompt": f"the wall {i}", "seed": i, "max_tokens": 3 + i % 7} for i in range(n)]


def request(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}


class Batch:
    """A job's files, and the command on them."""

    def __init__(self, run, model, folder):
        self._run, self.model = run, model
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.journal = folder / "out.jsonl.journal"

    def write(self, lines):
        encoded = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines]
        self.input.write_bytes(b"".join(line + b"\n" for line in encoded))

    def run(self, *flags):
        status, out, self.told = self._run("batch", self.model, self.input, self.output, "-t", 1, *flags)
        assert out == ""
        return status

    def records(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def answer(self, lines, *flags, status=0):
        self.write(lines)
        assert self.run("--overwrite", *flags) == status, self.told
        return self.records()

    def refusal(self, *flags):
        assert self.run(*flags) == 1
        (line,) = self.told.splitlines()
        return line


@pytest.fixture
def batch(capsys, monkeypatch, tiny_gguf, tmp_path):
    return Batch(command_runner(capsys, monkeypatch), tiny_gguf, tmp_path)


@pytest.fixture(scope="module")
def model(tiny_gguf):
    with Model(tiny_gguf, n_threads=1) as model:
        yield model


@pytest.fixture
def computed(monkeypatch):
    """The numbers of the lines that reach the model."""
    numbers, exchange = [], Worker.exchange

    def counted(self, lines):
        numbers.extend(line.number for line in lines)
        return exchange(self, lines)

    monkeypatch.setattr(Worker, "exchange", counted)
    return numbers


def texts_of(model, lines):
    return [
        model.generate(each["prompt"], seed=each["seed"], max_tokens=each["max_tokens"]) for each in lines
    ]


def interrupt(batch, n_lines, *flags):
    """Run until the journal has that many results, and press Ctrl-C."""
    append = Journal.append

    def stopping(self, results):
        append(self, results[: n_lines - self.n_done])
        if self.n_done == n_lines:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "append", stopping)
        assert batch.run(*flags) == cli.EXIT_INTERRUPTED


def test_plain_lines_get_what_the_library_gives(batch, model):
    text, chat, vector, several, vectors = batch.answer(
        [
            {"id": 7, "prompt": "the wall", "seed": 1, "logit_bias": NO_END, "url": "a note of the user's"},
            {"custom_id": "é\ud800", "messages": MESSAGES, "seed": 2, "max_tokens": 9},
            {"input": "the wall", "prompt": None},
            {"prompt": "the", "n": 2, "seed": 3, "max_tokens": 4},
            {"input": ["a", "the wall"]},
        ]
    )
    expected = model.generate("the wall", seed=1, logit_bias={0: -np.inf, 2: -np.inf})
    assert len(expected.tokens) == 256
    usage = dict(expected.usage)
    assert text == {
        "line": 1,
        "id": 7,
        "text": expected,
        "finish_reason": "length",
        "usage": usage,
        "error": None,
    }
    assert (chat["custom_id"], chat["text"]) == ("é\ud800", model.chat(MESSAGES, seed=2, max_tokens=9))
    assert vector["embedding"] == vectors["embeddings"][1] == model.embed("the wall").tolist()
    assert [each["text"] for each in several["choices"]] == [
        model.generate("the", seed=seed, max_tokens=4) for seed in (3, 4)
    ]
    assert "5/5" in batch.told and batch.told.endswith("has all 5 line(s). None failed.\n")


def test_openai_lines_get_openais_records(batch, model):
    records = batch.answer(
        [
            request("a", "/v1/chat/completions", messages=MESSAGES, seed=1, max_completion_tokens=5),
            request("b", "/v1/completions", prompt="the", logit_bias=NO_END),
            request("c", "/v1/embeddings", input="the"),
            request("d", "/v1/completions", prompt="wall " * 600),
            b"{",
        ],
        status=3,
    )
    assert all(each.keys() == {"line", "id", "custom_id", "response", "error"} for each in records)
    assert [each["custom_id"] for each in records] == ["a", "b", "c", "d", None]
    assert [each["response"]["status_code"] for each in records] == [200, 200, 200, 400, 400]
    assert len({each["id"] for each in records} | {each["response"]["request_id"] for each in records}) == 10
    chat, text, vector, long, _ = (each["response"]["body"] for each in records)
    assert chat["choices"][0]["message"]["content"] == model.chat(MESSAGES, seed=1, max_tokens=5)
    assert (text["model"], text["usage"]["completion_tokens"]) == ("tiny", 16)
    assert vector["data"][0]["embedding"] == model.embed("the").tolist()
    assert long["error"]["code"] == records[3]["error"]["code"] == "context_length_exceeded"


def test_flags_are_defaults(batch, model):
    lines = [
        {"prompt": "the", "temperature": None},
        {"prompt": "the", "max_tokens": 2, "temperature": 1, "seed": 5},
        {
            "prompt": "the",
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 1}}},
        },
        {"input": "the"},
    ]
    grammar = "root ::= [a-z]{20}"
    first, second, third, _ = batch.answer(lines, "-n", 6, "--temp", 0, "--grammar", grammar, "-q")
    assert first["text"] == model.generate("the", max_tokens=6, temperature=0, grammar=grammar)
    assert second["text"] == model.generate("the", max_tokens=2, temperature=1, seed=5, grammar=grammar)
    assert third["text"].strip() == "1"
    assert len(batch.told.splitlines()) == 1


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \t\r\n\n"),
        lambda data: data.rstrip(),
        lambda data: b"\xef\xbb\xbf\r\n" + data.replace(b"\n", b"\r\n\r\n\xef\xbb\xbf", 2).rstrip(),
    ],
    ids=["bom", "crlf", "blank", "unended", "joined"],
)
def test_other_ways_to_save_read_like_a_clean_file(batch, save):
    batch.answer([*prompts(3), '{"prompt": "a\u2028b\x85", "seed": 1, "max_tokens": 2}'.encode()])
    clean = batch.output.read_bytes()
    batch.input.write_bytes(save(batch.input.read_bytes()))
    assert batch.run() == 0 and "4 of them from an earlier run" in batch.told
    assert batch.run("--overwrite") == 0 and "earlier" not in batch.told
    assert batch.output.read_bytes() == clean


def test_a_bad_line_fails_alone(batch, model):
    bad = {
        b'{"prompt": "cut': "not valid JSON",
        b"[1]": "a JSON object",
        b"[" * 100_000: "nested too deeply",
        b'{"id": "latin", "prompt": "caf\xe9"}': "Byte 31 is not UTF-8",
        b'{"prompt": "%s"}' % (b"a" * 2 * MAX_LINE_BYTES): "limit of 8,388,608 bytes",
        b'{"text": "a"}': "needs 'prompt'",
        b'{"prompt": "a", "input": "b"}': "Keep one",
        b'{"prompt": "a", "id": NaN}': "NaN",
        b'{"prompt": "a", "stream": true}': "cannot stream",
        b'{"prompt": "a", "temperature": "hot"}': "temperature",
        b'{"prompt": "a", "custom_id": "first"}': "An earlier line has this custom_id",
        b'{"url": "/v1/images", "body": {}}': "url must be one of",
        b'{"url": ["/v1/completions"], "body": {}}': "url must be one of",
        b'{"url": "/v1/completions"}': "body",
        b'{"url": "/v1/completions", "method": "GET", "body": {"prompt": "a"}}': "POST",
    }
    good = prompts(2)
    first, *failed, last = batch.answer([good[0] | {"custom_id": "first"}, *bad, good[1]], status=3)
    assert [first["text"], last["text"]] == texts_of(model, good)
    for number, (record, words) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert record["line"] == number and words in record["error"]["message"]
    assert failed[3]["id"] == "latin"
    assert "15 failed; the first error is in its line 2" in batch.told
    assert batch.run() == 3 and "15 failed; the first error is in its line 2" in batch.told


def test_a_long_line_holds_up_no_other(batch, model, monkeypatch):
    ended, n_held, exchange = [], [], Worker.exchange

    def watched(self, lines):
        results = exchange(self, lines)
        n_held.append(len(self._calls) + len(results))
        ended.extend(result.number for result in results)
        return results

    monkeypatch.setattr(Worker, "exchange", watched)
    long = {"prompt": "a", "max_tokens": 450, "logit_bias": NO_END}
    records = batch.answer([long, *prompts(40)], "-np", 3)
    assert ended[-1] == 1 and max(n_held) == 6
    assert [each["text"] for each in records[1:]] == texts_of(model, prompts(40))


def test_large_lines_narrow_the_window(batch, computed, monkeypatch):
    monkeypatch.setattr(worker, "MAX_HELD_BYTES", 100)
    batch.write(prompts(10))
    interrupt(batch, 1)
    assert computed == [1, 2]


def test_the_input_takes_a_few_bytes_a_line(batch):
    batch.write({"custom_id": f"{i:0200}", "prompt": "a" * 500} for i in range(5000))
    with batch.input.open("rb") as file:
        InputFile(batch.input, file)  # NumPy imports more on first use
        tracemalloc.start()
        try:
            assert sum(not line.fault for line in InputFile(batch.input, file)) == 5000
            assert tracemalloc.get_traced_memory()[1] < 64 * 5000
        finally:
            tracemalloc.stop()


@pytest.mark.skipif(sys.platform == "win32", reason="it needs signals")
def test_a_killed_job_loses_and_repeats_no_line(batch, model, computed):
    lines = prompts(60)
    batch.write(lines)
    # The child hangs once it has 20 results, so that the kill cannot come too late.
    program = """if True:
        import sys, time
        from llama_cpp import cli, jobs
        exchange, ended = jobs.Worker.exchange, []
        def hanging(self, lines):
            if len(ended) >= 20:
                print(*(result.number for result in ended), flush=True)
                time.sleep(600)
            results = exchange(self, lines)
            ended.extend(results)
            return results
        jobs.Worker.exchange = hanging
        cli.main()
    """
    command = [sys.executable, "-c", program, "batch", batch.model, batch.input, batch.output, "-np", "4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            done = [int(number) for number in child.stdout.readline().split()]
            assert "Another run is writing" in batch.refusal()
        finally:
            child.send_signal(signal.SIGKILL)
    assert len(done) >= 20 and not batch.output.exists()
    assert batch.run() == 0 and f"{len(done)} of them from an earlier run" in batch.told
    assert sorted(done + computed) == list(range(1, 61))
    assert [each["text"] for each in batch.records()] == texts_of(model, lines)


@pytest.mark.parametrize(
    ("damage", "n_lost"),
    [
        (lambda data: data[:-1], 1),
        (lambda data: data[:-30], 1),
        (lambda data: data + bytes(100), 0),
        (lambda data: data.replace(b'"text"', bytes(6), 1), 1),
    ],
    ids=["line end", "torn", "zeros", "hole"],
)
def test_a_damaged_result_is_computed_again(batch, model, computed, damage, n_lost):
    batch.write(prompts(12))
    interrupt(batch, 5)
    batch.journal.write_bytes(damage(batch.journal.read_bytes()))
    interrupt(batch, 8)
    computed.clear()
    batch.journal.write_bytes(damage(batch.journal.read_bytes()))
    assert batch.run() == 0 and len(computed) == 4 + n_lost
    assert [each["text"] for each in batch.records()] == texts_of(model, prompts(12))


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a limit on a file's size")
def test_a_full_disk_costs_no_result(batch, model, computed):
    batch.write(prompts(40))
    program = (
        "import resource, sys; from llama_cpp import cli; sys.dont_write_bytecode = True; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); sys.exit(cli.main())"
    )
    command = [sys.executable, "-c", program, "batch", batch.model, batch.input, batch.output, "-q"]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 1
    assert child.stderr == f"llama-cpp: error: Cannot write '{batch.journal}': File too large.\n"
    n_whole = batch.journal.read_bytes().count(b"\n") - 1
    assert batch.run() == 0 and len(computed) == 40 - n_whole < 40
    assert [each["text"] for each in batch.records()] == texts_of(model, prompts(40))


def test_a_crash_after_the_output_is_renamed(batch, computed, monkeypatch):
    write_header = job.write_header

    def stopping(path, fields):
        if "finished" in fields:
            raise KeyboardInterrupt
        write_header(path, fields)

    batch.write(prompts(3))
    with monkeypatch.context() as patch:
        patch.setattr(job, "write_header", stopping)
        assert batch.run() == cli.EXIT_INTERRUPTED
    whole = batch.output.read_bytes()
    batch.output.write_bytes(b"mine")
    assert batch.run() == 1 and batch.output.read_bytes() == b"mine"
    batch.output.write_bytes(whole)
    assert batch.run() == 0 and batch.output.read_bytes() == whole and computed == [1, 2, 3]


def test_only_the_same_job_goes_on(batch, computed, tmp_path):
    batch.write(prompts(8))
    interrupt(batch, 3, "--top-k", 5, "-l", "7-inf")
    saved, same = batch.journal.read_bytes(), ["--top-k", 5, "-l", "7-inf"]
    assert "differs in: logit_bias, top_k. To go on, run it as it was, with top_k=" in batch.refusal()
    assert "differs in: cache_type_k, rope_scale." in batch.refusal(*same, "-ctk", "f32", "--rope-scale", 2)
    batch.write(prompts(9))
    assert "differs in: input." in batch.refusal(*same)
    batch.write(prompts(8))
    original, batch.model = batch.model, write_llama(tmp_path / "other.gguf", seed=1)
    assert "differs in: model." in batch.refusal(*same)
    assert batch.journal.read_bytes() == saved
    batch.model = shutil.copy(original, tmp_path / "moved.gguf")
    computed.clear()
    assert batch.run(*same, "-np", 2, "--no-mmap", "--draft", "ngram") == 0 and len(computed) == 5


def test_overwrite_drops_another_job_but_resumes_its_own(batch, computed):
    batch.answer(prompts(2))
    old = batch.output.read_bytes()
    batch.write(prompts(8))
    interrupt(batch, 3, "--overwrite", "--temp", 0)
    interrupt(batch, 2, "--overwrite")
    assert "--overwrite" in batch.refusal() and batch.output.read_bytes() == old
    computed.clear()
    assert batch.run("--overwrite") == 0 and len(computed) == 6 and len(batch.records()) == 8


def test_a_finished_output_is_kept(batch, computed):
    batch.answer(prompts(3))
    finished = batch.output.read_bytes()
    assert batch.run() == 0 and len(batch.journal.read_bytes().splitlines()) == 1
    assert "exists, from a job that differs in: seed." in batch.refusal("-s", 1)
    batch.output.write_bytes(finished + b"mine")
    assert "was edited" in batch.refusal()
    batch.journal.unlink()
    assert "exists. Name another output, or pass --overwrite" in batch.refusal()
    assert batch.output.read_bytes() == finished + b"mine" and computed == [1, 2, 3]


def test_an_output_that_was_removed_or_is_empty_is_written(batch):
    records = batch.answer(prompts(3))
    batch.output.unlink()
    assert batch.run() == 0 and batch.records() == records
    batch.output.write_bytes(b"")
    assert batch.run() == 0 and batch.records() == records
    assert batch.answer([]) == []


def test_an_input_that_changes_under_the_job_stops_it(batch, monkeypatch):
    identity = Worker.identity
    lines = [each | {"padding": "a" * 100_000} for each in prompts(4)]

    def editing(self):
        batch.write([*lines[:3], lines[0]])
        return identity(self)

    batch.write(lines)
    monkeypatch.setattr(Worker, "identity", editing)
    assert "changed while the job ran" in batch.refusal("-q") and not batch.output.exists()


def test_a_failing_engine_stops_the_job_and_spoils_no_line(batch, monkeypatch):
    expected = batch.answer(prompts(100), "-np", 4)
    decode, n_calls = Batcher._decode, itertools.count()

    def failing(self, stretches):
        if next(n_calls) > 20:
            raise EngineError("The GPU is gone.")
        return decode(self, stretches)

    with monkeypatch.context() as patch:
        patch.setattr(Batcher, "_decode", failing)
        batch.output.unlink()
        assert "lines in a row failed: The GPU is gone." in batch.refusal("-np", 4, "-q")
    assert (batch.run(), batch.records()) == (0, expected)


def test_refusals(batch, tmp_path):
    assert "Cannot read" in batch.refusal()
    batch.input.write_text('{"prompt": "a"}', encoding="utf-16")
    assert "is UTF-16" in batch.refusal()
    for data, cause in [
        (gzip.compress(b'{"prompt": "a"}'), "gzip"),
        (json.dumps(prompts(2), indent=2).encode(), "one JSON array"),
        (b'{"prompt": "a"}\r{"prompt": "b"}\r', "CR alone"),
    ]:
        batch.input.write_bytes(data)
        assert cause in batch.refusal()
    batch.write(prompts(1))
    assert "--temp must be" in batch.refusal("--temp", -1)
    assert "need --ray" in batch.refusal("--actors", 2)
    assert "--gpus-per-actor must be" in batch.refusal("--ray", "local", "--gpus-per-actor", 1.5)
    with locked(tmp_path / ".out.jsonl.lock"):
        assert "Another run is writing" in batch.refusal()
    assert not batch.journal.exists()
    batch.journal.write_text("a diary\n")
    assert "is not the journal of a batch job" in batch.refusal("--overwrite")
    batch.journal.write_text('{"format": "llama-cpp batch journal", "version": 2}\n')
    assert "version 2" in batch.refusal()
    batch.output.hardlink_to(batch.input)
    assert "both the input and the output" in batch.refusal("--overwrite")
    batch.input = tmp_path
    assert "not a regular file" in batch.refusal()


def test_a_missing_ray_names_the_extra(batch, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "llama_cpp.jobs.cluster", raising=False)
    monkeypatch.delattr("llama_cpp.jobs.cluster", raising=False)
    batch.write(prompts(1))
    assert "pip install '.[ray]'" in batch.refusal("--ray", "local")


def test_a_released_journal_is_resumed(batch, computed):
    batch.model = RELEASED / "model.gguf"
    batch.write([*prompts(2), b"{", {"prompt": "the"}])
    stored = shutil.copy(RELEASED / "version-1.journal", batch.journal).read_bytes().splitlines()
    assert batch.run("-n", 4, "--temp", 0.5, "-l", "7-inf", "-c", 64, "--rope-scale", 2) == 3
    assert computed == [2, 4]
    written = batch.output.read_bytes().splitlines()
    assert [written[2], written[0]] == [line.split(b" ", 3)[3] for line in stored[1:3]]


CPU_NODES, GPU_NODES = [(0, 0), (8, 0), (16, 0)], [(4, 0), (32, 4), (8, 1)]


@pytest.mark.parametrize(
    ("nodes", "flags", "expected"),
    [
        (CPU_NODES, (None, None, None), [(16, 0), (8, 0)]),
        (CPU_NODES, (None, 6, None), [(6, 0)] * 3),
        (CPU_NODES, (5, None, None), [(4, 0)] * 5),
        (CPU_NODES, (2, 64, None), [(64, 0)] * 2),
        (GPU_NODES, (None, None, None), [(8, 1)] * 5),
        (GPU_NODES, (None, None, 2), [(16, 2)] * 2),
        (GPU_NODES, (None, None, 0.5), [(4, 0.5)] * 10),
        (GPU_NODES, (None, None, 0), [(32, 0), (8, 0), (4, 0)]),
    ],
)
def test_actors_are_sized_from_the_cluster(nodes, flags, expected):
    assert sizing.shares([sizing.Share(*node) for node in nodes], *flags, may_grow=True) == expected


def test_an_actor_that_can_never_fit_is_refused():
    with pytest.raises(ArgumentError, match="has 4 CPU"):
        sizing.shares([sizing.Share(2, 0)], 1, 4, None, may_grow=False)
