#!/usr/bin/env python3
"""Answer each line of standard input, with a sampler chain as in llama_cpp.rb.

The chat has no bound: a full cache forgets the older half of what follows the opening.
"""

import argparse
import sys
from collections.abc import Iterator

from llama_cpp import Batch, Context, ContextParams, Model, ModelParams, TokenDataArray

OPENING = "A user talks with an assistant, who answers in one line.\n"


class Chat:
    def __init__(self, context: Context) -> None:
        self.context, self.model = context, context.model
        opening = self.model.tokenize(text=OPENING, add_bos=self.model.add_bos_token)
        self.n_keep = min(len(opening), context.n_ctx // 2)
        self.cached: list[int] = []  # the token at each position
        self.read(opening)

    def shift(self) -> None:
        n_past = len(self.cached)
        n_discard = (n_past - self.n_keep + 1) // 2
        self.context.kv_cache_seq_rm(0, self.n_keep, self.n_keep + n_discard)
        self.context.kv_cache_seq_add(0, self.n_keep + n_discard, n_past, -n_discard)
        del self.cached[self.n_keep : self.n_keep + n_discard]

    def read(self, tokens: list[int]) -> None:
        while tokens:
            if len(self.cached) == self.context.n_ctx:
                self.shift()
            n_past = len(self.cached)
            n_tokens = min(len(tokens), self.context.n_ctx - n_past)
            self.context.decode(Batch.get_one(tokens=tokens, n_tokens=n_tokens, pos_zero=n_past, seq_id=0))
            self.cached += tokens[:n_tokens]
            tokens = tokens[n_tokens:]

    def sample(self) -> int:
        context = self.context
        candidates = TokenDataArray.from_logits(context.logits)
        context.sample_repetition_penalties(
            candidates, self.cached[-64:], penalty_repeat=1.1, penalty_freq=0.0, penalty_present=0.0
        )
        context.sample_top_k(candidates, k=40)
        context.sample_top_p(candidates, prob=0.95)
        context.sample_min_p(candidates, prob=0.05)
        context.sample_temp(candidates, temp=0.7)
        return context.sample_token(candidates)

    def answer(self, question: str, n_predict: int) -> Iterator[bytes]:
        """Yields bytes, since a token may be part of a character."""
        self.read(self.model.tokenize(text=f"User: {question}\nAssistant:"))
        for _ in range(n_predict):
            token = self.sample()
            piece, line_end, _rest = self.model.token_to_bytes(token).partition(b"\n")
            yield piece
            if line_end or self.model.token_is_eog(token):
                break
            self.read([token])
        self.read(self.model.tokenize(text="\n"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("-c", "--ctx-size", type=int, default=512)
    parser.add_argument("-n", "--n-predict", type=int, default=128, help="the most tokens in an answer")
    parser.add_argument("-s", "--seed", type=int, default=-1)
    args = parser.parse_args()

    model = Model(model_path=args.model, params=ModelParams())
    params = ContextParams()
    params.n_ctx = args.ctx_size
    params.seed = args.seed
    chat = Chat(Context(model=model, params=params))
    for line in sys.stdin:
        print("Assistant:", end="", flush=True)
        for piece in chat.answer(line.strip(), args.n_predict):
            sys.stdout.buffer.write(piece)
            sys.stdout.flush()
        print(flush=True)


if __name__ == "__main__":
    main()
