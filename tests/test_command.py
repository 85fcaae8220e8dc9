import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import gguf
import numpy as np
import pytest

import llama_cpp
from api_support import DEADLINE, edited_gguf, run_python, script
from command_support import command_runner
from llama_cpp import Model, _native
from lora_files import random_factors, write_lora
from tiny_models import write_llama

COMMAND = [sys.executable, "-m", "llama_cpp"]

run = pytest.fixture(command_runner, name="run")


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return Model(tiny_gguf)


@pytest.fixture
def chats(monkeypatch, model):
    """The contents of the messages of each reply that starts. Every reply is "Yes"."""
    script(monkeypatch, [*model.tokenize("Yes"), model.token_eos])
    seen, stream_chat = [], Model.stream_chat

    def recorded(self, messages, **options):
        stream = stream_chat(self, messages, **options)
        seen.append([message["content"] for message in messages])
        return stream

    monkeypatch.setattr(Model, "stream_chat", recorded)
    return seen


def line(text):
    return text.removesuffix("\n") + "\n"


def test_generate_prints_what_the_api_gives(run, tiny_gguf, model):
    flags = "-n 12 -s 4 --temp 1.5 --top-k 9 --top-p 0.9 --min-p 0.01 --repeat-penalty 0.7 --repeat-last-n 5"
    flags += " --frequency-penalty 0.2 --presence-penalty -0.5 -c 64 -t 1 --no-mmap"
    settings = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 0.7}
    settings |= {"repeat_last_n": 5, "frequency_penalty": 0.2, "presence_penalty": -0.5}
    expected = (0, line(model.generate("Hello", max_tokens=12, seed=4, **settings)), "")
    assert run("generate", tiny_gguf, "Hello", *flags.split()) == expected
    assert run("generate", tiny_gguf, *flags.split(), "Hello") == expected
    assert run("generate", tiny_gguf, *flags.split(), stdin=b"Hello") == expected


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--tfs 0.5", {"tfs_z": 0.5}),
        ("--typical 0.3", {"typical_p": 0.3}),
        ("--dynatemp-range 0.7 --dynatemp-exp 9", {"dynatemp_range": 0.7, "dynatemp_exponent": 9}),
        (
            "--mirostat 2 --mirostat-ent 2 --mirostat-lr 0.5",
            {"mirostat_mode": 2, "mirostat_tau": 2, "mirostat_eta": 0.5},
        ),
        ("-l 70+2 --logit-bias 70+3e0 -l 71-inf", {"logit_bias": {70: 5, 71: -np.inf}}),
    ],
)
def test_sampler_flags_are_the_apis_keywords(run, tiny_gguf, model, flags, settings):
    expected = model.generate("Hello", max_tokens=20, seed=4, **settings)
    assert expected != model.generate("Hello", max_tokens=20, seed=4)
    assert run("generate", tiny_gguf, "Hello", "-n", 20, "-s", 4, *flags.split()) == (0, line(expected), "")


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("-ctk q8_0 -ctv Q4_0", {"type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q4_0}),
        ("--rope-freq-base 50 --rope-freq-scale 0.5", {"rope_freq_base": 50, "rope_freq_scale": 0.5}),
        (
            "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 64",
            {"rope_scaling_type": 2, "rope_freq_scale": 0.25, "yarn_orig_ctx": 64},
        ),
        ("--yarn-attn-factor 2", {"yarn_attn_factor": 2}),
        (
            "--override-kv llama.rope.freq_base=float:50 "
            "--override-kv tokenizer.ggml.add_bos_token=bool:true",
            {"kv_overrides": {"llama.rope.freq_base": 50.0, "tokenizer.ggml.add_bos_token": True}},
        ),
    ],
)
def test_engine_flags_are_the_apis_fields(run, tmp_path, flags, fields):
    path = write_llama(tmp_path / "model.gguf", head_size=32)  # a whole block of a quantized cache
    expected = Model(path, **fields).embed(["Hello there"])
    assert not np.array_equal(expected, Model(path).embed(["Hello there"]))
    np.testing.assert_array_equal(vectors(run("embed", path, "Hello there", *flags.split())), expected)


def test_lora_flags_add_up(run, tiny_gguf, tmp_path):
    first, second = (
        write_lora(tmp_path / f"a:{i}.gguf", random_factors(tiny_gguf, seed=i)) for i in range(2)
    )
    adapted = Model(tiny_gguf)
    adapted.apply_lora_from_file(first)
    adapted.apply_lora_from_file(second, -0.5)
    output = run(
        "generate", tiny_gguf, "Hi", "-s", 1, "-n", 20, "--lora", first, "--lora-scaled", f"{second}:-0.5"
    )
    assert output == (0, line(adapted.generate("Hi", seed=1, max_tokens=20)), "")


def test_an_adapter_given_as_the_model_points_to_its_flag(run, tiny_gguf, tmp_path):
    adapter = write_lora(tmp_path / "a.gguf", random_factors(tiny_gguf))
    assert (
        "is an adapter, not a model. Open its base model, and pass this with --lora."
        in run("generate", adapter, "Hi")[2]
    )


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_grammars_and_schemas_constrain(run, tiny_gguf, tmp_path, command):
    for flag, text, expected in [
        ("--grammar", 'root ::= "sí"\n', "sí"),
        ("--json-schema", '{"const": 7}', "7"),
    ]:
        (tmp_path / "file").write_text(text, encoding="utf-8-sig", newline="\r\n")
        assert run(command, tiny_gguf, "Hi", flag, text) == (0, line(expected), "")
        assert run(command, tiny_gguf, "Hi", f"{flag}-file", tmp_path / "file") == (0, line(expected), "")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--grammar x -j {}", 2, "not allowed with"),
        ("--grammar root::=x", 1, "'x'"),
        ("-j {", 1, "JSON"),
        ("--grammar g.gbnf", 1, "its text is wanted. Pass the file with --grammar-file."),
        ("-j s.json", 1, "its text is wanted. Pass the file with --json-schema-file."),
        ("-l 70", 2, "a token id and a signed number"),
        ("-l 9999+1", 1, "A token id in --logit-bias must be"),
        ("--mirostat 3", 1, "--mirostat must be"),
        ("--override-kv a=int:x", 2, "KEY=TYPE:VALUE"),
        ("--override-kv general.alignment=int:8", 1, "--override-kv cannot change"),
        ("--override-kv llama.block_count=int:0", 1, "--override-kv gives 'llama.block_count'"),
        ("--lora absent", 1, "absent' does not exist"),
        ("--lora-scaled absent", 2, "PATH:SCALE"),
        ("--lora-scaled absent:nan", 1, "--lora-scaled must be finite"),
        ("--rope-scale 0", 1, "--rope-scale must be"),
        ("--rope-scale 2 --rope-freq-scale 2", 1, "not both"),
        ("--yarn-ext-factor 2", 1, "--yarn-ext-factor must be"),
        ("--chat-template-kwargs []", 2, "not a JSON object"),
    ],
)
def test_a_bad_flag_is_named(run, tiny_gguf, flags, status, message):
    found, output, errors = run("chat", tiny_gguf, "Hi", *flags.split())
    assert (found, output, errors.count("\n")) == (status, "", 1)
    assert message in errors


def vectors(outcome):
    assert (outcome[0], outcome[2]) == (0, "")
    return np.array(json.loads(outcome[1]), np.float32)


def test_embed_takes_texts_or_lines(run, tiny_gguf, model, tmp_path):
    texts, saved = ["Grüße", "zwei drei"], "\ufeffGrüße\r\n\r\nzwei drei\r\n".encode()
    (tmp_path / "texts").write_bytes(saved)
    for args in (texts, [texts[0], "-t", 1, texts[1]], ["-f", tmp_path / "texts"], ["-"], []):
        np.testing.assert_array_equal(
            vectors(run("embed", tiny_gguf, *args, stdin=saved)), model.embed(texts)
        )
    assert vectors(run("embed", tiny_gguf, stdin=b"\n")).size == 0
    assert "not both" in run("embed", tiny_gguf, "a", "-f", tmp_path / "texts")[2]


def test_embed_pools_and_truncates_as_asked(run, tiny_gguf):
    flags = ["embed", tiny_gguf, "z" * 20, "-c", 8, "--pooling", "last", "--no-normalize"]
    assert "or pass --truncate" in run(*flags)[2]
    expected = Model(tiny_gguf, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_LAST).embed(
        ["z" * 8], normalize=False
    )
    np.testing.assert_array_equal(vectors(run(*flags, "--truncate")), expected)


def test_thoughts_go_to_standard_error(run, tiny_gguf, model, monkeypatch, shared_data):
    flags = ["chat", tiny_gguf, "Hi", "--chat-template-file", shared_data / "templates/Qwen-Qwen3-0.6B.jinja"]
    script(monkeypatch, [*model.tokenize("<think>\nHm, well.\n</think>\n\nYes"), model.token_eos])
    assert run(*flags) == (0, "Yes\n", "Hm, well.\n")
    assert "still thinking" in run(*flags, "-n", 12)[2]


def test_chat_passes_the_templates_variables(run, tiny_gguf, model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }} {{ mood }} {{ enable_thinking }}")
    flags = ["--chat-template-file", tmp_path / "t.jinja", "--chat-template-kwargs", '{"mood": "glad"}']
    output = run("chat", tiny_gguf, "Why", *flags, "--reasoning", "off", "-n", 12, "-s", 1)[1]
    assert output == line(model.generate("Why glad False", max_tokens=12, seed=1))


def test_stop_strings_and_no_limit(run, tiny_gguf, model, monkeypatch):
    script(monkeypatch, model.tokenize("one two three "))
    assert run("generate", tiny_gguf, "Hi", "--stop", "ree", "--stop", "four", "-n", "-1") == (
        0,
        "one two th\n",
        "",
    )


def test_a_text_that_the_context_cuts_short_says_so(run, tiny_gguf, model, monkeypatch):
    script(monkeypatch, model.tokenize("z"))
    assert run("generate", tiny_gguf, "z", "-c", 5, "-n", 4) == (0, "zzzz\n", "")
    status, output, errors = run("generate", tiny_gguf, "z", "-c", 5)
    assert (status, output) == (0, "zzzz\n")
    assert "context of 5 tokens is full" in errors


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize(
    ("flag", "text", "form"),
    [("--grammar", 'root ::= "z"{200}', "grammar"), ("-j", json.dumps({"const": "z" * 200}), "schema")],
    ids=["grammar", "schema"],
)
def test_constrained_output_that_is_cut_says_so(run, tiny_gguf, command, flag, text, form):
    for limit, size in (("-n", 3), ("-c", 100)):
        status, _, errors = run(command, tiny_gguf, "Hi", flag, text, limit, size)
        assert (status, errors.count("\n")) == (0, 1)
        assert errors.endswith(f"may not fit the {form}. Raise {limit}.\n")


def test_a_file_or_pipe_with_bom_and_crlf_reads_like_a_clean_one(run, tiny_gguf, model, tmp_path):
    saved = "\ufeffGrüße\r\nzwei".encode()
    (tmp_path / "text").write_bytes(saved)
    expected = (0, f"{model.tokenize('Grüße' + chr(10) + 'zwei')}\n", "")
    assert run("tokenize", tiny_gguf, "-f", tmp_path / "text") == expected
    assert run("tokenize", tiny_gguf, "-", stdin=saved) == expected


def test_tokenize(run, shared_data):
    path = shared_data / "vocab/ggml-vocab-llama-spm.gguf"
    assert run("tokenize", path, "Hello world</s>")[1] == "[1, 15043, 3186, 2]\n"
    assert run("tokenize", path, "Hello", "--no-bos")[1] == "[15043]\n"
    assert ", 2]" not in run("tokenize", path, "Hello</s>", "--no-parse-special")[1]
    assert run("tokenize", path, "Hello🦙", "--pieces")[1].startswith(
        "1\t'<s>'\n15043\t' Hello'\n243\tb'\\xf0'\n"
    )


def test_chat_answers_one_message(run, tiny_gguf, chats):
    assert run("chat", tiny_gguf, "Well?", "--system", "Be brief.") == (0, "Yes\n", "")
    assert chats == [["Be brief.", "Well?"]]


def test_chat_takes_a_template_file(run, tiny_gguf, model, tmp_path):
    (tmp_path / "t.jinja").write_text("Q: {{ messages[0].content }}")
    output = run("chat", tiny_gguf, "Why", "--chat-template-file", tmp_path / "t.jinja", "-n", 6, "-s", 1)[1]
    assert output == line(model.generate("Q: Why", max_tokens=6, seed=1))


def test_a_conversation_has_a_history(run, tiny_gguf, chats):
    assert run("chat", tiny_gguf, stdin=b"One?\r\n\r\nTwo?") == (0, "Yes\nYes\n", "")
    assert chats == [["One?"], ["One?", "Yes", "Two?"]]


def test_a_conversation_outlives_its_context_and_says_so(run, tiny_gguf, chats):
    lines = [f"Turn {i}" for i in range(12)]
    lines.insert(11, "z " * 300)
    typed = "\n".join(lines).encode()
    status, output, errors = run("chat", tiny_gguf, "-c", 200, "-sys", "S", stdin=typed, terminal=True)
    assert (status, len(output.splitlines())) == (0, 12)
    assert "forgotten" in errors
    assert "left out" in errors
    assert (chats[-1][0], chats[-1][-3], chats[-1][-1]) == ("S", "Turn 10", "Turn 11")
    assert "Turn 0" not in chats[-1]


def test_forgetting_leaves_the_reply_room(run, tiny_gguf, model, monkeypatch):
    script(monkeypatch, [*model.tokenize("z") * 90, model.token_eos])
    status, output, errors = run("chat", tiny_gguf, "-c", 200, stdin=b"a\nb\nc\nd\n")
    assert (status, output) == (0, ("z" * 90 + "\n") * 4)
    assert "forgotten" in errors


def test_a_backslash_continues_a_line(run, tiny_gguf, chats):
    for terminal in (False, True):
        errors = run("chat", tiny_gguf, stdin=b"a\\\n\\\nb\nc\\", terminal=terminal)[2]
        assert chats[-1] == ["a\n\nb", "Yes", "c"]
        assert ("End a line with \\" in errors) == terminal


def test_ctrl_c_clears_the_message_and_keeps_the_history(run, tiny_gguf, chats, monkeypatch):
    typed = Mock(side_effect=["One?", "half\\", KeyboardInterrupt, "Two?", EOFError])
    monkeypatch.setattr("builtins.input", typed)
    assert run("chat", tiny_gguf, terminal=True)[:2] == (0, "Yes\nYes\n")
    assert chats[-1] == ["One?", "Yes", "Two?"]


def test_a_paste_is_one_turn():
    readline = pytest.importorskip("readline")
    if "libedit" in readline.__doc__ or readline._READLINE_RUNTIME_VERSION < 0x801:
        pytest.skip("this readline has no bracketed paste")
    code = "import sys; from llama_cpp.cli.turns import read_turns; t = next(read_turns(sys.stdin)); "
    command = [sys.executable, "-c", code + "print(repr(t), file=sys.stderr)"]
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE, env=environment
    ) as process:
        try:
            shown = b""
            while b"> " not in shown and select.select([ours], [], [], DEADLINE)[0]:
                shown += os.read(ours, 1000)
            assert b"\x1b[?2004h" in shown  # asks the terminal to mark pastes
            os.write(ours, b"\x1b[200~one\rtwo\x1b[201~\r")
            assert process.communicate(timeout=DEADLINE)[1].endswith(b"'one\\ntwo'\n")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    ("args", "errors"),
    [
        ("Hi -n 3 >&-", "Standard output is closed"),
        ("- <&-", "Standard input is closed"),
        ("<&-", "Standard input is closed"),
        ("Hi -n -2 2>&-", ""),
    ],
)
def test_a_closed_standard_stream(tiny_gguf, args, errors):
    command = ["sh", "-c", f'"$@" {args}', "sh", *COMMAND, "chat", tiny_gguf]
    process = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", bool(errors))
    assert errors in process.stderr


def test_info_needs_no_weights_and_escapes_what_the_file_holds(run, tiny_gguf, tmp_path, monkeypatch):
    path = edited_gguf(tiny_gguf, tmp_path / "m.gguf", {"general.name": "red\x1b[31m\nname"})
    monkeypatch.delattr(_native, "Backend")
    status, output, errors = run("info", path, "--metadata", "--tensors")
    rows = dict(map(str.strip, row.split("  ", 1)) for row in output.splitlines() if row)
    tensors = gguf.GGUFReader(path).tensors
    assert (status, errors) == (0, "")
    assert rows["name"] == r"red\x1b[31m\nname"
    assert rows["context length"] == rows["llama.context_length"] == "512"
    assert rows["parameters"] == f"{sum(tensor.n_elements for tensor in tensors):,}"
    assert all(rows[t.name].split(maxsplit=1) == ["F32", str(t.data.shape)] for t in tensors)


def test_convert(run, tmp_path):
    from hf_models import make_llama

    folder, output = make_llama(tmp_path / "model"), tmp_path / "out.gguf"
    run("--version")  # takes what making the model printed
    status, printed, progress = run("convert", folder, output, "--type", "f16")
    assert (status, printed) == (0, f"{output}\n")
    assert "100%" in progress
    assert Model(output).desc.endswith(" F16")
    assert run("convert", f"{folder}:Q4_0", output, "-q") == (0, f"{output}\n", "")
    assert Model(output).desc.endswith(" Q4_0")


@pytest.mark.parametrize(("command", "rest"), [("quantize", ["Q8_0"]), ("convert", [])])
def test_an_output_that_ends_in_a_separator_is_refused(run, tiny_gguf, tmp_path, command, rest):
    status, _, errors = run(command, tiny_gguf, f"{tmp_path}/new/", *rest)
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "new/': it names a folder" in errors


def test_doctor(run, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_CPU", "scalar")
    status, output, errors = run("doctor")
    rows = dict(map(str.strip, row.split("  ", 1)) for row in output.splitlines())
    assert (status, errors) == (0, "")
    assert rows["llama-cpp-native"] == llama_cpp.__version__
    assert "scalar" in rows["path in use"]
    assert rows["gpu"].startswith("not used. ")

    record = tmp_path / "llama_cpp_python-0.3.9.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: llama_cpp_python\nVersion: 0.3.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    status, _, errors = run("doctor")
    assert status == 1
    assert "llama-cpp-python 0.3.9 is installed too" in errors


def test_asking_for_a_gpu_warns_in_one_line(run, tiny_gguf):
    status, _, errors = run("generate", tiny_gguf, "Hi", "-n", 1, "-ngl", 99)
    assert (status, errors.count("\n")) == (0, 1)
    assert errors.startswith("llama-cpp: warning: -ngl 99, but the model runs on the CPU.")


@pytest.mark.parametrize(
    ("args", "stdin", "status", "text"),
    [
        ([], b"", 2, "COMMAND"),
        (["serve!"], b"", 2, "invalid choice"),
        (["generate"], b"", 2, "SOURCE"),
        (["generate", "MODEL", "Hi", "-n", "many"], b"", 2, "many"),
        (["generate", "MODEL", "Hi", "--top-p", "3"], b"", 1, ": --top-p must"),
        (["generate", "MODEL", "Hi", "--temp", "-1"], b"", 1, ": --temp must"),
        (["generate", "MODEL", "Hi", "-n", "-2"], b"", 1, ": -n must be from -1"),
        (["generate", "MODEL", "Hi", "-c", "-2"], b"", 1, ": -c must"),
        (["generate", "MODEL", "Hi", "-t", "0"], b"", 1, ": -t must"),
        (["generate", "MODEL", "Hi", "-s", "-2"], b"", 1, ": --seed must"),
        (["generate", "MODEL", "Hi", "--revision", "a b"], b"", 1, ": --revision must"),
        (["generate", "MODEL", "Hi " * 50, "-c", "8"], b"", 1, "or raise -c."),
        (["generate", "MODEL", "Hi " * 600], b"", 1, "trained length. Shorten the prompt, or set -c "),
        (["chat", "MODEL", "Hi", "--chat-template-file", os.devnull], b"", 1, "with --chat-template-file."),
        (["info", "./top_p n_ctx.gguf"], b"", 1, "top_p n_ctx.gguf"),
        (["generate", "MODEL", "Hi " * 50, "-c", "8"], b"", 1, "holds 8"),
        (["generate", "MODEL", "Hi", "-f", "also"], b"", 1, "not both"),
        (["generate", "MODEL", "-f", "./absent"], b"", 1, "absent"),
        (["generate", "MODEL", "-f", "~no-such-user/text"], b"", 1, "no-such-user"),
        (["generate", "MODEL"], b"\xff\xfe", 1, "Standard input is not UTF-8"),
        (["tokenize", "MODEL", "-"], b"a\xc3", 1, "Standard input is not UTF-8"),
        (["chat", "MODEL"], b"\xff\n", 1, "Standard input is not UTF-8"),
        (["perplexity", "MODEL", "-"], b"\xff", 1, "Standard input is not UTF-8"),
        (["chat", "./absent.gguf", "Hi"], b"", 1, "absent.gguf"),
        (["info", __file__], b"", 1, "GGUF"),
    ],
)
def test_an_error_is_one_line(run, tiny_gguf, args, stdin, status, text):
    outcome, output, errors = run(*(tiny_gguf if arg == "MODEL" else arg for arg in args), stdin=stdin)
    assert (outcome, output, errors.count("\n")) == (status, "", 1)
    assert errors.startswith("llama-cpp: error: ")
    assert text in errors


@pytest.mark.parametrize(
    "args",
    [
        "generate -f",
        "generate Hi --grammar-file",
        "generate Hi --json-schema-file",
        "chat Hi --chat-template-file",
        "embed -f",
        "perplexity",
    ],
)
def test_a_file_that_is_not_utf8_is_named(run, tiny_gguf, tmp_path, args):
    (path := tmp_path / "latin.txt").write_text("café au lait", encoding="latin-1")
    command, *flags = args.split()
    status, _, errors = run(command, tiny_gguf, *flags, path)
    assert status == 1
    assert f"'{path}' is not UTF-8 text: the byte 0xE9" in errors


@pytest.mark.parametrize("args", [["generate", "Hi"], ["info"]])
def test_a_closed_pipe_is_quiet(tiny_gguf, args):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, args[0], tiny_gguf, *args[1:]]
    process = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, timeout=DEADLINE, check=False)
    os.close(writing)
    assert (process.returncode, process.stderr) == (141, b"")


def test_ctrl_c_is_quiet(tiny_gguf):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "chat", tiny_gguf, "-n", "2", "--temp", "0"], **pipes) as process:
        process.stdin.write(b"Hello\n")
        process.stdin.flush()
        process.stdout.readline()
        time.sleep(0.5)  # until it waits for the next turn
        process.send_signal(signal.SIGINT)
        # This closes the input, as Ctrl-C ends a pipe's writer too. Python sees a signal that comes
        # just before a read only once the read returns.
        _, errors = process.communicate(timeout=DEADLINE)
        assert (process.returncode, errors) == (130, b"")


def test_ctrl_c_during_the_commands_own_imports_is_quiet():
    code = """
        import runpy, sys
        import llama_cpp

        class Interrupter:
            def find_spec(self, name, *_):
                if name == "argparse" or name.startswith("llama_cpp.cli."):
                    raise KeyboardInterrupt

        sys.meta_path.insert(0, Interrupter())
        runpy.run_module("llama_cpp")
    """
    process = run_python(code, "doctor")
    assert (process.returncode, process.stderr) == (130, "")
