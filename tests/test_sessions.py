"""Session files."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import llama_cpp
from api_support import edited_gguf, random_tokens, run_python
from llama_cpp import (
    Batch,
    Context,
    ContextFullError,
    ContextParams,
    FileAccessError,
    LlamaError,
    Model,
    SessionFileError,
    TokenDataArray,
)
from native_graphs import ISAS
from tiny_models import exact_logits, write_llama

RELEASED = Path(__file__).parent / "released"
TOKENS = random_tokens(150)

GO_ON = """
def go_on(context, n_past):
    from llama_cpp import TokenDataArray

    rows = []
    for position in range(n_past, n_past + 10):
        context.eval([context.sample_token(TokenDataArray.from_logits(context.logits))], position)
        rows.append(context.logits)
    return rows
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("session") / "m.gguf", head_size=32)


@pytest.fixture
def saved(path, tmp_path):
    context = Context(Model(path))
    context.eval(TOKENS[:5], 0)
    context.kv_cache_seq_cp(0, 3, -1, -1)
    context.save_session_file(tmp_path / "s.session", TOKENS[:5])
    return tmp_path / "s.session"


def assert_refused(context, session, error=SessionFileError, match=None):
    """And that the context goes on as if nothing had happened."""
    context.eval([7, 8, 9], 0)
    expected = context.logits
    context.eval([7, 8], 0)
    before = context.logits, context._draws
    with pytest.raises(error, match=match):
        context.load_session_file(session)
    assert (context.kv_cache_token_count, context._draws) == (2, before[1])
    assert_array_equal(context.logits, before[0])
    context.eval([9], 2)
    assert_array_equal(context.logits, expected)


@pytest.mark.parametrize(("type_k", "type_v"), [("F16", "F16"), ("Q8_0", "Q4_0"), ("Q4_0", "F32")])
def test_a_new_process_goes_on_as_if_never_stopped(path, tmp_path, type_k, type_v):
    types = [int(getattr(llama_cpp, f"GGML_TYPE_{name}")) for name in (type_k, type_v)]
    context = Context(Model(path), ContextParams(type_k=types[0], type_v=types[1]))
    context.eval(TOKENS, 0)
    context.kv_cache_seq_rm(0, 10, 40)
    context.kv_cache_seq_add(0, 40, -1, -30)
    context.sample_token(TokenDataArray.from_logits(context.logits))
    context.save_session_file(session_path=tmp_path / "s", session_tokens=np.array(TOKENS[:120]))
    moved = shutil.copy(path, tmp_path / "renamed.gguf")

    script = GO_ON + (
        "import sys, numpy, llama_cpp\n"
        "model, session, out, type_k, type_v = sys.argv[1:]\n"
        "params = llama_cpp.ContextParams(type_k=int(type_k), type_v=int(type_v), n_threads=1)\n"
        "context = llama_cpp.Context(llama_cpp.Model(model, use_mmap=False), params)\n"
        "numpy.save(out, go_on(context, len(context.load_session_file(session))))\n"
    )
    result = run_python(script, moved, tmp_path / "s", tmp_path / "out.npy", *types)

    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    exec(GO_ON, names := {})
    assert_array_equal(np.load(tmp_path / "out.npy"), names["go_on"](context, 120))


def test_sequences_come_back_with_their_rows_shared(path, tmp_path):
    model = Model(path)
    context = Context(model, ContextParams(n_ctx=200))
    context.eval(TOKENS, 0)
    for seq_id in range(1, 6):
        context.kv_cache_seq_cp(0, seq_id, seq_id // 4 * 7, 140 - seq_id)
        context.decode(Batch.get_one(TOKENS[:seq_id], pos_zero=140, seq_id=seq_id))
    context.kv_cache_seq_rm(0, 100, 110)
    context.kv_cache_seq_div(5, 140, -1, 20)
    context.save_session_file(tmp_path / "s", [])
    restored = Context(model, ContextParams(n_ctx=200))
    restored.decode(Batch.get_one([5], seq_id=9))

    assert restored.load_session_file(tmp_path / "s") == []

    assert restored.kv_cache_token_count == context.kv_cache_token_count == 165
    assert restored.kv_cache_seq_pos_max(9) == -1
    assert restored._open_plan().native.page_count <= context._open_plan().native.page_count
    for seq_id in range(6):
        for each in (context, restored):
            each.decode(Batch.get_one([5], pos_zero=160, seq_id=seq_id))
        assert_array_equal(restored.logits, context.logits)


def test_embeddings_and_an_empty_context_come_back(path, tmp_path):
    params = ContextParams(embeddings=True, pooling_type=llama_cpp.LLAMA_POOLING_TYPE_MEAN)
    context, restored = Context(Model(path), params), Context(Model(path), params)
    context.save_session_file(tmp_path / "empty", [])
    context.eval(TOKENS[:9], 0)
    context.save_session_file(tmp_path / "s", [])

    restored.load_session_file(tmp_path / "s")
    assert_array_equal(restored.embeddings_seq(0), context.embeddings_seq(0))
    assert_array_equal(restored.logits, context.logits)

    restored.load_session_file(tmp_path / "empty")
    assert restored.kv_cache_token_count == 0
    with pytest.raises(LlamaError, match="no logits"):
        _ = restored.logits


def test_another_model_of_the_same_shape_is_refused(path, saved, tmp_path):
    def tuned(name, values):
        return values * np.float32(1.001) if name == "blk.1.attn_v.weight" else values

    other = edited_gguf(path, tmp_path / "tuned.gguf", edit_tensor=tuned)
    assert_refused(Context(Model(other)), saved, match=r"another model: m\.gguf.*not tuned\.gguf")
    retitled = edited_gguf(path, tmp_path / "retitled.gguf", {"general.name": "other"})
    assert Context(Model(retitled)).load_session_file(saved) == TOKENS[:5]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"type_k": llama_cpp.GGML_TYPE_Q8_0}, SessionFileError, "type_k=GGML_TYPE_F16"),
        ({"rope_freq_base": 500}, SessionFileError, "RoPE"),
        ({"n_ctx": 4}, ContextFullError, "5 positions.*n_ctx is 4"),
        ({"n_seq_max": 2}, SessionFileError, "sequence 3.*n_seq_max"),
    ],
)
def test_a_context_that_differs_is_told_how(path, saved, fields, error, message):
    assert_refused(Context(Model(path), ContextParams(**fields)), saved, error, message)


EPSILON = "llama.attention.layer_norm_rms_epsilon"


def test_other_hyperparameters_are_refused(path, saved, tmp_path):
    edited = edited_gguf(path, tmp_path / "edited.gguf", {EPSILON: 0.5})
    for model in (Model(path, kv_overrides={EPSILON: 0.5}), Model(edited)):
        assert_refused(Context(model), saved, match=f"{EPSILON} = .*has 0.5.*kv_overrides")
    assert_refused(Context(Model(path, kv_overrides={"llama.new": 1})), saved, match="llama.new = unset")

    Context(Model(path, kv_overrides={EPSILON: 0.5})).save_session_file(saved, [5])
    assert_refused(Context(Model(path)), saved, match=f"{EPSILON} = 0.5")
    assert Context(Model(edited)).load_session_file(saved) == [5]


def test_overrides_that_change_no_row_do_not_matter(path, saved):
    same = float(f"{Model(path).metadata[EPSILON]:g}")  # as a user would type it
    overrides = {EPSILON: same, "llama.context_length": 99, "tokenizer.ggml.add_bos_token": True}
    assert Context(Model(path, kv_overrides=overrides)).load_session_file(saved) == TOKENS[:5]


def test_a_cut_or_damaged_file_is_refused(path, saved):
    context, whole = Context(Model(path)), saved.read_bytes()
    for length in [*range(40), *range(40, len(whole), 97), len(whole) - 1]:
        saved.write_bytes(whole[:length])
        assert_refused(context, saved, match="cut short")
    for at in [*range(40), *range(40, len(whole), 97), len(whole) - 1]:
        saved.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        assert_refused(context, saved)
    for content, message in [
        (b"nsgg" + bytes(40), "llama.cpp"),
        (b"GGUF", "not a session"),
        (whole[:8] + b"\2" + whole[9:], "version 2"),
    ]:
        saved.write_bytes(content)
        assert_refused(context, saved, match=message)
    assert_refused(context, saved.with_name("missing"), FileNotFoundError, "missing")


def test_nonsense_under_a_right_checksum_loads_or_is_refused(path, saved):
    whole, rng, context = saved.read_bytes(), np.random.default_rng(0), Context(Model(path))
    (n_header,) = struct.unpack_from("<I", whole, 12)
    header, body = json.loads(whole[24 : 24 + n_header]), whole[24 + n_header : -4]
    nonsense = [None, -1, 2**70, 1.5, "x", [], {}, [None] * 4]
    cases = [(header | {key: value}, body) for key in header for value in nonsense]
    cases += [
        (header | {part: header[part] | {key: value}}, body)
        for part in ("origin", "arrays")
        for key in header[part]
        for value in nonsense
    ]
    for _ in range(100):  # the tokens and the runs
        words = np.frombuffer(body[:52], "<i4").copy()
        words[rng.integers(len(words))] = rng.choice([-2, -1, 0, 1, 3, 6, 70000, 2**31 - 1])
        cases.append((header, words.tobytes() + body[52:]))

    n_refused = 0
    for new_header, new_body in cases:
        text = json.dumps(new_header).encode()
        content = whole[:12] + struct.pack("<I", len(text)) + whole[16:24] + text + new_body
        saved.write_bytes(content + struct.pack("<I", zlib.crc32(content)))
        try:
            context.load_session_file(saved)
        except (SessionFileError, ContextFullError):
            n_refused += 1
        context.eval([5], 5)
    assert n_refused > len(cases) / 2


def test_a_path_that_ends_in_a_separator_is_refused(path, tmp_path):
    with pytest.raises(FileAccessError, match="names a folder"):
        Context(Model(path)).save_session_file(f"{tmp_path}/new/", [])
    assert not list(tmp_path.iterdir())


def test_a_failed_save_keeps_the_old_file(path, saved, monkeypatch):
    before, context = saved.read_bytes(), Context(Model(path))

    def full_disk(*_):
        yield np.zeros(3)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("llama_cpp.context.session.rows.dump", full_disk)
    with pytest.raises(FileAccessError, match="No space"):
        context.save_session_file(saved, [])
    assert [each.name for each in saved.parent.iterdir()] == [saved.name]
    assert saved.read_bytes() == before


@pytest.mark.parametrize("isa", ISAS)
def test_the_file_of_version_1_still_opens(monkeypatch, isa):
    """Sequence 0 read tokens 20 to 89. Sequence 1 shares 66 of them, and then read 200 and 201.

    The cache holds Q8_0 keys and F16 values, and one token has been drawn under seed 7.
    """
    monkeypatch.setenv("LLAMA_CPP_CPU", isa)
    model = RELEASED / "model.gguf"
    context = Context(Model(model), ContextParams(type_k=llama_cpp.GGML_TYPE_Q8_0))

    tokens = context.load_session_file(RELEASED / "version-1.session")

    assert tokens == list(range(20, 90))
    assert (context.kv_cache_token_count, context._draws) == (72, (7, 1))
    tolerance = 0.05  # of logits up to 4, through 8-bit keys
    assert_allclose(context.logits, exact_logits(model, [*tokens[:66], 200, 201])[-1], atol=tolerance)
    for seq_id, held in enumerate([tokens, [*tokens[:66], 200, 201]]):
        context.decode(Batch.get_one([5], pos_zero=len(held), seq_id=seq_id))
        assert_allclose(context.logits, exact_logits(model, [*held, 5])[-1], atol=tolerance)
