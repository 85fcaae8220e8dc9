"""The manual names all that is public, its links lead somewhere, and its limits are the code's."""

import dataclasses
import importlib
import re
import sys
from pathlib import Path

import pytest

import llama_cpp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("vendor/ggml/**/README.md"))]
WORDS = {word for page in PAGES for word in re.findall(r"\w+", page.read_text(encoding="utf-8"))}


def public_names():
    for name in llama_cpp.__all__:
        value = getattr(llama_cpp, name)
        if isinstance(value, int):  # constants are listed by family
            continue
        yield name
        if isinstance(value, type):
            own = [vars(kind) for kind in value.__mro__ if kind.__module__.startswith("llama_cpp")]
            fields = (
                [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            )
            members = [*fields, *(member for names in own for member in names)]
            yield from (
                member.replace("get_", "set_") if value is llama_cpp.Batch and member != "get_one" else member
                for member in members
                if not member.startswith("_")
            )


def test_every_public_name_is_in_the_manual():
    assert set(public_names()) - WORDS == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                anchor
            )


def test_the_files_that_contributing_names_exist():
    text = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    folders = {"engine": "vendor/ggml/src", "package": "python/llama_cpp"}
    paths = re.findall(r"`(engine|package|vendor|src|tests|\.ci)/([\w./-]*)`", text)
    assert paths
    assert [path for top, path in paths if not (ROOT / folders.get(top, top) / path).exists()] == []


def ours(module, *names):
    values = vars(importlib.import_module(f"llama_cpp.{module}"))
    return [values[name] for name in names]


def in_source(path, *names):
    """Constants that cannot be imported: `NAME 5`, `NAME = 5,` or `NAME = 1 << 5`."""
    text = (ROOT / path).read_text(encoding="utf-8")
    found = [re.search(rf"\b{name}[ =]+(?:int64_t{{)?([\d_]+)}}?(?: << (\d+))?", text) for name in names]
    return [int(each[1]) << int(each[2] or 0) for each in found]


def limits_in_code():
    """By a row's first cell and the start of its second, the numbers of its third. `None` has no constant."""
    from jinja2.sandbox import MAX_RANGE

    def engine(path, *names):
        return in_source(f"vendor/ggml/{path}", *names)

    def grammar(*names):
        return ours("grammar.limits", *names)

    def request(*names):
        return ours("protocol.limits", *names)

    library = "python/llama_cpp/grammar/library.py"
    int32, last_id = ours("arguments", "INT32_MAX", "MAX_SEQ_ID")
    value, made, growth = ours("chat.budget", "MAX_VALUE", "MAX_MADE", "GROWTH")
    shares = ours("placement", "MEMORY_SHARE", "GPU_CACHE_SHARE", "PAGE_SLACK_SHARE")
    memory, gpu, slack = (round(100 * share) for share in shares)
    run_tokens = engine("include/ggml-plan.h", "GGML_MAX_RUN_TOKENS")
    (nesting,) = grammar("MAX_NESTING")
    return {
        "GGUF keys": engine("include/ggml-gguf.h", "GGML_GGUF_MAX_KEYS"),
        "GGUF tensors": engine("include/ggml-gguf.h", "GGML_GGUF_MAX_TENSORS"),
        "GGUF a string": [],
        "GGUF arrays": [],
        "GGUF a tensor's": engine("include/ggml.h", "GGML_MAX_DIMS"),
        "GGUF the size": [int32],
        "GGUF parts": engine("src/gguf/gguf.cpp", "kMaxParts"),
        "GGUF a file": None,
        "model layers": ours("hyperparams", "MAX_LAYERS"),
        "model heads": ours("hyperparams", "MAX_HEADS"),
        "model tokens": ours("hyperparams", "MAX_WIDTH"),
        "model width": ours("hyperparams", "MAX_WIDTH"),
        "model an added": ours("tokenizer.added", "MAX_LENGTH"),
        "model the trained": [int32],
        "model values": engine("include/ggml-graph.h", "GGML_MAX_HEAD_SIZE"),
        "model taps": engine("include/ggml-graph.h", "GGML_MAX_TAPS"),
        "conversion a JSON": ours("convert.files", "MAX_SMALL_FILE_BYTES"),
        "conversion a safetensors": ours("convert.safetensors", "MAX_HEADER_BYTES"),
        "conversion dimensions": ours("convert.safetensors", "MAX_DIMENSIONS"),
        "conversion experts": ours("convert.checkpoint", "MAX_EXPERTS"),
        "adapter ways": ours("adapters.patterns", "MAX_WAYS"),
        "adapter time": ours("adapters.patterns", "MAX_SECONDS"),
        "adapter a name": ours("adapters.patterns", "MAX_NAME"),
        "quantizing a name": ours("quantizing.importance", "_MAX_TEXT_BYTES"),
        "context a sequence's": [],
        "context an encoder's text": ours("network", "MAX_WHOLE_TEXT"),
        "context the cache in": [memory],
        "context the cache on": [gpu],
        "context partly": [slack],
        "context `n_ctx`": [int32],
        "context a position": [int32],
        "context tokens computed": run_tokens,
        "context an encoder's `n_batch`": run_tokens,
        "context `n_seq_max`": [last_id + 1],
        "context a sequence id": [last_id],
        "context a `Batch`'s `max_n_token * max_n_seq`": ours("batch", "MAX_ENTRIES"),
        "context a `Batch`'s `max_n_token * n_embd`": [int32],
        "context threads": ours("_native", "MAX_THREADS"),
        "context `n_draft`": ours("scheduling.speculation", "MAX_DRAFT"),
        "context tokens by which": ours("scheduling.drafters", "MAX_PADDING"),
        "session the header": ours("context.session.container", "MAX_HEADER_BYTES"),
        "GPU a `top_k`": engine("src/offload.cpp", "kMostTopKSteps"),
        "GPU a dimension": [int32 // 2],
        "GPU on CUDA": engine("src/cuda/arguments.h", "kMostSize"),
        "GPU on Metal": None,
        "text for BPE": ours("tokenizer.bpe", "_MAX_RUN"),
        "text for WordPiece": None,
        "messages nesting": ours("chat.messages", "_MAX_DEPTH"),
        "messages digits": [sys.int_info.default_max_str_digits],
        "template its text": ours("chat.sandbox", "MAX_TEMPLATE_LENGTH"),
        "template CPU time": ours("chat.budget", "MAX_SECONDS"),
        "template characters or": [value, growth],
        "template characters that": None,
        "template characters over": [made, growth**2],
        "template an integer": ours("chat.budget", "MAX_INTEGER_BITS"),
        "template a `range`": [MAX_RANGE],
        "template nesting": [],
        "grammar characters of GBNF": grammar("MAX_LENGTH"),
        "grammar elements": grammar("MAX_LENGTH"),
        "grammar characters of a regex": ours("grammar.regex", "_MAX_OUTPUT"),
        "grammar rules": grammar("MAX_RULES"),
        "grammar a chain": grammar("MAX_CHAIN"),
        "grammar groups within groups": [nesting],
        "grammar groups within a regex": [3 * nesting],
        "grammar a count": grammar("MAX_REPEAT"),
        "grammar different": grammar("MAX_TOKEN_REFERENCES"),
        "grammar optional": grammar("MAX_OPTIONAL"),
        "grammar symbols": in_source(library, "max_grammar_size"),
        "grammar the parser's items for": in_source(library, "step_max_items"),
        "grammar the parser's items at": in_source(library, "max_items_in_row"),
        "grammar the lexer's": in_source(library, "step_lexer_fuel"),
        "grammar a token": ours("grammar.tokens", "_MAX_TOKEN_BYTES"),
        "schema nesting": grammar("MAX_SCHEMA_NESTING"),
        "schema subschemas": grammar("MAX_SUBSCHEMAS"),
        "schema properties": grammar("MAX_PROPERTIES"),
        "schema `prefixItems`": grammar("MAX_PROPERTIES"),
        "schema options": grammar("MAX_OPTIONS"),
        "schema pairs": ours("grammar.exclusion", "_MAX_STEPS"),
        "schema optional": grammar("MAX_COUNTED_PROPERTIES"),
        "schema `minItems`": grammar("MAX_ITEMS"),
        "schema digits": None,
        "schema alternatives": ours("chat.schemas", "_MAX_STEPS"),
        "server a request's": request("MAX_BODY_BYTES"),
        "server open": request("MAX_QUEUE"),
        "server time to send": ours("server.exchange", "STALL_SECONDS"),
        "server time in which": ours("server.exchange", "STALL_SECONDS"),
        "request prompts times": request("MAX_ITEMS"),
        "request texts": request("MAX_ITEMS"),
        "request documents": request("MAX_ITEMS"),
        "request `n`": request("MAX_N"),
        "request prompt tokens": request("MAX_PROMPT_TOKENS"),
        "request `logprobs`": request("MAX_TOP_LOGPROBS"),
        "request `stop`": request("MAX_STOPS"),
        "request characters": request("MAX_STOP_LENGTH"),
        "batch job a line": ours("jobs.input_file", "MAX_LINE_BYTES"),
        "batch job failures": ours("jobs.doubts", "MAX_DOUBTFUL"),
        "snapshot files": in_source("tools/vendoring/containers.py", "MAX_FILES"),
        "snapshot their size": in_source("tools/vendoring/containers.py", "MAX_BYTES"),
    }


def test_the_table_of_limits_has_the_codes_numbers():
    text = (ROOT / "docs/limits.md").read_text(encoding="utf-8")
    _, *rows = re.findall(r"^\| \**(.*?)\** \| (.*?) \| (.*?) \|", text, re.MULTILINE)
    expected, shifts = limits_in_code(), {"": 0, "KiB": 10, "MiB": 20}
    for area, what, most in rows:
        keys = [key for key in expected if f"{area} {what}".startswith(key)]
        assert len(keys) == 1, (area, what)
        numbers = re.findall(r"(\d(?:,?\d)*) ?([KM]iB)?", most)
        stated = [int(digits.replace(",", "")) << shifts[unit] for digits, unit in numbers]
        assert expected.pop(keys[0]) in (stated, None), (area, what)
    assert not expected
