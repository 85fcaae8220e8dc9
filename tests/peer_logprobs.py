"""llama.cpp's log-probabilities for a text, from the file that llama-perplexity can save them in."""

import subprocess

import numpy as np

from hf_models import CORPUS

TEXT = " ".join(CORPUS * 3)
# The file has 16 bits for a range of 16, and llama.cpp's RoPE and attention are in 32 bits.
TOLERANCE = 3e-3


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def peer_logprobs(peer, path, folder, n_ctx, *flags):
    """The tokens of `TEXT`, a row a chunk, and the log-probabilities that each chunk is scored by."""
    text, saved = folder / "peer.txt", folder / "peer.logits"
    text.write_text(TEXT + "\n", encoding="utf-8")
    command = [peer("llama-perplexity"), "-m", path, "-f", text, "-c", n_ctx, "-b", n_ctx, "-t", 1, *flags]
    command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "--save-all-logits", saved]
    subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=True)
    content = saved.read_bytes()
    _, n_vocab, n_chunks = np.frombuffer(content, "<i4", 3, len("_logits_")).tolist()
    tokens = np.frombuffer(content, "<i4", n_chunks * n_ctx, 20).reshape(n_chunks, n_ctx)
    row = np.dtype([("step", "<f4"), ("least", "<f4"), ("codes", "<u2", n_vocab + n_vocab % 2)])
    rows = np.frombuffer(content, row, offset=20 + tokens.nbytes).reshape(n_chunks, -1)
    return tokens, rows["least"][..., None] + rows["step"][..., None] * rows["codes"][..., :n_vocab]


def assert_peer_agrees(peer, model, path, folder, *flags, n_ctx=96, tolerance=TOLERANCE):
    """`model` adds no BOS, and has an F32 cache."""
    tokens, expected = peer_logprobs(peer, path, folder, n_ctx, "--chunks", 1, *flags)
    ours = log_softmax(model.eval(tokens[0], logits_all=True))[n_ctx // 2 : -1]
    floor = ours.max(axis=1, keepdims=True) - 16
    np.testing.assert_allclose(np.maximum(ours, floor), expected[0], atol=tolerance, rtol=0)
