"""Runs the manual's examples: each Python block and each shell command, a page at a time and in order."""

import ast
import json
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from command_support import command_runner
from llama_cpp import Model
from llama_cpp.sampling import Sampling
from lora_files import random_factors, write_lora
from quantize_support import write_older_imatrix
from server_support import serving_command
from tiny_models import write_llama

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
LANGUAGES = {"python", "sh", "text", "json", "gbnf", "ruby"}  # so that a block cannot hide under another
MAX_TOKENS = 12  # of a reply that no grammar ends

INSTALLS = "installs or builds"
# By page, how each example starts that does not run here, with the test that runs it or why none can.
NOT_HERE = {
    "README.md": {
        "pip install": INSTALLS,
        "python -m pytest": "is these tests",
        "from llama_cpp import Model": "runs in .ci/wheel",
    },
    "arm.md": {
        "LLAMA_CPP_CPU=dotprod": "needs an ARM CPU",
        "python tools/arm_python.py": "builds for ARM, and fetches a Python",
    },
    "batch.md": {
        "llama-cpp batch HuggingFaceTB/SmolLM2-135M-Instruct in.jsonl out.jsonl --ray": "needs a cluster",
        "cd examples": "ray_cases.py::test_serve_replicas",
        "serve run": "ray_cases.py::test_serve_replicas",
        "curl": "ray_cases.py::test_serve_replicas",
    },
    "contributing.md": {
        "pip install": INSTALLS,
        "python -m pytest": "is these tests",
        ".ci/run": "runs these tests",
        "python tests/fuzz.py": "builds under sanitizers",
    },
    "gpu.md": {"python tools/gpu_report.py": "needs a GPU"},
    "graph.md": {"import numpy": "test_graph.py::test_the_manuals_examples_print_what_they_say"},
    "installing.md": {
        "pip install": INSTALLS,
        "python -m build": "runs in .ci/wheel",
        "CMAKE_ARGS=": INSTALLS,
        "tools/install_nvcc.sh": INSTALLS,
        "CUDACXX=": INSTALLS,
    },
    "llama-cpp-python.md": {"pip install": INSTALLS},
    "own-architecture.md": {
        "from llama_cpp.graph import Hyperparams": (
            "test_own_architecture.py::test_the_manuals_example_gives_the_logits_of_transformers"
        )
    },
    "quantizing.md": {
        "llama-imatrix": "is llama.cpp's program",
        "python tools/quantize_report.py": "times llama.cpp's program",
    },
    "ruby.md": {"import sys": "test_examples.py::test_the_ruby_pages_program"},
    "sampling.md": {
        "story =": "test_examples.py::test_the_sampling_pages_programs",
        "from llama_cpp import Context": "test_examples.py::test_the_sampling_pages_programs",
    },
    "server.md": {
        "pip install": INSTALLS,
        "from openai": "test_server_clients.py::test_the_manuals_example_runs",
        "lm_eval": "test_server_clients.py::test_lm_eval_scores_as_loglikelihood_does",
    },
    "upgrading.md": {
        "python tools/vendor.py": "test_vendor.py::test_upgrade_and_rollback_give_the_very_bytes",
        "pip install": INSTALLS,
    },
}


def blocks(name):
    text = PAGES[name].read_text(encoding="utf-8")
    return re.findall(r"^ *```(.*)\n((?s:.*?))^ *```", text, re.MULTILINE)


def examples(name):
    """`(language, text)` of each Python block, and of each command of a shell block."""
    for language, text in blocks(name):
        if language == "python":
            yield language, text
        elif language == "sh":
            yield from (("sh", each.strip()) for each in re.split(r"\n|&&", text.replace("\\\n", "").strip()))


def examples_here(name):
    return [each for each in examples(name) if not each[1].startswith(tuple(NOT_HERE.get(name, ())))]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder with small files under the names that the examples use."""
    folder = tmp_path_factory.mktemp("stand-ins")
    tiny = write_llama(folder / "model.gguf", types=["F16"], n_layer=24)
    for name in ("MODEL", "model-F16.gguf", "base-Q4_K_M.gguf"):
        shutil.copy(tiny, folder / name)

    def with_tools(writer, _):
        del writer.kv_data[0][gguf.Keys.Tokenizer.CHAT_TEMPLATE]
        writer.add_chat_template((ROOT / "examples/tools.jinja").read_text(encoding="utf-8"))

    write_llama(folder / "Llama-3.1-8B-Instruct-Q4_K_M.gguf", n_ctx_train=4096, edit=with_tools)

    factors = random_factors(tiny)
    write_lora(folder / "style.gguf", factors)
    (peft := folder / "my-peft-folder").mkdir()
    (peft / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 3}))
    module = "base_model.model.model.layers.0.self_attn.v_proj"
    a, b = factors["blk.0.attn_v.weight"]
    save_file(
        {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, peft / "adapter_model.safetensors"
    )
    np.save(folder / "direction.npy", np.ones(64))

    write_older_imatrix(folder / "imatrix.gguf", {"blk.0.attn_q.weight": np.ones(64)})
    (folder / "lines.txt").write_text("a first text\na second\n")
    (folder / "wiki.test.raw").write_text("The wall is in the water. " * 100)
    requests = [text for language, text in blocks("batch.md") if language == "json"]
    (folder / "in.jsonl").write_text("".join(requests))
    return folder


@pytest.fixture
def short_replies(monkeypatch):
    """Seeded too, so that a run repeats."""
    resolve = Sampling.resolve

    def capped(max_tokens, options, file, _, n_vocab):
        if not (options.get("grammar") or options.get("json_schema")):
            max_tokens = min(max_tokens or MAX_TOKENS, MAX_TOKENS)
        return resolve(max_tokens, options, file, 1, n_vocab)

    monkeypatch.setattr(Sampling, "resolve", capped)


def call_the_weather_once(monkeypatch):
    """No small model calls tools by itself, so the first reply is dictated."""
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
    tokens = Model("model.gguf", vocab_only=True).tokenize(call, special=True)
    chat = Model.chat

    class Dictated:
        def sample(self, logits, recent, index, allowed=None):
            return tokens[index]

    def first_chat(*args, **keywords):
        monkeypatch.setattr(Model, "chat", chat)
        with monkeypatch.context() as patch:
            patch.setattr(Sampling, "make_sampler", lambda self: Dictated())
            patch.setitem(globals(), "MAX_TOKENS", len(tokens))
            return chat(*args, **keywords)

    monkeypatch.setattr(Model, "chat", first_chat)


def run_python(code, names):
    """A comment that is a literal states what its line prints, assigns or gives."""
    lines = code.splitlines()
    for statement in ast.parse(code).body:
        try:
            stated = ast.literal_eval(lines[statement.end_lineno - 1].partition("  # ")[2])
        except (SyntaxError, ValueError):
            exec(compile(ast.Module([statement], []), "<example>", "exec"), names)
            continue
        value = eval(ast.unparse(statement.value), names | {"print": lambda value: value})
        assert value == stated, ast.unparse(statement)
        names.update({target.id: value for target in getattr(statement, "targets", ())})


class Shell:
    """Knows `llama-cpp`, with `>`, and `curl` to the server that the page has started."""

    def __init__(self, run, stack):
        self._run, self._stack, self._client = run, stack, None

    def __call__(self, line):
        match shlex.split(line, comments=True):
            case ["llama-cpp", "serve", *args]:
                _, self._client = self._stack.enter_context(serving_command(*args))
                assert self._client.get("/health").is_success
            case ["llama-cpp", *args, ">", path]:
                Path(path).write_text(self._output(args))
            case ["llama-cpp", *args]:
                self._output(args)
            case ["curl", url, "-d", body] if self._client:
                self._client.ask(urlsplit(url).path, **json.loads(body))
            case _:
                pytest.fail(f"Nothing runs {line!r}. Teach Shell, or list it in NOT_HERE with the reason.")

    def _output(self, args):
        status, out, err = self._run(*args, stdin=b"Hello\n")
        assert status == 0, (args, err)
        assert out or args[0] == "batch", args
        return out


def read_json(name):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


# What a page says of its examples in its prose, given the names that they leave.
OUTCOMES = {
    "agents.md": lambda names: names["messages"][-1]["content"] == "Rain in Oslo, 9 °C.",
    "api.md": lambda names: [each["role"] for each in names["messages"]] == ["user", "assistant"],
    "batch.md": lambda _: [record["error"] for record in read_json("out.jsonl")] == [None] * 4,
    "command.md": lambda _: np.shape(json.loads(Path("vectors.json").read_text())) == (2, 64),
    "context.md": lambda names: names["context"].kv_cache_seq_pos_max(0) == names["n_past"] - 1,
    "grammars.md": lambda names: re.fullmatch(r" \d{4}", names["year"]) and names["answer"] in ("yes", "no"),
}


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:n_gpu_layers=-1, but the model runs on the CPU")
@pytest.mark.usefixtures("smol_gguf", "short_replies")
@pytest.mark.parametrize("name", [name for name in PAGES if examples_here(name)])
def test_a_pages_examples_run(name, stand_ins, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "page"))
    if name == "agents.md":
        call_the_weather_once(monkeypatch)
    if name == "command.md":  # whose importances are SmolLM2's
        write_older_imatrix(Path("imatrix.gguf"), {"blk.0.attn_q.weight": np.ones(576)})
    names = {"__name__": "example"}
    with ExitStack() as stack:
        shell = Shell(command_runner(capsys, monkeypatch), stack)
        for language, text in examples_here(name):
            if language == "python":
                run_python(text, names)
            else:
                shell(text)
    assert name not in OUTCOMES or OUTCOMES[name](names)
    shutil.rmtree(tmp_path / "page", ignore_errors=True)  # it may hold whole models


@pytest.mark.parametrize("name", PAGES)
def test_each_block_names_its_language_and_each_excuse_holds(name):
    assert {language for language, _ in blocks(name)} <= LANGUAGES
    for start, reason in NOT_HERE.get(name, {}).items():
        assert any(text.startswith(start) for _, text in examples(name)), start
        if "::" in reason:
            file, test = reason.split("::")
            assert f"def {test}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")


def test_a_wrong_comment_fails():
    run_python('x = 1 + 1  # 2\nprint(x * "a")  # "aa"\nx  # a remark', {})
    with pytest.raises(AssertionError):
        run_python("print(1 + 1)  # 3", {})
