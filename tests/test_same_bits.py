"""A token's logits do not depend on the threads, on how its prompt was cut, or on its batch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from native_graphs import F16, F32, ISAS, decode, open_llama
from tiny_models import TYPES, write_llama

# More than two spans of attention, and more than one slice of a product.
TOKENS = np.random.default_rng(0).integers(0, 270, 530)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixed") / "m.gguf"
    return write_llama(path, types=TYPES, n_embd=256, n_ff=256, n_head=8, biases=True, tied=True)


@pytest.fixture(scope="module", params=[(isa, cache) for isa in ISAS for cache in (F16, F32)], ids=str)
def case(request, path):
    """A way to open the model, and its logits for the whole prompt on one thread."""
    isa, cache = request.param

    def reopen(**options):
        return open_llama(path, isa, cache=cache, **options)

    return reopen, decode(reopen(n_threads=1, n_ubatch=1024), TOKENS)


@pytest.mark.parametrize(
    ("n_threads", "n_ubatch"), [(2, 512), (3, 512), (1, 1), (2, 1), (3, 1), (2, 5), (3, 67)]
)
def test_threads_and_cuts(case, n_threads, n_ubatch):
    reopen, expected = case
    assert_array_equal(decode(reopen(n_threads=n_threads, n_ubatch=n_ubatch), TOKENS), expected)


def test_only_the_last_row_wanted(case):
    reopen, expected = case
    assert_array_equal(decode(reopen(), TOKENS, wanted=np.arange(530) == 529), expected[-1:])


def test_weights_left_in_the_file(case):
    reopen, expected = case
    assert_array_equal(decode(reopen(repack=False, n_ubatch=33), TOKENS[:100]), expected[:100])


def test_beside_other_sequences(case):
    reopen, expected = case
    context, rng = reopen(n_threads=3), np.random.default_rng(1)
    lengths, found = [0] * 4, []
    while lengths[2] < 400:
        owners = rng.choice(4, rng.choice([1, 3, 9, 70]), p=[0.1, 0.1, 0.7, 0.1])
        tokens, positions = [], []
        for owner in owners:
            tokens.append(TOKENS[lengths[2]] if owner == 2 else rng.integers(270))
            positions.append(lengths[owner])
            lengths[owner] += 1
        found.append(decode(context, tokens, positions, [[owner] for owner in owners])[owners == 2])
    assert_array_equal(np.concatenate(found), expected[: lengths[2]])


@pytest.mark.hub
def test_a_real_model(smol_gguf):
    tokens = np.random.default_rng(0).integers(100, 30000, 40)
    expected = decode(open_llama(smol_gguf, n_threads=1), tokens)
    for n_threads, n_ubatch in [(2, 1), (3, 7)]:
        assert_array_equal(
            decode(open_llama(smol_gguf, n_threads=n_threads, n_ubatch=n_ubatch), tokens), expected
        )
