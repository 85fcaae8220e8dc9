"""What is done with a file or a grammar that may hold anything. Nothing but a `LlamaError` may come of it."""

import json
import struct
import zlib
from contextlib import suppress

import numpy as np

from llama_cpp import Batch, Context, ContextParams, Grammar, LlamaError, Model

TEXT = "the wall, <|im_end|> é 你"


def use_model(path):
    """Each call has its turn, whichever fail. Returns whether the model answered them all."""
    n_answered = 0
    with suppress(LlamaError), Model(path, vocab_only=True) as model:
        dict(model.metadata), model.desc, model.n_params
        model.detokenize(model.tokenize(TEXT, add_bos=True, special=True))
    with suppress(LlamaError), Model(path, n_threads=1, n_ubatch=8) as model:
        for call in (
            lambda: model.eval([1, 2, 3]),
            lambda: model.chat(TEXT, max_tokens=2, seed=1),
            lambda: model.embed([[1, 2]]),
        ):
            with suppress(LlamaError):
                call()
                n_answered += 1
    return n_answered == 3


def use_grammar(model, text):
    with suppress(LlamaError):
        model.generate([5], grammar=Grammar.from_gbnf(text), max_tokens=3, seed=1)


def open_session(data):
    """The header and the body, without the sizes and the checksum that would stop nearly every change."""
    n_header_bytes = struct.unpack_from("<I", data, 12)[0]
    return data[24 : 24 + n_header_bytes] + b"\0" + data[24 + n_header_bytes : -4]


def sealed_session(data):
    header, _, body = data.partition(b"\0")
    whole = struct.pack("<8sIIQ", b"LCPPSESS", 1, len(header), len(body)) + header + body
    return whole + struct.pack("<I", zlib.crc32(whole))


def session_context(model):
    return Context(model, ContextParams(n_seq_max=3, n_ctx=400, n_threads=1, n_ubatch=8))


def write_session(model, path, n_tokens):
    context = session_context(model)
    context.eval([5 + i for i in range(n_tokens)], 0)
    context.kv_cache_seq_cp(0, 1, 0, 2)
    context.decode(Batch.get_one([7], pos_zero=2, seq_id=1))
    context.save_session_file(path, [5, 6])
    assert json.loads(open_session(path.read_bytes()).partition(b"\0")[0])["arrays"]
    return path


def use_session(context, path):
    with suppress(LlamaError):
        context.load_session_file(path)
        with suppress(LlamaError):
            np.sum(context.logits)
        for seq_id in range(3):
            for position in (context.kv_cache_seq_pos_max(seq_id) + 1, 1):
                with suppress(LlamaError):
                    context.decode(Batch.get_one([5], pos_zero=position, seq_id=seq_id))
        with suppress(LlamaError):
            context.kv_cache_seq_add(0, 1, -1, 3)
        with suppress(LlamaError):
            context.kv_cache_seq_cp(0, 1, 0, -1)
        context.save_session_file(path, [])
