#!/usr/bin/env python3
"""Time embedding a list of sentences, beside llama-cpp-python and sentence-transformers.

Both engines are imported as llama_cpp, so the peer needs a Python of its own.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from pydoc_data.topics import topics

from llama_cpp.sources import resolve

THREADS = len(os.sched_getaffinity(0))

OURS = f"""
import llama_cpp
embed = llama_cpp.Model(sys.argv[1], n_threads={THREADS}).embed
"""
PEER = f"""
import llama_cpp
embed = llama_cpp.Llama(
    sys.argv[1], embedding=True, n_threads={THREADS}, n_threads_batch={THREADS}, verbose=False
).embed
"""
REFERENCE = f"""
import sentence_transformers, torch
torch.set_num_threads({THREADS})
embed = sentence_transformers.SentenceTransformer(sys.argv[1], device="cpu").encode
"""
TIMING = """
texts, seconds = json.load(sys.stdin), []
embed(["Warm up.", "And once more."])
for _ in range(int(sys.argv[2])):
    start = time.perf_counter()
    assert len(embed(texts)) == len(texts)
    seconds.append(time.perf_counter() - start)
print(min(seconds))
"""


def sentences(count: int) -> list[str]:
    """English of 5 to 25 words, from the help texts that come with Python."""
    words = [part.split() for text in topics.values() for part in re.split(r"[.:;]\s|\n\n", text)]
    found = sorted(
        {" ".join(each) + "." for each in words if 5 <= len(each) <= 25 and len("".join(each)) < 160}
    )
    random.Random(0).shuffle(found)
    return [found[i % len(found)] for i in range(count)]


def best_seconds(python: str, setup: str, source: str, texts: list[str], rounds: int) -> float:
    environment = dict(os.environ)
    if setup == PEER:
        environment.pop("PYTHONPATH", None)
    command = [python, "-c", f"import json, sys, time{setup}{TIMING}", source, str(rounds)]
    run = subprocess.run(command, input=json.dumps(texts), env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{python} failed:\n{run.stderr}")
    return float(run.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="a Python that has llama-cpp-python")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub id or a folder"
    )
    parser.add_argument("--type", default="Q8_0", help="of the GGUF that both engines run")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3, help="each one's best counts")
    args = parser.parse_args()

    texts, path = sentences(args.sentences), str(resolve(f"{args.model}:{args.type}"))
    ours = best_seconds(sys.executable, OURS, path, texts, args.rounds)
    print(f"{'ours':22} {ours:.2f} s   {len(texts)} sentences, {THREADS} threads")
    for name, python, setup, source in [
        ("llama-cpp-python", args.peer_python, PEER, path),
        ("sentence-transformers", sys.executable, REFERENCE, args.model),
    ]:
        seconds = best_seconds(python, setup, source, texts, args.rounds)
        print(f"{name:22} {seconds:.2f} s   ratio {seconds / ours:.2f}")


if __name__ == "__main__":
    main()
