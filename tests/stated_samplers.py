"""Each sampler's definition in NumPy, with doubles and full sorts. A cut gives the places that it keeps."""

import numpy as np


def log_softmax(x):
    shifted = np.asarray(x, np.float64) - np.max(x)
    return shifted - np.log(np.exp(shifted).sum())


def softmax(x):
    return np.exp(log_softmax(x))


def ranked(x):
    return np.argsort(-x, kind="stable")


def possible(x):
    return ranked(x)[: np.isfinite(x).sum()]


def entropy(x):
    surprises = -log_softmax(x[possible(x)])
    return np.exp(-surprises) @ surprises


def penalized(x, recent, repeat, frequency, presence):
    counts = np.bincount(np.array(recent, int), minlength=len(x))
    return np.where(counts > 0, np.where(x > 0, x / repeat, x * repeat) - counts * frequency - presence, x)


def top_k(x, k, min_keep=1):
    return ranked(x)[: max(k, min_keep)]


def top_p(x, prob, min_keep=1):
    mass = np.cumsum(softmax(x)[ranked(x)])
    return ranked(x)[: max((mass < prob).sum() + 1, min_keep)]


def min_p(x, prob, min_keep=1):
    return ranked(x)[: max((np.exp(x - x.max()) >= prob).sum(), min_keep, 1)]


def tail_free(x, z, min_keep=1):
    order = possible(x)
    if len(order) <= 2:
        return order
    bends = np.abs(np.diff(softmax(x[order]), 2))
    if bends.sum() <= 1e-6:
        bends[:] = 1
    (passed,) = np.nonzero((np.cumsum(bends) / bends.sum() > z) & (np.arange(len(bends)) >= max(min_keep, 1)))
    return order[: passed[0]] if len(passed) else order


def typical(x, prob, min_keep=1):
    order = possible(x)
    order = order[np.argsort(np.abs(-log_softmax(x[order]) - entropy(x)), kind="stable")]
    return order[: max((np.cumsum(softmax(x)[order]) <= prob).sum() + 1, min_keep)]


def dynamic_temperature(x, least, most, exponent):
    n = len(possible(x))
    return least + (most - least) * (entropy(x) / np.log(n)) ** exponent if n > 1 else 1


def mirostat(x, mu, m, n_vocab):
    """Algorithm 1 of Basu et al., "Mirostat: a neural text decoding algorithm" (2021)."""
    order = possible(x)
    if len(order) == 1:
        return order
    p = softmax(x)[order[:m]]
    t, b = np.diff(np.log(np.arange(1, len(p) + 1))), np.log(p[:-1] / p[1:])
    s = t @ b / (t @ t)
    with np.errstate(over="ignore", divide="ignore"):
        k = ((s - 1) * 2.0**mu / (1 - float(n_vocab) ** (1 - s))) ** (1 / s)
    return order[: int(np.clip(k, 1, len(order)))]


def mirostat_v2(x, mu):
    return ranked(x)[: max((-log_softmax(x) / np.log(2) <= mu).sum(), 1)]
