#!/usr/bin/env python3
"""Time the ways to choose a token on a model's own logits, as shares of the time to compute one."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llama_cpp import Context, Model, TokenDataArray
from llama_cpp.sampling import token_logprobs

PROMPT = "Write a short story about a lighthouse keeper."
# The package's defaults, stated so that a model's own keys do not replace them.
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0, "repeat_penalty": 1, "seed": 0}
KEYWORDS: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"repeat_penalty": 1.1},
    {"logit_bias": {0: -np.inf}},
    {"tfs_z": 0.95, "typical_p": 0.95, "dynatemp_range": 0.5},
    {"top_k": 0, "top_p": 1, "min_p": 0.05},
    {"top_k": 0},
    {"top_k": 0, "top_p": 1, "typical_p": 0.95},
    {"top_k": 0, "top_p": 1, "tfs_z": 0.95},
    {"mirostat_mode": 1},
    {"mirostat_mode": 2},
]

Way = Callable[[NDArray[np.float32], list[int], int], int]


def chain(model: Model, keywords: dict[str, Any]) -> Way:
    return model._loaded().sampling(None, DEFAULTS | keywords).make_sampler().sample


def single_steps(context: Context) -> Way:
    def choose(logits: NDArray[np.float32], recent: list[int], index: int) -> int:
        candidates = TokenDataArray.from_logits(logits)
        context.sample_repetition_penalties(candidates, recent, 1.1, 0, 0)
        context.sample_top_k(candidates, 40)
        context.sample_tail_free(candidates, 1)
        context.sample_typical(candidates, 1)
        context.sample_top_p(candidates, 0.95)
        context.sample_temp(candidates, 0.8)
        return context.sample_token(candidates)

    return choose


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("-n", "--tokens", type=int, default=32, help="for each way; the median counts")
    args = parser.parse_args()

    with Model(args.source) as model, Context(model) as context:
        ways = {
            ", ".join(f"{name}={value}" for name, value in keywords.items()) or "defaults": chain(
                model, keywords
            )
            for keywords in KEYWORDS
        }
        ways["what logprobs=5 adds"] = lambda logits, recent, index: token_logprobs(logits, 0, 5).token
        ways["from_logits and the gem's chain"] = single_steps(context)

        print(f"{model.desc}, {model.n_vocab:,} tokens\n{'µs':>8} {'share':>7}")
        for name, way in ways.items():
            tokens, follow = model.tokenize(PROMPT, add_bos=model.add_bos_token), chain(model, {})
            context.eval(tokens[:-1], 0)
            computing, choosing = [], []
            # Each choice follows a real token, which leaves the processor's caches as generation does.
            for index in range(args.tokens):
                start = time.perf_counter()
                context.eval(tokens[-1:], len(tokens) - 1)
                logits, computed = context.logits, time.perf_counter()
                way(logits, tokens[-64:], index)
                choosing.append(time.perf_counter() - computed)
                computing.append(computed - start)
                tokens.append(follow(logits, [], index))
            seconds, token_seconds = statistics.median(choosing), statistics.median(computing)
            print(
                f"{seconds * 1e6:8.0f} {seconds / token_seconds:7.2%} of {token_seconds * 1e3:.1f} ms  {name}"
            )


if __name__ == "__main__":
    main()
