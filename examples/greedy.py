#!/usr/bin/env python3
"""Continue a prompt with the likeliest token each time, using Batch and decode as in llama_cpp.rb."""

import argparse
import sys

from llama_cpp import Batch, Context, ContextParams, Model, ModelParams, TokenDataArray


def fill(batch: Batch, tokens: list[int], n_past: int) -> None:
    """Put the tokens in sequence 0, and ask for the logits of the last."""
    for i, token in enumerate(tokens):
        batch.set_token(i, token)
        batch.set_pos(i, n_past + i)
        batch.set_n_seq_id(i, 1)
        batch.set_seq_id(i, 0, 0)
        batch.set_logits(i, i == len(tokens) - 1)
    batch.n_tokens = len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("-n", "--n-predict", type=int, default=32)
    args = parser.parse_args()

    model = Model(model_path=args.model, params=ModelParams())
    unread = model.tokenize(text=args.prompt, add_bos=model.add_bos_token)
    if not unread:
        parser.error("the prompt is empty")
    params = ContextParams()
    params.n_ctx = len(unread) + args.n_predict
    context = Context(model=model, params=params)
    batch = Batch(max_n_token=len(unread), n_embd=0, max_n_seq=1)

    n_past = 0
    for _ in range(args.n_predict):
        fill(batch, unread, n_past)
        context.decode(batch)
        n_past += batch.n_tokens
        token = context.sample_token_greedy(TokenDataArray.from_logits(context.logits))
        if model.token_is_eog(token):
            break
        sys.stdout.buffer.write(model.token_to_bytes(token))  # a token may be part of a character
        sys.stdout.flush()
        unread = [token]
    print()


if __name__ == "__main__":
    main()
