"""What the parts of `Llama` share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ..errors import ContextFullError, SessionFileError
from ..loaded import Loaded
from ..model import Model
from ..protocol import StreamedCall
from ..protocol.fields import KEYWORDS, as_whole
from ..sampling import Sampling
from ..scheduling import Generation
from . import state
from .caches import BaseLlamaCache
from .history import History
from .hooks import with_hooks
from .seeds import Seeds


def generation_of(call: StreamedCall) -> Generation:
    return call.choices[0].generation


class LlamaBase:
    model: Model
    model_path: str
    cache: BaseLlamaCache | None
    last_n_tokens_size: int
    _logits_all: bool
    _history: History
    _seeds: Seeds

    def _loaded(self) -> Loaded:
        return self.model._loaded()

    def _sampling(self, given: Mapping[str, Any], **own: Any) -> Sampling:
        """`given` are a method's arguments by name, and `own` are keywords of `Model` that win over them."""
        options = {name: given[name] for name in KEYWORDS & given.keys()}
        options |= {"repeat_last_n": self.last_n_tokens_size} | own
        if options.get("seed") is None:
            options["seed"] = self._seeds.for_call()
        max_tokens = as_whole(given.get("max_tokens"))
        is_unlimited = isinstance(max_tokens, int) and max_tokens <= 0
        sampling = self._loaded().sampling(None if is_unlimited else max_tokens, options)
        return with_hooks(sampling, given.get("logits_processor"), given.get("stopping_criteria"))

    def _move_to(self, history: History) -> None:
        self._history, self._seeds.first_draw = history, self._seeds.n_draws

    def _follow(self, generation: Generation) -> History:
        """Its last token was drawn, but not read."""
        n_read = max(generation.n_prompt, generation.length - 1)
        self._move_to(history := self._history.moved_to(generation.tokens[:n_read]))
        return history

    @contextmanager
    def _tracking(self, generation: Generation) -> Iterator[None]:
        """Around the work on a generation: consults the cache, and leaves its tokens as those read."""
        loaded, cache = self._loaded(), self.cache
        if cache is not None:
            with suppress(KeyError, SessionFileError, ContextFullError):  # none, or none for this model
                state.restore(loaded, cache[generation.tokens[: generation.n_prompt]])
        yield
        history = self._follow(generation)
        if cache is not None:
            cache[generation.tokens[: generation.length]] = state.capture(
                loaded, history, self._seeds.seed, self._seeds.n_draws
            )
