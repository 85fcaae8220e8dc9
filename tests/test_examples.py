"""The programs in examples/, and those in the pages on Ruby and on sampling."""

import io
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from llama_cpp import Context, ContextParams, Model
from tiny_models import write_llama

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def run(monkeypatch, capfdbinary):
    def run(path, *args, stdin=""):
        monkeypatch.setattr(sys, "argv", [str(path), *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        runpy.run_path(str(path), run_name="__main__")
        return capfdbinary.readouterr().out

    return run


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_greedy(run, tiny_gguf):
    model = Model(tiny_gguf)
    tokens = model.generate("the wall", max_tokens=24, temperature=0).tokens
    assert len(tokens) > 10
    printed = run(ROOT / "examples/greedy.py", tiny_gguf, "the wall", "-n", 24)
    assert printed == b"".join(map(model.token_to_bytes, tokens)) + b"\n"


def test_chat_outlives_its_context(run, tiny_gguf, monkeypatch):
    decode, n_decoded = Context.decode, []

    def counted(context, batch):
        n_decoded.append(batch.n_tokens)
        decode(context, batch)

    monkeypatch.setattr(Context, "decode", counted)
    questions = f"Hello\n{'long ' * 40}\n\nBye\n"
    first, second = (
        run(ROOT / "examples/chat.py", tiny_gguf, "-c", 96, "-n", 20, "-s", 1, stdin=questions) for _ in "ab"
    )
    assert first == second
    assert [line[:10] for line in first.split(b"\n")] == [b"Assistant:"] * 4 + [b""]
    assert len(first) > 80
    assert sum(n_decoded) / 2 > 3 * 96


def test_chat_keeps_its_opening_and_the_latest_tokens_in_place(tmp_path):
    # With one layer a key depends on its token and position alone, so a shifted cache equals a fresh one.
    model = Model(write_llama(tmp_path / "one.gguf", n_layer=1))
    example = runpy.run_path(str(ROOT / "examples/chat.py"))
    context = Context(model, ContextParams(n_ctx=96, seed=0))
    chat = example["Chat"](context)
    for _ in range(6):
        list(chat.answer("What now?", 10))
    chat.read(model.tokenize("The end"))
    text = model.detokenize(chat.cached)
    assert text.startswith(example["OPENING"][:40]) and text.endswith("\nThe end")
    assert context.kv_cache_token_count == len(chat.cached) <= 96
    # Each shift rounds the keys to F16 again.
    np.testing.assert_allclose(context.logits, model.eval(chat.cached), atol=0.02)


def test_the_ruby_pages_program(run, tiny_gguf, tmp_path):
    (program,) = python_blocks("ruby.md")
    (tmp_path / "program.py").write_text(program, encoding="utf-8")
    model = Model(tiny_gguf)
    tokens = model.generate("the wall", max_tokens=32, seed=42).tokens
    assert len(tokens) > 10
    assert run(tmp_path / "program.py", tiny_gguf, "the wall").decode() == model.detokenize(tokens) + "\n"


def test_the_sampling_pages_programs(tiny_gguf):
    names = {"model": Model(tiny_gguf)}
    for block in python_blocks("sampling.md"):
        exec(block, names)
    assert names["token"] in names["candidates"].ids
    assert names["model"].token_eos not in names["story"].tokens
