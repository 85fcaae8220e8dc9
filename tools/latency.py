#!/usr/bin/env python3
"""Time a new process to its first token beside llama-cpp-python, and a stream beside bare decoding.

Both packages are imported as llama_cpp, so the peer needs a Python of its own.
"""

import argparse
import os
import subprocess
import sys
import time

from llama_cpp import Context, Model

PROMPT = "The capital of France is"
N_TOKENS = 64
THREADS = len(os.sched_getaffinity(0))

OURS = f"""
import sys, llama_cpp
model = llama_cpp.Model(sys.argv[1], n_threads={THREADS})
model.generate({PROMPT!r}, max_tokens=1)
print(flush=True)
"""
PEER = f"""
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_threads={THREADS}, n_threads_batch={THREADS}, verbose=False)
model({PROMPT!r}, max_tokens=1)
print(flush=True)
"""


def first_token_seconds(python: str, program: str, path: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([python, "-c", program, path], stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            sys.exit(f"{python} gave no token.")
        return time.perf_counter() - start


def decode_rate(context: Context, prompt: list[int]) -> float:
    context.eval(prompt, n_past=0)
    start = time.perf_counter()
    for position in range(len(prompt), len(prompt) + N_TOKENS):
        context.eval([position], n_past=position)
    return N_TOKENS / (time.perf_counter() - start)


def stream_rate(model: Model) -> float:
    """With the default sampling, from the first token on. A reply that ends early is drawn again."""
    for seed in range(100):
        stream = model.stream(PROMPT, max_tokens=N_TOKENS + 1, seed=seed)
        first_piece = next(stream, None)
        start = time.perf_counter()
        for _ in stream:
            pass
        seconds = time.perf_counter() - start
        tokens = stream.result.tokens if stream.result is not None else []
        # A first token that is not whole text would let later ones come before the clock starts.
        if len(tokens) == N_TOKENS + 1 and model.token_to_bytes(tokens[0]) == str(first_piece).encode():
            return N_TOKENS / seconds
    sys.exit("Every reply ended early.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("peer_python", help="a Python that has llama-cpp-python")
    parser.add_argument(
        "--rounds", type=int, default=5, help="the two take turns, and each one's best counts"
    )
    args = parser.parse_args()

    programs = [(sys.executable, OURS), (args.peer_python, PEER)]
    starts = [[first_token_seconds(*program, args.gguf) for program in programs] for _ in range(args.rounds)]
    ours, peer = map(min, zip(*starts, strict=True))
    print(f"first token  ours {ours:.2f} s   llama-cpp-python {peer:.2f} s   ratio {peer / ours:.2f}")

    with Model(args.gguf) as model, Context(model) as context:
        rates = [
            (stream_rate(model), decode_rate(context, model.tokenize(PROMPT))) for _ in range(args.rounds)
        ]
    streamed, decoded = map(max, zip(*rates, strict=True))
    print(f"tokens/s     stream {streamed:.1f}   bare decode {decoded:.1f}   share {streamed / decoded:.1%}")


if __name__ == "__main__":
    main()
