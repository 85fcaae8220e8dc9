"""How likely a model finds each continuation of a prompt."""

import operator
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from ..errors import ArgumentError, ContextFullError
from ..tokenizer import Vocabulary
from .request import Evaluation, Scoring, score
from .scheduler import Scheduler


class Continuation(NamedTuple):
    n_kept: int  # of the prompt's tokens
    tokens: list[int]  # those after them, which are scored


def after_text(vocabulary: Vocabulary, prompt: str, prompt_tokens: list[int], text: str) -> Continuation:
    """Tokenized with the prompt, as in training. A token that spans both is the continuation's."""
    whole = vocabulary.encode_prompt(prompt + text)
    n_kept = sum(takewhile(bool, map(operator.eq, prompt_tokens, whole)))
    # The very first token has nothing before it to be predicted from.
    return Continuation(n_kept, whole[n_kept:]) if n_kept else after_ids(vocabulary, prompt_tokens, text)


def after_ids(vocabulary: Vocabulary, prompt_tokens: list[int], text: str) -> Continuation:
    # SentencePiece would put a space before a text, so this one follows a character that merges with none.
    anchor = "\0" * vocabulary.adds_space_prefix
    tokens = vocabulary.encode(anchor + text, special=True)[len(vocabulary.encode(anchor)) :]
    return Continuation(len(prompt_tokens), tokens)


def loglikelihoods(
    scheduler: Scheduler, n_vocab: int, prompt: list[int], continuations: Sequence[Continuation]
) -> list[tuple[float, bool]]:
    if not prompt:
        raise ArgumentError("The prompt has no tokens, so there is nothing to continue.")
    limit = scheduler.limit
    for index, (n_kept, tokens) in enumerate(continuations):
        if n_kept + len(tokens) - 1 > limit.n_tokens:  # the last token is predicted, but not read
            raise ContextFullError(
                f"The prompt and continuations[{index}] have {n_kept + len(tokens)} tokens, "
                f"but the context holds {limit.n_tokens}. {limit.advice}"
            )
    results = [(0.0, True)] * len(continuations)
    scored = {index: each for index, each in enumerate(continuations) if each.tokens}
    if not scored:
        return results

    # The prompt goes first and alone. It scores every first token, and the rest find it in the cache.
    starts = [each.n_kept for each in scored.values()]
    first = min(starts)
    reading = Evaluation(prompt[: max(starts)], max(starts) - first + 1, n_vocab, limit)
    scheduler.run([reading])
    rests = {i: Scoring(prompt[:n_kept] + tokens, n_kept + 1) for i, (n_kept, tokens) in scored.items()}
    scheduler.run(list(rests.values()))
    for index, (n_kept, tokens) in scored.items():
        (logprob,), (is_greedy,) = score(reading.logits[None, n_kept - first], np.array(tokens[:1], np.int32))
        rest = rests[index]
        results[index] = float(logprob + rest.logprobs.sum()), bool(is_greedy and rest.is_greedy.all())
    return results
