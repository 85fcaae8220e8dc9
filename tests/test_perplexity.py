"""`llama-cpp perplexity`, judged by NumPy and llama-perplexity."""

import io
import json

import numpy as np
import pytest

from api_support import edited_gguf
from command_support import command_runner
from hf_models import make_llama
from llama_cpp import Model, perplexity
from llama_cpp.convert import convert
from peer_logprobs import TEXT, log_softmax, peer_logprobs
from tiny_models import exact_logits, write_llama

F32_CACHE = ["-ctk", "f32", "-ctv", "f32"]
run = pytest.fixture(command_runner, name="run")


@pytest.fixture
def measure(run):
    def measure(path, *flags, text=TEXT):
        status, output, errors = run(
            "perplexity", path, "-", *F32_CACHE, "--json", "-q", *flags, stdin=text.encode()
        )
        assert (status, errors) == (0, "")
        return json.loads(output)

    return measure


def estimate(samples, *, exp=False, rel=1e-4):
    mean, error = np.mean(samples), np.std(samples, ddof=1) / np.sqrt(np.size(samples))
    value, error = (np.exp(mean), np.exp(mean) * error) if exp else (mean, error)
    return pytest.approx({"value": value, "error": error}, rel=rel)


def losses(logprobs, chunks):
    scored = chunks[:, chunks.shape[1] // 2 + 1 :, None]
    return -np.take_along_axis(logprobs, scored, axis=-1)


def test_the_figures_are_numpys(measure, tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "_MAX_LOGITS", 2000)  # so that a chunk takes three batches
    noise = np.random.default_rng(0)
    worse = edited_gguf(
        tiny_gguf,
        tmp_path / "worse.gguf",
        edit_tensor=lambda _, w: w * noise.normal(1, 0.2, w.shape).astype("f4"),
    )
    chunks = np.reshape(Model(tiny_gguf).tokenize(TEXT)[: 5 * 33], (5, 33))
    ours, base = (log_softmax([exact_logits(path, c)[16:-1] for c in chunks]) for path in (worse, tiny_gguf))
    divergences = (np.exp(base) * (base - ours)).sum(axis=-1)
    percentiles = {str(p): np.percentile(divergences, p) for p in (50, 90, 99, 99.9, 100)}

    # The base has the usual F16 cache, hence the wider tolerance.
    assert measure(worse, "-c", 33, "--chunks", 5, "--base", tiny_gguf) == {
        "n_ctx": 33,
        "chunks": 5,
        "tokens": 5 * 16,
        "perplexity": estimate(losses(ours, chunks), exp=True),
        "base_perplexity": estimate(losses(base, chunks), exp=True, rel=2e-3),
        "perplexity_ratio": estimate(losses(ours, chunks) - losses(base, chunks), exp=True, rel=2e-3),
        "kl_divergence": estimate(divergences, rel=2e-3),
        "kl_percentiles": pytest.approx(percentiles, rel=5e-3),
        "same_top": estimate(ours.argmax(axis=-1) == base.argmax(axis=-1)),
    }


@pytest.mark.peer
def test_llama_perplexity_scores_the_same_tokens_alike(measure, peer, tmp_path):
    path = tmp_path / "model.gguf"
    convert(make_llama(tmp_path / "model", tokenizer="spm"), path, "F32", progress=False)  # it adds BOS
    chunks, logprobs = peer_logprobs(peer, path, tmp_path, 64)
    found = measure(path, "-c", 64, text=TEXT + "\n")
    assert (found["chunks"], found["tokens"]) == (len(chunks), len(chunks) * 31)
    assert found["perplexity"] == estimate(losses(logprobs, chunks), exp=True, rel=1e-3)


def test_a_model_is_no_distance_from_itself(run, tiny_gguf, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    status, output, errors = run("perplexity", tiny_gguf, tmp_path / "text", "--base", tiny_gguf)
    assert status == 0
    n_chunks = len(Model(tiny_gguf).tokenize(TEXT)) // 512
    assert f"{255 * n_chunks} tokens, in {n_chunks} chunk(s) of 512" in output
    assert "KL divergence    0.000000 +/- 0.000000" in output
    assert "same top token   100.00%" in output
    assert "100%" in errors


def test_a_file_with_bom_and_crlf_reads_like_a_clean_one(run, measure, tiny_gguf, tmp_path):
    (tmp_path / "text").write_text(TEXT + "\n", encoding="utf-8-sig", newline="\r\n")
    output = run("perplexity", tiny_gguf, tmp_path / "text", "-c", 64, "--json", *F32_CACHE)[1]
    assert json.loads(output) == measure(tiny_gguf, "-c", 64)


def test_the_file_may_come_as_a_flag(run, measure, tiny_gguf, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    output = run("perplexity", tiny_gguf, "-f", tmp_path / "text", "-c", 64, "--json", *F32_CACHE)[1]
    assert json.loads(output) == measure(tiny_gguf, "-c", 64)
    for args in ([], ["a", "-f", "b"]):
        assert "Give one text file" in run("perplexity", tiny_gguf, *args)[2]


def test_a_few_chunks_read_only_the_start_of_a_long_text(tiny_gguf):
    model, text = Model(tiny_gguf), TEXT * 1000
    source = io.StringIO(text)
    chunks = perplexity.read_chunks(model, source, 1000, 100)
    assert np.ravel(chunks).tolist() == model.tokenize(text[:200_000])[:100_000]
    assert source.tell() < len(text) / 4


def test_what_cannot_be_measured_is_one_line(run, tiny_gguf, tmp_path):
    def refusal(path, *flags, stdin=TEXT.encode()):  # noqa: B008
        status, output, errors = run("perplexity", path, *flags, "-q", stdin=stdin)
        assert (status, output, errors.count("\n")) == (1, "", 1)
        return errors

    tokens = Model(tiny_gguf).metadata["tokenizer.ggml.tokens"]
    swapped = [*tokens[:70], tokens[71], tokens[70], *tokens[72:]]
    other = edited_gguf(tiny_gguf, tmp_path / "other.gguf", {"tokenizer.ggml.tokens": swapped})
    broken = write_llama(tmp_path / "nan.gguf", edit=lambda _, t: t["output_norm.weight"][0].fill(np.nan))
    assert "another vocabulary: its token 70" in refusal(tiny_gguf, "-", "--base", other)
    assert "not finite" in refusal(broken, "-")
    assert "has 0 tokens, but a chunk takes 512" in refusal(tiny_gguf, "-", stdin=b"")
    assert "not UTF-8" in refusal(tiny_gguf, "-", stdin=b"\xff")
    assert "-c must be" in refusal(tiny_gguf, "-", "-c", 2)
    assert "--chunks must be" in refusal(tiny_gguf, "-", "--chunks", 0)
    assert "Cannot read" in refusal(tiny_gguf, tmp_path / "absent")
