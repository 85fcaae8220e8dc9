"""Time speculative decoding in turns with plain decoding, on a text to copy from and on a free one."""

import argparse
import time

from llama_cpp import Model

CODE = """
def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2


def spread(values):
    ordered = sorted(values)
    return ordered[-1] - ordered[0]
"""
TASKS = {
    "edit": f"Rename the argument `values` to `numbers`, and give the whole code again.\n```python{CODE}```",
    "free": "Explain how rivers shape a landscape.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft_model")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3, help="the best of each counts")
    args = parser.parse_args()
    models = {
        "plain": Model(args.model),
        "ngram": Model(args.model, draft="ngram"),
        "model": Model(args.model, draft=Model(args.draft_model)),
    }
    for task, prompt in TASKS.items():
        rates, texts = dict.fromkeys(models, 0.0), set()
        for model in models.values():
            model.chat(prompt, max_tokens=4)  # so that the prompt is in the caches
        for _ in range(args.rounds):
            for name, model in models.items():
                start = time.perf_counter()
                reply = model.chat(prompt, max_tokens=args.tokens, temperature=0)
                rates[name] = max(rates[name], len(reply.tokens) / (time.perf_counter() - start))
                texts.add(reply)
        figures = "  ".join(
            f"{name} {rate:.1f} tokens/s ({rate / rates['plain']:.2f})" for name, rate in rates.items()
        )
        print(f"{task}: {figures}  {'same text' if len(texts) == 1 else 'TEXTS DIFFER'}")


if __name__ == "__main__":
    main()
