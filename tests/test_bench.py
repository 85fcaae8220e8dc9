"""What `llama-cpp bench` counts and prints. How fast anything runs is no test's business."""

import json

import pytest

from llama_cpp import Model, _native
from llama_cpp.benchmark import Benchmark, Case, Timing, Work
from llama_cpp.cli import main
from tiny_models import write_llama

# The default tiny model: two layers of width 64, four heads of 16 over two key heads, and 272 tokens.
QKV_WEIGHTS, LATER_WEIGHTS, OUTPUT_WEIGHTS = 64 * (64 + 32 + 32), 64 * 64 + 3 * 64 * 96, 64 * 272
WEIGHTS = 2 * (QKV_WEIGHTS + LATER_WEIGHTS) + OUTPUT_WEIGHTS
PAIR_MULTIPLIES, ROW_BYTES = 2 * 4 * (16 + 16), 2 * 2 * (16 + 16) * 2


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    model = Model(write_llama(tmp_path_factory.mktemp("bench") / "m.gguf", types=["Q8_0"]))
    cases = [Case.parse(name) for name in ["pp10", "pp600", "tg2@100", "tg1@50", "tg1@7x3"]]
    return {timing.case.name: timing.work for timing in Benchmark(model, 2).run(cases, n_rounds=2)}


def test_a_prompt_reads_the_weights_once_and_ends_with_one_row(work):
    for_every_token = 2 * QKV_WEIGHTS + LATER_WEIGHTS
    multiplies = 10 * for_every_token + LATER_WEIGHTS + OUTPUT_WEIGHTS
    assert work["pp10"] == (WEIGHTS * 34 / 32 + 10 * ROW_BYTES, multiplies, 55 * PAIR_MULTIPLIES)


def test_a_long_prompt_is_read_whole(work):
    assert work["pp600"].float_multiplies == 600 * 601 / 2 * PAIR_MULTIPLIES


@pytest.mark.parametrize(
    ("case", "n_steps", "n_tokens", "n_rows"),
    [("tg2@100", 2, 2, 101 + 102), ("tg1@50", 1, 1, 51), ("tg1@7x3", 1, 3, 24)],
)
def test_decoding_reads_the_weights_and_the_cache_in_each_step(work, case, n_steps, n_tokens, n_rows):
    n_bytes = n_steps * WEIGHTS * 34 / 32 + n_rows * ROW_BYTES
    assert work[case] == (n_bytes, n_tokens * WEIGHTS, n_rows * PAIR_MULTIPLIES)


def test_shares_of_the_ceilings():
    timing = Timing(Case.parse("TG8x2"), seconds=4, work=Work(30, 100, 10), phases={})
    assert timing.tokens_per_second == 4
    assert timing.read_share(Work(10, 100, 5)) == 0.75
    assert timing.multiply_share(Work(10, 100, 5)) == (1 + 2) / 4
    assert timing.multiply_share(Work(10, 0, 0)) is None


@pytest.mark.skipif(_native.supported_isas() == ["scalar"], reason="the reference path fuses nothing")
def test_json_with_phases(tiny_gguf, capsys, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP_CPU", raising=False)
    assert main(["bench", str(tiny_gguf), "--cases", "pp600, tg4x2", "-t", "1", "--json", "--phases"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["path"], report["threads"]) == (f"cpu ({_native.supported_isas()[-1]})", 1)
    assert min(report["ceilings"].values()) > 0
    prompt, decoding = report["cases"]
    assert prompt["tokens_per_second"] * prompt["seconds"] == pytest.approx(600)
    assert decoding["tokens_per_second"] * decoding["seconds"] == pytest.approx(8)
    products = {"attn_q+attn_k+attn_v", "attn_output", "ffn_up+ffn_gate", "ffn_down", "logits"}
    assert decoding["phases"].keys() == products | {"get_rows", "rope", "attention", "other"}
    assert min(decoding["phases"].values()) > 0


def test_the_table_on_the_reference_path(tiny_gguf, capsys, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_CPU", "scalar")
    assert main(["bench", str(tiny_gguf), "--cases", "tg2", "--rounds", "1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split() == ["path", "cpu", "(scalar)"]
    assert lines[-1].split()[::3] == ["tg2", "-"]


@pytest.mark.parametrize(
    "flags", [["--cases", "pp"], ["--cases", "tg0"], ["--cases", "tg1x513"], ["-r", "0"]]
)
def test_a_bad_flag_fails_before_the_model_is_opened(flags, capsys):
    assert main(["bench", "missing.gguf", *flags]) == 1
    error = capsys.readouterr().err
    assert flags[1] in error
    assert "missing.gguf" not in error


def test_a_case_too_large_for_memory_is_refused_before_any_output(tiny_gguf, capsys):
    assert main(["bench", str(tiny_gguf), "--cases", "tg1,tg1@99999999999x512"]) == 1
    output, error = capsys.readouterr()
    assert output == ""
    assert "tg1@99999999999x512 needs a cache of 51,200,000,000,000 positions" in error
