"""The calls of `Llama` that work on token ids, and its saved states."""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from .. import arguments
from ..grammar import Grammar
from ..sampling import Sampling
from ..scheduling import Generation, Reader
from . import state as states
from .base import LlamaBase
from .history import History, evaluate
from .hooks import Ids, Logits, LogitsProcessor, StoppingCriteria
from .state import LlamaState


class Stepping(LlamaBase):
    @property
    def n_tokens(self) -> int:
        """How many tokens have been read. Lowering it forgets the later ones."""
        return len(self._history.tokens)

    @n_tokens.setter
    def n_tokens(self, n_tokens: int) -> None:
        kept = self._history.tokens[: arguments.integer("n_tokens", n_tokens, 0, self.n_tokens)]
        self._move_to(self._history.moved_to(kept))

    @property
    def input_ids(self) -> Ids:
        return np.array(self._history.tokens, np.int32)

    @property
    def scores(self) -> Logits:
        """`(n_tokens, n_vocab)`. Without `logits_all`, all rows but the last are zero."""
        return self._history.scores(self._loaded(), logits_all=self._logits_all)

    # Private in llama-cpp-python too, but programs read them.
    _input_ids, _scores = input_ids, scores

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(self._history.tokens)

    @property
    def eval_logits(self) -> deque[list[float]]:
        return deque((self.scores if self._logits_all else self.scores[-1:]).tolist())

    def reset(self) -> None:
        """Forget the tokens. A later prompt that begins with them still finds them in the cache."""
        self._move_to(History([]))

    def _token_list(self, tokens: Any) -> list[int]:
        ids: list[int] = arguments.token_array("tokens", tokens, self._loaded().n_vocab).tolist()
        return ids

    def eval(self, tokens: Sequence[int]) -> None:
        """Read more tokens."""
        if not (more := self._token_list(tokens)):
            return
        history = self._history.moved_to(self._history.tokens + more)
        if self._logits_all:
            history.all_logits(self._loaded())
        history.last_logits(self._loaded())
        self._move_to(history)

    def sample(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_eta: float = 0.1,
        mirostat_tau: float = 5.0,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessor | None = None,
        grammar: Grammar | None = None,
        idx: int | None = None,
    ) -> int:
        """Draw a token to follow the last one, or the one at `idx`. It is not read until `eval` gets it."""
        sampling = self._sampling(locals(), temperature=temp, seed=self._seeds.seed)
        loaded, history = self._loaded(), self._history
        if idx is not None and arguments.integer("idx", idx, 0, self.n_tokens - 1) < self.n_tokens - 1:
            history = history.moved_to(history.tokens[: idx + 1])
        logits, tokens = history.last_logits(loaded), history.tokens
        if sampling.edit_logits:
            logits = sampling.edit_logits(tokens, logits.copy())
        reader = Reader(sampling.grammar._matcher(loaded.vocabulary) if sampling.grammar else None)
        recent = tokens[max(0, len(tokens) - sampling.penalty_window) :]
        self._seeds.n_draws += 1
        return sampling.make_sampler().sample(logits, recent, self._seeds.n_draws - 1, reader.allowed())

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.8,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessor | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        grammar: Grammar | None = None,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Draw tokens until the caller stops, even past an end token. `send` adds tokens after the last."""
        sampling = self._sampling(locals(), temperature=temp)
        prompt = ([] if reset else self._history.tokens) + self._token_list(tokens)
        return self._drawn(self._loaded().continuation(prompt, sampling).prepare(), sampling)

    def _drawn(
        self, generation: Generation, sampling: Sampling
    ) -> Generator[int, Sequence[int] | None, None]:
        """One request lasts until an end token or a `send`, and the next goes on from its cache."""
        while True:
            sent = None
            with closing(self._tokens_of(generation)) as drawn:
                for n_read in drawn:
                    self._move_to(self._history.moved_to(generation.tokens[:n_read]))
                    if (sent := (yield generation.tokens[n_read])) is not None and len(sent):
                        break
            loaded, tokens = self._loaded(), generation.tokens[: n_read + 1]
            if sent is not None and len(sent):
                tokens += self._token_list(sent)
            elif generation.progress.finish_reason == "stop":
                if sampling.grammar or tokens[-1] not in loaded.vocabulary.eog:
                    return
                # A generation does not ask the criteria about its end token.
                if sampling.should_stop and sampling.should_stop(tokens, evaluate(loaded, tokens, 1)[0]):
                    return
            sampling = replace(sampling, seed=self._seeds.for_call())
            generation = loaded.continuation(tokens, sampling)

    def _tokens_of(self, generation: Generation) -> Generator[int, None, None]:
        """The place of each token as it is drawn. Closing the iterator stops the work."""
        scheduler, place = self._loaded().scheduler, generation.n_prompt
        generation.is_watched = True
        try:
            while True:
                generation.pause_at = place + 1  # or other calls' steps would draw on ahead
                scheduler.submit(generation)
                scheduler.wait(generation.has_ended)
                if place < generation.length:
                    yield place
                    place += 1
                elif generation.error:
                    raise generation.error
                else:
                    return
        finally:
            generation.cancelled = True

    def save_state(self) -> LlamaState:
        """The tokens, their cache rows, the last logits and the seed. It can be pickled."""
        loaded, history = self._loaded(), self._history
        if history.tokens:  # which also reads again whatever rows the cache has dropped
            history.last = evaluate(loaded, history.tokens, 1)[0]
        return states.capture(loaded, history, self._seeds.seed, self._seeds.first_draw)

    def load_state(self, state: LlamaState) -> None:
        """Go back to a state of this model, without reading its tokens again."""
        history, self._seeds.n_draws = states.restore(self._loaded(), state)
        self._seeds.seed = state.seed % 2**64
        self._move_to(history)
