"""The samplers of `Context`, each against its definition."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stated_samplers as stated
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    ClosedError,
    Context,
    ContextParams,
    Grammar,
    GrammarError,
    Model,
    TokenData,
    TokenDataArray,
)

seeded = settings(max_examples=80, derandomize=True, deadline=None, database=None)
fractions = st.floats(0.001, 0.999)
min_keeps = st.sampled_from([1, 1, 0, 2, 7, 10**6])
# Probabilities have 32 bits, so a cut may fall anywhere that moving its threshold this far would put it.
SLACK = 1e-5


@st.composite
def rows(draw):
    """Logits as doubles that are exact in 32 bits. The large sizes need several stretches of sorting."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n = draw(st.sampled_from([1, 2, 3, 4, 9, 64, 272, 2000, 12_000]))
    x = rng.standard_normal(n) * draw(st.sampled_from([3, 1, 0.2, 8])) + draw(st.sampled_from([0, -20]))
    if n > 9 and draw(st.booleans()):
        x = (4 * x).round() / 4  # ties
    if draw(st.booleans()):
        x[1:][rng.random(n - 1) < 0.5] = -np.inf
    return x.astype(np.float32).astype(np.float64)


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return Model(tiny_gguf)


@pytest.fixture(scope="module")
def context(model):
    return Context(model, ContextParams(seed=0))


def array_of(x, shuffled=False):
    if not shuffled:
        return TokenDataArray.from_logits(x)
    order = np.random.default_rng(0).permutation(len(x))
    return TokenDataArray([TokenData(id=i, logit=x[i], p=0.0) for i in order])


def assert_cut(candidates, x, least, most):
    """It kept the first places of `most`, and no fewer than `least` has."""
    assert len(least) <= candidates.size <= len(most)
    kept = most[: candidates.size]
    np.testing.assert_array_equal(np.sort(candidates.ids), np.sort(kept))
    if candidates.sorted:
        np.testing.assert_array_equal(candidates.ids, kept)
    np.testing.assert_array_equal(candidates.logits, x[candidates.ids])


def assert_probabilities(candidates, expected):
    # A logit of some hundreds, after a low temperature, is off by up to 3e-5.
    np.testing.assert_allclose(candidates.probs, expected, rtol=3e-4, atol=1e-30)


@seeded
@given(rows(), st.booleans())
def test_softmax(context, x, shuffled):
    candidates = array_of(x, shuffled)
    assert not candidates.sorted
    context.sample_softmax(candidates)
    assert candidates.sorted
    np.testing.assert_array_equal(candidates.ids, stated.ranked(x))
    assert_probabilities(candidates, stated.softmax(x)[candidates.ids])


@seeded
@given(rows(), st.integers(-1, 400), min_keeps, st.booleans())
def test_top_k(context, x, k, min_keep, shuffled):
    candidates = array_of(x, shuffled)
    context.sample_top_k(candidates, k=k, min_keep=min_keep)
    kept = stated.top_k(x, k if k > 0 else len(x), min_keep)
    assert_cut(candidates, x, kept, kept)
    assert candidates.sorted == (k > 0)


@pytest.mark.parametrize(
    ("name", "keyword"), [("top_p", "prob"), ("min_p", "prob"), ("tail_free", "z"), ("typical", "prob")]
)
@seeded
@given(rows(), fractions, min_keeps, st.booleans())
def test_cuts(context, name, keyword, x, threshold, min_keep, sort_first):
    candidates = array_of(x)
    if sort_first:
        context.sample_softmax(candidates)
    getattr(context, f"sample_{name}")(candidates, **{keyword: threshold}, min_keep=min_keep)
    bounds = [getattr(stated, name)(x, threshold + slack, min_keep) for slack in (-SLACK, SLACK)]
    assert_cut(candidates, x, *sorted(bounds, key=len))


@pytest.mark.parametrize(("name", "value"), [("top_p", 1), ("min_p", 0), ("tail_free", 1), ("typical", 1)])
def test_a_neutral_cut_does_nothing(context, name, value):
    candidates = array_of([1, -np.inf, 90, 3])
    getattr(context, f"sample_{name}")(candidates, value)
    assert (candidates.ids.tolist(), candidates.sorted) == ([0, 1, 2, 3], False)


def test_a_cut_that_falls_exactly_on_its_threshold(context):
    for cut, size in [(context.sample_top_p, 2), (context.sample_typical, 3), (context.sample_min_p, 4)]:
        cut(candidates := array_of([0, 0, 0, 0]), 0.5)
        assert candidates.ids.tolist() == [0, 1, 2, 3][:size]


@seeded
@given(rows(), st.data(), st.floats(0.1, 4), st.floats(-2, 2), st.floats(-2, 2))
def test_penalties(context, x, data, repeat, frequency, presence):
    recent = 2 * data.draw(st.lists(st.integers(0, len(x) - 1), min_size=1))
    candidates = array_of(x)
    context.sample_softmax(candidates)
    context.sample_repetition_penalties(
        candidates, recent[1:], penalty_repeat=repeat, penalty_freq=frequency, penalty_present=presence
    )
    expected = stated.penalized(x, recent[1:], repeat, frequency, presence)
    np.testing.assert_allclose(candidates.logits, expected[candidates.ids], rtol=1e-6, atol=1e-5)
    assert (
        context.sample_token_greedy(candidates)
        == candidates.ids[candidates.logits == candidates.logits.max()].min()
    )
    context.sample_top_k(candidates, 3)  # must not trust the order from before
    np.testing.assert_allclose(candidates.logits, np.sort(expected)[::-1][:3], rtol=1e-6, atol=1e-5)


def test_penalties_tell_apart_ids_that_share_their_low_bits(context):
    candidates = array_of(np.ones(1 << 17))
    context.sample_repetition_penalties(candidates, np.array([70_000]), 2, 0, 0)
    assert np.flatnonzero(candidates.logits != 1).tolist() == [70_000]


@seeded
@given(rows(), st.floats(0.05, 5))
def test_temperature(context, x, temp):
    new, old, cold = array_of(x), array_of(x), array_of(x)
    context.sample_temp(new, temp=temp)
    context.sample_temperature(old, temperature=temp)
    context.sample_temp(cold, 0)
    np.testing.assert_allclose([new.logits, old.logits], [x / temp] * 2, rtol=1e-6)
    assert cold.ids.tolist() == [context.sample_token_greedy(array_of(x, shuffled=True))] == [x.argmax()]


@seeded
@given(rows(), st.floats(0.2, 1), st.floats(0.2, 3), st.floats(0.5, 3))
def test_entropy(context, x, least, most, exponent):
    candidates = array_of(x)
    context.sample_entropy(candidates, min_temp=least, max_temp=most, exponent_val=exponent)
    expected = x / stated.dynamic_temperature(x, least, most, exponent)
    np.testing.assert_allclose(candidates.logits, expected, rtol=1e-3)  # the root of an entropy near 0
    assert_probabilities(candidates, stated.softmax(candidates.logits))


@pytest.mark.parametrize("version", [1, 2])
@seeded
@given(rows(), st.floats(0, 8), st.floats(0, 1), st.sampled_from([100, 2, 10]), st.floats(-2, 16))
def test_mirostat(context, version, x, tau, eta, m, mu):
    candidates = array_of(x)
    if version == 1:
        token, next_mu = context.sample_token_mirostat(candidates, tau=tau, eta=eta, m=m, mu=mu)
        bounds = [stated.mirostat(x, mu + slack, m, context.model.n_vocab) for slack in (-SLACK, SLACK)]
    else:
        token, next_mu = context.sample_token_mirostat_v2(candidates, tau=tau, eta=eta, mu=mu)
        bounds = [stated.mirostat_v2(x, mu + slack) for slack in (-SLACK, SLACK)]
    assert_cut(candidates, x, *bounds)
    (chance,) = stated.softmax(x[candidates.ids])[candidates.ids == token]
    assert next_mu == pytest.approx(mu - eta * (-np.log2(chance) - tau), abs=1e-5)


@seeded
@given(rows(), st.integers(0, 99), st.floats(-1, 4), st.sampled_from([list, np.array, np.float32]))
def test_guidance(context, x, seed, scale, kind):
    guidance = np.random.default_rng(seed).standard_normal(len(x), np.float32)
    logits, untouched = kind(x.tolist()) if kind is list else kind(x).reshape(-1), guidance.copy()
    assert context.sample_apply_guidance(logits=logits, logits_guidance=guidance, scale=scale) is logits
    own, other, live = stated.log_softmax(x), stated.log_softmax(guidance), np.isfinite(x)
    own[live] = other[live] + scale * (own[live] - other[live])
    np.testing.assert_allclose(logits, own, rtol=1e-5, atol=1e-4)
    np.testing.assert_array_equal(guidance, untouched)


def test_guidance_has_no_say_on_a_token_that_it_rules_out(context):
    guided = context.sample_apply_guidance([0.0, 0.0], [0, -np.inf], 2)
    np.testing.assert_allclose(guided, np.log([0.25, 0.5]), rtol=1e-6)


@pytest.mark.parametrize("way", ["plain", "mirostat", "mirostat_v2"])
def test_draws_follow_the_distribution(context, way):
    chances, n = np.array([0.1, 0.4, 0, 0.25, 0.2, 0.05]), 3000
    with np.errstate(divide="ignore"):
        candidates = array_of(np.log(chances))
    draw = {
        "plain": lambda: context.sample_token(candidates),
        "mirostat": lambda: context.sample_token_mirostat(candidates, 5, 0.1, 100, 30)[0],
        "mirostat_v2": lambda: context.sample_token_mirostat_v2(candidates, 5, 0.1, 30)[0],
    }[way]
    context.set_rng_seed(1)
    draws = np.array([draw() for _ in range(n)])
    # Pairs of draws show a wrong frequency and also a dependence between neighbours.
    observed = np.bincount(draws[::2] * 6 + draws[1::2], minlength=36)
    expected = np.outer(chances, chances).ravel() * n / 2
    live = expected > 0
    assert not observed[~live].any()
    assert ((observed - expected)[live] ** 2 / expected[live]).sum() < 51.2  # 24 degrees, p = 0.001


def test_the_seed_decides_the_draws_and_only_draws_use_it_up(model):
    def draws(context):
        return [context.sample_token(array_of(np.zeros(1000))) for _ in range(8)]

    context = Context(model, ContextParams(seed=5))
    first = draws(context)
    assert draws(context) != first
    context.set_rng_seed(5)
    context.sample_token_greedy(array_of([1, 2]))
    with pytest.raises(ArgumentError):
        context.sample_token(array_of([]))
    assert draws(context) == first
    context.set_rng_seed(-1)
    assert len({tuple(first), *(tuple(draws(c)) for c in (context, Context(model), Context(model)))}) == 4


def test_timings_count_the_steps_and_the_tokens(model):
    context, candidates = Context(model), array_of(np.arange(100))
    context.sample_top_k(candidates, 5)
    assert context.timings.t_sample_ms > 0 == context.timings.n_sample
    context.sample_token(candidates)
    context.sample_token_greedy(candidates)
    context.sample_token_mirostat(candidates, 5, 0.1, 100, 10)
    context.sample_token_mirostat_v2(candidates, 5, 0.1, 10)
    assert context.timings.n_sample == 4


def test_a_grammar_masks_and_follows(model, context):
    def allowed():
        candidates = array_of(np.arange(model.n_vocab + 100))
        context.sample_softmax(candidates)
        context.sample_grammar(candidates, grammar=grammar)
        assert not candidates.sorted
        return {model.token_to_piece(token) for token in candidates.ids[np.isfinite(candidates.logits)]}

    grammar = Grammar.from_gbnf('root ::= [xy] "!"')
    assert allowed() == {"x", "y"}
    with pytest.raises(GrammarError):
        context.grammar_accept_token(grammar=grammar, token=model.tokenize("!")[0])
    context.grammar_accept_token(grammar=grammar, token=model.tokenize("y")[0])
    assert allowed() == {"!"}
    context.grammar_accept_token(grammar, model.tokenize("!")[0])
    assert allowed() == {""}  # the end tokens


def test_an_array_is_a_copy_and_gives_copies(context):
    items = [TokenData(id=7, logit=2.5, p=0.25), TokenData(3, 1, 0.75)]
    candidates = TokenDataArray(items, sorted=True)
    items[0].logit = 9.0
    candidates.logits[:] = 0
    twins = [copy.copy(candidates), pickle.loads(pickle.dumps(candidates))]
    context.sample_top_k(candidates, 1)
    assert (candidates.size, candidates.logits.tolist()) == (1, [2.5])
    for twin in twins:
        assert (twin.size, twin.sorted) == (2, True)
        assert np.array([twin.ids, twin.logits, twin.probs]).T.tolist() == [[7, 2.5, 0.25], [3, 1, 0.75]]


def test_from_logits_takes_any_one_row():
    x = np.arange(6)
    unaligned = np.frombuffer(b"\0" + x.astype(np.float32).tobytes(), np.float32, offset=1)
    for row in [x.tolist(), x[None], x.astype(">f2"), x.repeat(2).astype(np.float32)[::2], unaligned]:
        assert TokenDataArray.from_logits(row).logits.tolist() == x.tolist()


STEPS = {
    "repetition_penalties": ([0, 1, 1], 3e38, 3e38, -3e38),
    "softmax": (),
    "top_k": (3, 0),
    "top_p": (0.5, 0),
    "min_p": (2, 0),
    "tail_free": (0, 0),
    "typical": (0.5, 0),
    "temp": (1e-19,),
    "entropy": (0, 3e38, 0),
    "token": (),
    "token_greedy": (),
    "token_mirostat": (5, 0.1, 100, 3e38),
    "token_mirostat_v2": (5, 0.1, 10),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_refuses_what_it_cannot_use(model, context, name):
    step, values = getattr(context, f"sample_{name}"), STEPS[name]
    with pytest.raises(ArgumentError, match="no candidates"):
        step(TokenDataArray([]), *values)
    with pytest.raises(ArgumentError, match="minus infinity"):
        step(array_of([-np.inf] * 3), *values)
    with pytest.raises(ArgumentTypeError, match="TokenDataArray"):
        step([1.0, 2.0], *values)
    for place in range(len(values)):
        candidates = array_of([1, 2, 3])
        with pytest.raises((ArgumentError, ArgumentTypeError)):
            step(candidates, *values[:place], np.nan, *values[place + 1 :])
        assert candidates.logits.tolist() == [1, 2, 3]
    with Context(model) as closed:
        pass
    with pytest.raises(ClosedError):
        getattr(closed, f"sample_{name}")(array_of([1]), *values)


extremes = st.sampled_from([0, 0, 1, -1, 1e-45, 3e38, -3e38, np.inf, -np.inf])
wild_items = st.builds(TokenData, st.sampled_from([0, 1, 2, 2**31 - 2]), extremes, st.floats())


@settings(seeded, max_examples=200)
@given(st.lists(wild_items, min_size=1), st.booleans(), st.lists(st.sampled_from(list(STEPS)), min_size=1))
def test_no_order_of_steps_spoils_an_array(context, items, claims_sorted, names):
    candidates = TokenDataArray(items, sorted=claims_sorted)
    for name in names:
        if candidates.logits.max() == -np.inf:
            break
        result = getattr(context, f"sample_{name}")(candidates, *STEPS[name])
        assert 1 <= candidates.size <= len(items)
        assert not np.isnan(candidates.logits).any()
        if result is not None:
            token, mu = result if "mirostat" in name else (result, 0)
            assert np.isfinite(mu)
            assert candidates.logits[candidates.ids == token].max() > -np.inf


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: array_of([1, np.nan]), ArgumentError, "token 1 is NaN"),
        (lambda c: TokenDataArray([TokenData(9, np.nan, 0)]), ArgumentError, "token 9 is NaN"),
        (lambda c: TokenDataArray([TokenData(-1, 0, 0)]), ArgumentError, "token id"),
        (lambda c: TokenDataArray([TokenData(2**40, 0, 0)]), ArgumentError, "token id"),
        (lambda c: TokenDataArray([TokenData(0, "1", 0)]), ArgumentTypeError, "logits"),
        (lambda c: TokenDataArray(np.zeros(3)), ArgumentTypeError, "from_logits"),
        (lambda c: TokenDataArray([TokenData(0, np.zeros(9), 0)]), ArgumentError, r"\(9,\).*logits_ith"),
        (lambda c: TokenDataArray(None), ArgumentTypeError, "sequence"),
        (lambda c: array_of(np.zeros((2, 3))), ArgumentError, "logits_ith"),
        (lambda c: array_of([[1], [2, 3]]), ArgumentTypeError, "row of numbers"),
        (lambda c: array_of(1.0), ArgumentTypeError, "row of numbers"),
        (lambda c: c.sample_repetition_penalties(array_of([1]), [999], 2, 0, 0), ArgumentError, "999"),
        (lambda c: c.sample_apply_guidance([1.0], [1, 2], 2), ArgumentError, "1 values.*has 2"),
        (lambda c: c.sample_apply_guidance([1.0], [np.nan], 2), ArgumentError, "NaN"),
        (lambda c: c.sample_apply_guidance((1.0,), [1], 2), ArgumentTypeError, "writable"),
        (lambda c: c.sample_apply_guidance(np.array([1]), [1], 2), ArgumentTypeError, "floats"),
        (lambda c: c.sample_temperature(array_of([1]), -1), ArgumentError, "^temperature"),
        (lambda c: c.sample_grammar(array_of([1]), 'root ::= "a"'), ArgumentTypeError, "a Grammar"),
        (lambda c: c.grammar_accept_token(Grammar.from_regex("a"), 999), ArgumentError, "999"),
        (lambda c: c.set_rng_seed(-2), ArgumentError, "seed"),
    ],
)
def test_bad_input_is_named(context, call, error, message):
    with pytest.raises(error, match=message):
        call(context)


def test_len_counts_what_is_left(context):
    candidates = array_of([1, 2, 3])
    assert len(candidates) == 3
    context.sample_top_k(candidates, 2)
    assert len(candidates) == 2


def test_threads_share_an_array_and_a_context(model):
    def shrink(context):
        for k in range(3000, 0, -50):
            context.sample_temp(shared, 1)
            context.sample_top_k(shared, k)
            assert context.sample_token(shared) in range(20_000)
            assert (np.diff(shared.ids) == -1).all()

    shared, one = array_of(np.arange(20_000) / 1000), Context(model, ContextParams(seed=1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shrink, [one, one, Context(model), Context(model)]))
    assert shared.ids.tolist() == list(range(19_999, 19_949, -1))
    assert one._draws == (1, 120)
