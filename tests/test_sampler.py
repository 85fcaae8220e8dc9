"""The native sampler against a plain NumPy statement of each step."""

import numpy as np
import pytest

from llama_cpp import ArgumentError, _native

NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "seed": 0,
}


def sampler(**settings):
    return _native.Sampler(**NEUTRAL | settings)


def floats(*values):
    return np.array(values, np.float32)


def softmax(x):
    weights = np.exp(x - x.max())
    return weights / weights.sum()


def stated_distribution(logits, recent, s):
    """Each token's probability, or None if a cut falls within rounding of its threshold."""
    x = logits.astype(np.float64)
    counts = np.bincount(np.array(recent, int), minlength=len(x))
    repeated = np.where(x > 0, x / s["repeat_penalty"], x * s["repeat_penalty"])
    x = np.where(counts > 0, repeated - counts * s["frequency_penalty"] - s["presence_penalty"], x)
    x = x.astype(np.float32).astype(np.float64)
    order = np.argsort(-x, kind="stable")
    if s["top_k"] > 0:
        order = order[: s["top_k"]]
    if s["top_p"] < 1:
        mass = np.cumsum(softmax(x[order]))
        if np.abs(mass - s["top_p"]).min() < 1e-6:
            return None
        order = order[: np.searchsorted(mass, s["top_p"]) + 1]
    order = order[np.exp(x[order] - x[order[0]]) >= s["min_p"]]
    expected = np.zeros(len(x))
    if s["temperature"] == 0:
        expected[order[0]] = 1
    else:
        expected[order] = softmax(x[order] / s["temperature"])
    return expected


@pytest.mark.parametrize("n_vocab", [1, 2, 63, 64, 65, 1000, 128_256])
def test_distribution_matches_numpy(n_vocab):
    rng = np.random.default_rng(n_vocab)
    n_cases, n_compared = 20 if n_vocab > 1000 else 200, 0
    for _ in range(n_cases):
        logits = (rng.standard_normal(n_vocab) * rng.choice([1, 4])).astype(np.float32)
        shape = rng.choice(["plain", "ties", "rising", "masked"])
        if shape == "ties":
            logits = logits.round()
        elif shape == "rising":  # every logit passes the running threshold
            logits.sort()
        elif shape == "masked":
            logits[1:][rng.random(n_vocab - 1) < 0.7] = -np.inf
        # Both the best tokens, which a penalty pushes out, and others, which a negative one brings in.
        recent = [*rng.choice(np.argsort(-logits)[:8], 6), *rng.integers(n_vocab, size=rng.integers(20))]
        # The penalties are exact in 32 bits, so that ties fall the same way on both sides.
        settings = {
            "temperature": rng.choice([0, 0.25, 1, 2.5]),
            "top_k": int(rng.choice([0, -1, 1, 3, 40, 500, 10**6])),
            "top_p": rng.choice([0, 0.37, 0.95, 1]),
            "min_p": rng.choice([0, 0.05, 1]),
            "repeat_penalty": rng.choice([1, 1, 0.5, 1.25]),
            "frequency_penalty": rng.choice([0, 0, 0.75, -3]),
            "presence_penalty": rng.choice([0, 0, 2, -6]),
        }
        expected = stated_distribution(logits, recent, settings)
        if expected is None:
            continue
        n_compared += 1
        tokens, probabilities = sampler(**settings).distribution(logits, [int(t) for t in recent])
        assert sorted(tokens) == np.flatnonzero(expected).tolist(), settings
        # A 32-bit logit of some hundreds, after the temperature, is off by up to 3e-5.
        np.testing.assert_allclose(probabilities, expected[tokens], rtol=1e-4, atol=1e-30)
    assert n_compared >= n_cases / 2


@pytest.mark.parametrize("varied", ["index", "seed"])
def test_draws_follow_the_distribution(varied):
    probabilities = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
    logits, n = np.log(probabilities).astype(np.float32), 10_000
    fixed = sampler(seed=7)
    draws = np.array(
        [
            fixed.sample(logits, [], i) if varied == "index" else sampler(seed=i).sample(logits, [], 0)
            for i in range(n)
        ]
    )
    # Pairs of draws show a wrong frequency and also a dependence between neighbours.
    observed = np.bincount(draws[::2] * 5 + draws[1::2], minlength=25)
    expected = np.outer(probabilities, probabilities).ravel() * n / 2
    assert ((observed - expected) ** 2 / expected).sum() < 51.2  # chi-squared, 24 degrees, p = 0.001


def test_a_draw_depends_only_on_seed_and_index():
    logits = np.zeros(1000, np.float32)
    used = sampler(seed=3)
    forwards = [used.sample(logits, [], i) for i in range(50)]
    assert [used.sample(logits, [], i) for i in reversed(range(50))] == forwards[::-1]
    assert sampler(seed=3).sample(logits, [], 49) == forwards[49]
    assert len(set(forwards) & {sampler(seed=4).sample(logits, [], i) for i in range(50)}) < 10


@pytest.mark.parametrize("temperature", [0, 1e-45, 1e-30, 1e-10])
def test_a_cold_sampler_is_greedy(temperature):
    logits = floats(30, 50, 50.001, -20)
    assert {sampler(temperature=temperature).sample(logits, [], i) for i in range(50)} == {2}


@pytest.mark.parametrize("settings", [{}, {"top_k": 40}, {"temperature": 0}, {"repeat_penalty": 1.5}])
@pytest.mark.parametrize("place", [0, 640, 999])
def test_nan_is_an_error_wherever_it_is(settings, place):
    logits = -np.arange(1000, dtype=np.float32)
    logits[place] = np.nan
    with pytest.raises(ArgumentError, match=f"token {place} is NaN"):
        sampler(**settings).sample(logits, [place], 0)


def test_infinite_logits():
    settings = {"top_p": 0.9, "min_p": 0.1, "frequency_penalty": 3e38}
    tokens, probabilities = sampler(**settings).distribution(floats(1, np.inf, -np.inf), [1, 1, 2])
    assert (tokens.tolist(), probabilities.tolist()) == ([1], [1])
    with pytest.raises(ArgumentError, match="No token"):
        sampler().sample(floats(-np.inf, -np.inf), [], 0)


@pytest.mark.parametrize(
    ("logits", "recent"),
    [(floats(), []), (np.zeros((2, 2), np.float32), []), (floats(1, 2), [2]), (floats(1, 2), [-1])],
)
def test_bad_input_is_refused(logits, recent):
    with pytest.raises(ArgumentError):
        sampler(repeat_penalty=2).sample(logits, recent, 0)


@pytest.mark.parametrize("name", sorted(NEUTRAL.keys() - {"top_k", "seed"}))
def test_a_nan_setting_is_refused(name):
    with pytest.raises(ArgumentError, match=name):
        sampler(**{name: np.nan})
