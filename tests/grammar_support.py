"""Drives a grammar's matcher without a model."""

import numpy as np


def members(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def has(mask, token):
    return bool(mask[token // 32] >> token % 32 & 1)


def accepts(grammar, vocabulary, text, **options):
    """Whether the masks allow each token of the text in turn, and then its end."""
    tokens = [*(vocabulary.encode(text) if isinstance(text, str) else text), vocabulary.eos]
    matcher = grammar._matcher(vocabulary, **options)
    return all(has(matcher.allowed(tokens[:i]), token) for i, token in enumerate(tokens))


def random_texts(grammar, vocabulary, n_texts, *, favoured='",]}', max_tokens=150, seed=0):
    """The texts that random walks over the masks finish."""
    rng = np.random.default_rng(seed)
    pieces = [vocabulary.token_bytes(token) for token in range(vocabulary.n_vocab)]
    weights = np.array([25.0 if piece in favoured.encode() else 1.0 for piece in pieces])
    texts = []
    matcher = grammar._matcher(vocabulary)
    for _ in range(n_texts):
        tokens = []
        while len(tokens) < max_tokens:
            allowed = members(matcher.allowed(tokens))
            token = allowed[np.argmax(weights[allowed] / rng.exponential(size=len(allowed)))]
            if token in vocabulary.eog:
                texts.append(b"".join(pieces[token] for token in tokens).decode())
                break
            tokens.append(token)
    return texts
