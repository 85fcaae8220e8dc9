"""The sampling keywords: the chain that they build, their defaults and their checks."""

import inspect

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import stated_samplers as stated
from api_support import edited_gguf
from llama_cpp import (
    ArgumentError,
    ArgumentTypeError,
    Context,
    ContextParams,
    Grammar,
    GrammarError,
    Model,
    ModelFileError,
    TokenDataArray,
)
from llama_cpp.sampling import Sampling, SamplingOptions, log_softmax_at, token_logprobs

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return Model(tiny_gguf)


def resolved(model, **options):
    return Sampling.resolve(None, options, model._loaded().file, 0, 1 << 20)


def sampler(model, **options):
    return resolved(model, **options).make_sampler()


def bitmask(allowed):
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view("<u4")


def stated_chain(x, options, slack):
    """The tokens that are left by the cuts, with each threshold moved by `slack`."""
    kept = stated.possible(x)[: options["top_k"] or None]
    for cut, name in [(stated.tail_free, "tfs_z"), (stated.typical, "typical_p"), (stated.top_p, "top_p")]:
        if options[name] < 1:
            kept = kept[cut(x[kept], options[name] + slack)]
    return np.sort(kept[stated.min_p(x[kept], options["min_p"] * (1 - slack))])


@seeded
@given(st.integers(0, 2**32))
def test_the_chain_matches_numpy(model, seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([5, 64, 100, 3000])
    logits = (3 * rng.standard_normal(n)).astype(np.float32)
    recent = [*stated.ranked(logits)[:2].tolist(), *rng.integers(n, size=5).tolist()]
    options = {
        "logit_bias": {t: rng.choice([-np.inf, -4, 6]) for t in [recent[0], *rng.integers(n, size=3)]},
        "repeat_penalty": rng.choice([1, 0.5, 2]),
        "top_k": rng.choice([0, 40]),
        "tfs_z": rng.choice([1, 1, 0.9]),
        "typical_p": rng.choice([1, 1, 0.7]),
        "top_p": rng.choice([1, 0.9]),
        "min_p": rng.choice([0, 0.02]),
        "temperature": rng.choice([0.5, 1.5]),
        "dynatemp_range": rng.choice([0, 0.25, 1]),
        "dynatemp_exponent": rng.choice([1, 0.5]),
    }
    x, mask = logits.astype(np.float64), None
    x[list(options["logit_bias"])] += list(options["logit_bias"].values())
    if rng.random() < 0.6:  # which may end before the vocabulary does, or after it
        allowed = rng.random(n + rng.choice([-3, 0, 70])) < rng.choice([0.05, 0.5, 0.99])
        mask = bitmask(allowed)
        x[~np.pad(allowed, (0, 3))[:n]] = -np.inf
    x = stated.penalized(x, recent, options["repeat_penalty"], 0, 0)
    assume(x.max() > -np.inf)
    kept = stated_chain(x, options, -1e-5)
    assume(np.array_equal(kept, stated_chain(x, options, 1e-5)))  # no cut is within rounding
    middle, reach = options["temperature"], options["dynatemp_range"]
    temperature = stated.dynamic_temperature(
        x[kept], max(middle - reach, 0), middle + reach, options["dynatemp_exponent"]
    )

    before = logits.copy()
    tokens, chances = sampler(model, **options).distribution(logits, recent, 0, mask)
    np.testing.assert_array_equal(np.sort(tokens), kept)
    np.testing.assert_allclose(chances[tokens.argsort()], stated.softmax(x[kept] / temperature), atol=1e-5)
    np.testing.assert_array_equal(logits, before)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [423, 434, 434, 131, 240, 262, 363, 434]),
        ({"top_k": 0}, [158, 90, 191, 333, 119, 120, 49, 90]),
        ({"top_k": 0, "top_p": 1}, [297, 79, 84, 27, 491, 120, 139, 78]),
        (
            {"top_k": 0, "top_p": 1, "min_p": 0.1, "repeat_penalty": 0.9},
            [412, 158, 161, 57, 98, 199, 229, 150],
        ),
        ({"frequency_penalty": 1, "temperature": 2}, [453, 262, 262, 232, 371, 191, 292, 262]),
    ],
)
def test_a_seed_gives_the_tokens_of_the_first_release(model, options, tokens):
    logits, chain = np.float32(np.arange(500) * 37 % 101 / 16), sampler(model, seed=42, **options)
    assert [chain.sample(logits, range(0, 120, 2), i) for i in range(8)] == tokens


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_generate_gives_what_the_single_steps_give(model, mode):
    ends = {token: -np.inf for token in range(model.n_vocab) if model.token_is_eog(token)}
    options = {"tfs_z": 0.97, "typical_p": 0.9, "min_p": 0.02, "dynatemp_range": 0.5, "temperature": 1.5}
    options |= {"mirostat_mode": mode, "mirostat_tau": 3, "mirostat_eta": 0.3, "repeat_penalty": 1.2}
    completion = model.generate([5, 6], max_tokens=30, seed=9, logit_bias=ends, **options)

    context, tokens, mu = Context(model, ContextParams(seed=9)), [5, 6], 6
    for _ in range(30):
        context.eval(tokens, 0)
        context.logits[list(ends)] = -np.inf
        candidates = TokenDataArray.from_logits(context.logits)
        context.sample_repetition_penalties(candidates, tokens, 1.2, 0, 0)
        if mode:
            context.sample_temp(candidates, 1.5)
        if mode == 1:
            token, mu = context.sample_token_mirostat(candidates, 3, 0.3, 100, mu)
        elif mode == 2:
            token, mu = context.sample_token_mirostat_v2(candidates, 3, 0.3, mu)
        else:
            context.sample_top_k(candidates, 40)
            context.sample_tail_free(candidates, 0.97)
            context.sample_typical(candidates, 0.9)
            context.sample_top_p(candidates, 0.95)
            context.sample_min_p(candidates, 0.02)
            context.sample_entropy(candidates, 1, 2, 1)
            token = context.sample_token(candidates)
        tokens.append(token)
    assert completion.tokens == tokens[2:]


@pytest.mark.parametrize("mode", [1, 2])
def test_mirostat_holds_its_surprise_and_can_repeat_steps(model, mode):
    logits = -1.1 * np.log(np.arange(1, 2001, dtype=np.float32))
    straight, repeating = (sampler(model, mirostat_mode=mode, mirostat_tau=4, temperature=1) for _ in "ab")
    tokens, surprises = [], []
    for i in range(400):
        ids, chances = straight.distribution(logits, [], i)
        tokens.append(straight.sample(logits, [], i))
        surprises.append(-np.log2(chances[ids == tokens[-1]]))
        assert repeating.sample(logits, [], i) == repeating.sample(logits, [], i) == tokens[-1]
    assert np.mean(surprises) == pytest.approx(4, abs=0.1)
    assert [repeating.sample(logits, [], i) for i in range(100, 150)] == tokens[100:150]


@pytest.mark.parametrize("options", [{"mirostat_mode": 1}, {"mirostat_mode": 2}, {"dynatemp_range": 2}])
def test_temperature_zero_is_always_greedy(model, options):
    chain = sampler(model, temperature=0, **options)
    assert {chain.sample(np.float32([1, 1.1, 1]), [], i) for i in range(20)} == {1}


def test_a_dead_end_is_the_grammars_fault(model):
    with pytest.raises(GrammarError, match="allows no token"):
        sampler(model).sample(np.float32([1, -np.inf]), [], 0, bitmask([False, True]))
    with pytest.raises(GrammarError, match="logit_bias"):
        model.generate("a", grammar='root ::= "x"', logit_bias={model.tokenize("x")[0]: -np.inf})


def test_every_form_of_a_grammar_constrains(model):
    assert model.generate("a", grammar='root ::= "yes"') == "yes"
    assert model.generate("a", grammar=Grammar.from_regex("no")) == "no"
    assert model.generate("a", json_schema={"const": 7}) == "7"
    assert model.generate("a", json_schema='{"const": 8}') == "8"


@settings(seeded, max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([1, 70, 5000]), st.sampled_from([0, 1, 5, 100]))
def test_logprobs_match_numpy(seed, n, k):
    rng = np.random.default_rng(seed)
    rows = (8 * rng.standard_normal((3, n)) + 200).round(1).astype(np.float32)
    rows[:, 1::3] = -np.inf
    tokens, expected = rng.integers(n, size=3), np.array([stated.log_softmax(row) for row in rows])
    np.testing.assert_allclose(log_softmax_at(rows, tokens), expected[range(3), tokens], atol=1e-5)
    token, logprob, top = token_logprobs(rows[0], int(tokens[0]), k)
    assert (token, logprob) == (tokens[0], log_softmax_at(rows, tokens)[0])
    assert [t for t, _ in top] == stated.possible(rows[0])[:k].tolist()
    np.testing.assert_allclose([value for _, value in top], expected[0, [t for t, _ in top]], atol=1e-5)


@pytest.mark.parametrize(("row", "tokens"), [([0, np.nan], [0]), ([0], [1]), ([0], [-1]), ([0], [0, 0])])
def test_logprobs_refuse_bad_rows(row, tokens):
    with pytest.raises(ArgumentError):
        log_softmax_at(np.float32([row]), tokens)


def test_the_files_mirostat_yields_to_the_callers_cuts(tiny_gguf, tmp_path):
    def with_keys(name, **keys):
        keys = {f"general.sampling.{key}": value for key, value in keys.items()}
        return Model(edited_gguf(tiny_gguf, tmp_path / name, keys), vocab_only=True)

    model = with_keys("on", mirostat=2, mirostat_tau=3.0, mirostat_eta=0.25)
    sampling = resolved(model, temperature=1)
    assert (sampling.mirostat_mode, sampling.mirostat_tau, sampling.mirostat_eta) == (2, 3, 0.25)
    assert resolved(model, top_k=1).mirostat_mode == 0
    assert resolved(model, top_k=1, mirostat_mode=1).mirostat_tau == 3

    unused = with_keys("off", mirostat_tau=-1.0)
    assert resolved(unused).mirostat_mode == 0
    with pytest.raises(ModelFileError, match="Pass mirostat_tau"):
        resolved(unused, mirostat_mode=2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tfs_z": 1.5}, ArgumentError, "tfs_z"),
        ({"typical_p": -1}, ArgumentError, "typical_p"),
        ({"dynatemp_range": np.inf}, ArgumentError, "dynatemp_range"),
        ({"mirostat_mode": 3}, ArgumentError, "mirostat_mode"),
        ({"mirostat_eta": np.nan}, ArgumentError, "mirostat_eta"),
        ({"logit_bias": [(1, 2)]}, ArgumentTypeError, "dict"),
        ({"logit_bias": {"the": 2}}, ArgumentTypeError, "token id"),
        ({"logit_bias": {"272": 2}}, ArgumentError, "0 to 271"),
        ({"logit_bias": {272: 2}}, ArgumentError, "0 to 271"),
        ({"logit_bias": {4: np.inf}}, ArgumentError, r"logit_bias\[4\]"),
        ({"logit_bias": {4: np.nan}}, ArgumentError, r"logit_bias\[4\]"),
        ({"logit_bias": dict.fromkeys(range(272), -np.inf)}, ArgumentError, "every token"),
        ({"logprobs": False}, ArgumentTypeError, "number of"),
        ({"logprobs": -1}, ArgumentError, "logprobs"),
        ({"grammar": {"type": "integer"}}, ArgumentTypeError, "GBNF"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, ArgumentError, "not both"),
        ({"logit_biases": {}}, ArgumentTypeError, "Did you mean 'logit_bias'"),
    ],
)
def test_bad_keywords_raise_at_the_call(model, options, error, message):
    with pytest.raises(error, match=message):
        model.stream("a", **options)


def test_logit_bias_takes_the_keys_of_json(model):
    assert model.generate("a", max_tokens=3, logit_bias={"70": 100}).tokens == [70, 70, 70]


def test_a_negative_max_tokens_points_to_none(model):
    with pytest.raises(ArgumentError, match="no limit, pass None"):
        model.generate("a", max_tokens=-1)


@pytest.mark.parametrize("call", ["generate", "stream", "chat", "stream_chat"])
def test_an_unknown_keyword_lists_all_that_the_call_takes(model, call):
    with pytest.raises(ArgumentTypeError, match=f"^{call} does not take 'enable_thinking'") as caught:
        getattr(model, call)("a", enable_thinking=False)
    parameters = inspect.signature(getattr(model, call)).parameters.values()
    own = {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}
    listed = str(caught.value).partition("It takes: ")[2].rstrip(".").split(", ")
    assert set(listed) == own | SamplingOptions.__annotations__.keys()
