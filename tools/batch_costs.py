#!/usr/bin/env python3
"""Time every batch size from 1 to 64, and find the largest step up in the cost of a token."""

import argparse
import time
from statistics import median

from llama_cpp import Batch, Context, ContextParams, Model

SIZES = range(1, 65)


def seconds(context: Context, n_tokens: int) -> float:
    """One token for each of `n_tokens` sequences, all with logits, as a server decodes."""
    batch = Batch(n_tokens)
    for sequence in range(n_tokens):
        batch.add(100 + sequence, 1, [sequence], True)
    context.kv_cache_seq_rm(-1, 1, -1)
    start = time.perf_counter()
    context.decode(batch)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--rounds", type=int, default=7, help="sizes take turns; the median counts")
    args = parser.parse_args()

    with Model(args.source) as model, Context(model, ContextParams(n_seq_max=len(SIZES))) as context:
        for sequence in range(len(SIZES)):
            context.decode(Batch.get_one([100], seq_id=sequence))
        rounds = [[seconds(context, size) / size for size in SIZES] for _ in range(args.rounds)]
    costs = dict(zip(SIZES, map(median, zip(*rounds, strict=True)), strict=True))
    print("ms a token:", "  ".join(f"{size}: {1000 * cost:.2f}" for size, cost in costs.items()))
    rise, smaller, larger = max((costs[b] / costs[a] - 1, a, b) for a in SIZES for b in SIZES if a < b)
    print(f"largest rise: {rise:+.1%}, from {smaller} tokens to {larger}")


if __name__ == "__main__":
    main()
