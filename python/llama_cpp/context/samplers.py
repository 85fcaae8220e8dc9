"""The samplers of `Context`: single steps, each of which changes a `TokenDataArray` in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _native, arguments
from ..arguments import FLOAT_TINY, INT32_MAX, integer, number
from ..candidates import TokenDataArray, float_row
from ..timings import now_ms
from .base import ContextBase, Draws

if TYPE_CHECKING:
    from ..grammar import Grammar

_Logits = TypeVar("_Logits", NDArray[np.floating[Any]], list[float])


def _items(candidates: TokenDataArray) -> _native.Candidates:
    if not isinstance(candidates, TokenDataArray):
        raise arguments.wrong_type("candidates", candidates, "a TokenDataArray")
    return candidates._native


def _checked_grammar(grammar: "Grammar") -> "Grammar":
    from ..grammar import Grammar

    if not isinstance(grammar, Grammar):
        raise arguments.wrong_type("grammar", grammar, "a Grammar")
    return grammar


def _mirostat_settings(tau: float, eta: float, mu: float) -> tuple[float, float, float]:
    return number("tau", tau, 0), number("eta", eta, 0), number("mu", mu)


class Samplers(ContextBase):
    @contextmanager
    def _step(self, n_tokens: int = 0) -> Iterator[None]:
        with self._lock:
            self._open_plan()
            started = now_ms()
            yield
            self._stopwatch.sampled(started, n_tokens)

    @contextmanager
    def _random_step(self) -> Iterator[float]:
        """Gives the next random number, which a step that fails does not use up."""
        with self._step(n_tokens=1):
            seed, n_made = self._draws
            yield _native.uniform(seed, n_made)
            self._draws = Draws(seed, (n_made + 1) % 2**64)

    def _n_logits(self) -> int:
        return self._open_plan().network.hyperparams.n_vocab

    def set_rng_seed(self, seed: int) -> None:
        """Start the random draws again from `seed`. -1 and `LLAMA_DEFAULT_SEED` pick a random one."""
        with self._lock:
            self._open_plan()
            self._draws = Draws.start(arguments.seed("seed", seed))

    def sample_apply_guidance(self, logits: _Logits, logits_guidance: ArrayLike, scale: float) -> _Logits:
        """Classifier-free guidance. Overwrites `logits` with `g + scale * (l - g)`, and returns them.

        `l` and `g` are the log-probabilities of `logits` and `logits_guidance`.
        """
        is_array = isinstance(logits, np.ndarray) and logits.dtype.kind == "f" and logits.flags.writeable
        if not is_array and not isinstance(logits, list):
            raise arguments.wrong_type("logits", logits, "a list or a writable array of floats")
        with self._step():
            rows = float_row("logits", logits), float_row("logits_guidance", logits_guidance)
            guided = _native.guided_logits(*rows, number("scale", scale))
            logits[:] = guided.tolist() if isinstance(logits, list) else guided
        return logits

    def sample_repetition_penalties(
        self,
        candidates: TokenDataArray,
        last_n_tokens: Sequence[int],
        penalty_repeat: float,
        penalty_freq: float,
        penalty_present: float,
    ) -> None:
        """Lower the logits of the tokens in `last_n_tokens`. The values 1, 0 and 0 change nothing."""
        with self._step():
            items = _items(candidates)
            n_ids = max(self._n_logits(), candidates._id_bound)
            items.penalize(
                arguments.token_array("last_n_tokens", last_n_tokens, n_ids).tolist(),
                number("penalty_repeat", penalty_repeat, FLOAT_TINY),
                number("penalty_freq", penalty_freq),
                number("penalty_present", penalty_present),
            )

    def sample_softmax(self, candidates: TokenDataArray) -> None:
        """Sort the candidates, best first, and compute their probabilities."""
        with self._step():
            _items(candidates).softmax()

    def sample_top_k(self, candidates: TokenDataArray, k: int, min_keep: int = 1) -> None:
        """Keep the `k` best. With 0 or less, do nothing."""
        with self._step():
            items, k, min_keep = (
                _items(candidates),
                integer("k", k, -INT32_MAX),
                integer("min_keep", min_keep),
            )
            if k > 0:
                items.top_k(max(k, min_keep))

    def sample_top_p(self, candidates: TokenDataArray, prob: float, min_keep: int = 1) -> None:
        """Keep the fewest best candidates whose probabilities reach `prob`."""
        with self._step():
            _items(candidates).top_p(number("prob", prob, 0), integer("min_keep", min_keep))

    def sample_min_p(self, candidates: TokenDataArray, prob: float, min_keep: int = 1) -> None:
        """Keep the candidates that are at least `prob` times as likely as the best."""
        with self._step():
            _items(candidates).min_p(number("prob", prob, 0), integer("min_keep", min_keep))

    def sample_tail_free(self, candidates: TokenDataArray, z: float, min_keep: int = 1) -> None:
        """Cut where the second differences of the sorted probabilities pass the share `z` of their sum."""
        with self._step():
            _items(candidates).tail_free(number("z", z, 0), integer("min_keep", min_keep))

    def sample_typical(self, candidates: TokenDataArray, prob: float, min_keep: int = 1) -> None:
        """Keep those whose surprise is nearest to the entropy, until their probabilities pass `prob`."""
        with self._step():
            _items(candidates).typical(number("prob", prob, 0), integer("min_keep", min_keep))

    def sample_temp(self, candidates: TokenDataArray, temp: float) -> None:
        """Divide the logits by `temp`. With 0, keep the best candidate alone."""
        with self._step():
            _items(candidates).temperature(number("temp", temp, 0))

    def sample_temperature(self, candidates: TokenDataArray, temperature: float) -> None:
        """The older name of `sample_temp`."""
        self.sample_temp(candidates, number("temperature", temperature, 0))

    def sample_entropy(
        self, candidates: TokenDataArray, min_temp: float, max_temp: float, exponent_val: float
    ) -> None:
        """Apply a temperature from `min_temp`, if one candidate is certain, to `max_temp`, if none leads."""
        with self._step():
            _items(candidates).dynamic_temperature(
                number("min_temp", min_temp, 0),
                number("max_temp", max_temp, 0),
                number("exponent_val", exponent_val, 0),
            )

    def sample_token_greedy(self, candidates: TokenDataArray) -> int:
        """The token with the best logit."""
        with self._step(n_tokens=1):
            return _items(candidates).greedy()

    def sample_token(self, candidates: TokenDataArray) -> int:
        """A token drawn by the softmax of the logits."""
        with self._random_step() as chance:
            return _items(candidates).draw(chance)

    def sample_token_mirostat(
        self, candidates: TokenDataArray, tau: float, eta: float, m: int, mu: float
    ) -> tuple[int, float]:
        """A token drawn by Mirostat, and the `mu` for the next call. The first `mu` is `2 * tau`."""
        with self._random_step() as chance:
            settings = _mirostat_settings(tau, eta, mu)
            return _items(candidates).mirostat(chance, *settings, integer("m", m, 2), self._n_logits())

    def sample_token_mirostat_v2(
        self, candidates: TokenDataArray, tau: float, eta: float, mu: float
    ) -> tuple[int, float]:
        """A token drawn by Mirostat 2, and the `mu` for the next call. The first `mu` is `2 * tau`."""
        with self._random_step() as chance:
            return _items(candidates).mirostat_v2(chance, *_mirostat_settings(tau, eta, mu))

    def sample_grammar(self, candidates: TokenDataArray, grammar: "Grammar") -> None:
        """Give a logit of minus infinity to each candidate that the grammar does not allow next."""
        with self._step():
            _items(candidates).mask(_checked_grammar(grammar)._allowed(self._vocabulary))

    def grammar_accept_token(self, grammar: "Grammar", token: int) -> None:
        """Move the grammar past `token`."""
        with self._step():
            _checked_grammar(grammar)._accept(
                self._vocabulary, integer("token", token, 0, self._n_logits() - 1)
            )
