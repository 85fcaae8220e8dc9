"""`/v1/completions`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from .. import arguments
from ..errors import UnsupportedError
from ..loaded import Loaded
from ..sampling import Sampling
from ..scheduling import Generation
from ..scheduling.request import Echo, Request
from ..tokenizer import Vocabulary
from .call import Choice, Json, StreamedCall, check_prompt_tokens
from .logprobs import Columns


class Prompt(NamedTuple):
    tokens: list[int]
    text: str
    shown: range  # the tokens that spell `text`, without a BOS or the marks of a gap

    @classmethod
    def of(cls, state: Loaded, given: Any, suffix: str | None = None) -> Self:
        """From a text or token ids. With `suffix`, the model is asked to fill the gap before it."""
        vocabulary, tokens = state.vocabulary, state.prompt_tokens(given)
        is_text = isinstance(given, str)
        text = given if is_text else vocabulary.decode(tokens, special=True)
        has_our_bos = is_text and vocabulary.add_bos and not text.startswith(vocabulary.text(vocabulary.bos))
        if not suffix:
            return cls(tokens, text, range(has_our_bos, len(tokens)))
        if min(vocabulary.prefix, vocabulary.suffix, vocabulary.middle) < 0:
            raise UnsupportedError(
                "suffix needs a model that was trained to fill gaps, and this one was not."
            )
        own = tokens[has_our_bos:]
        before = vocabulary.with_bos([vocabulary.prefix])
        after = [vocabulary.suffix, *vocabulary.encode(arguments.text("suffix", suffix)), vocabulary.middle]
        return cls(before + own + after, text, range(len(before), len(before) + len(own)))


class _TextChoice(Choice):
    def __init__(
        self, index: int, generation: Generation, prompt: Prompt, vocabulary: Vocabulary | None, *, echo: bool
    ) -> None:
        """With a vocabulary, it gives log-probabilities."""
        super().__init__(index, generation)
        self._prompt, self._vocabulary, self._echo = prompt, vocabulary, echo
        self._columns = Columns(vocabulary, len(prompt.text)) if vocabulary else None
        self.scores: Echo | None = None

    def _can_open(self) -> bool:
        return self.scores is None or self.scores.complete

    def _add_prompt(self) -> None:
        if not (self._columns and self._vocabulary and self.scores):
            return
        tokens, text, shown = self._prompt
        self._columns.offset = 0
        for place in shown:
            data = self._vocabulary.token_bytes(tokens[place], special=True)
            if place == shown.start and not text.startswith(" "):  # SentencePiece adds it
                data = data.removeprefix(b" ")
            self._columns.add(tokens[place], self.scores.logprobs[place - 1] if place else None, data)
        self._columns.offset = len(text)

    def _part(self, text: str, tokens: slice, reason: str | None = None) -> Json:
        found = None
        if self._columns and self._vocabulary:
            for entry in self.generation.logprobs[tokens]:
                self._columns.add(entry.token, entry, self._vocabulary.token_bytes(entry.token))
            found = self._columns.take()
        return {"text": text, "index": self.index, "logprobs": found, "finish_reason": reason}

    def whole(self) -> Json:
        completion = self.generation.completion()
        self._add_prompt()
        text = (self._prompt.text if self._echo else "") + completion
        return self._part(text, slice(len(completion.tokens)), completion.finish_reason)

    def _opening(self) -> Iterator[Json]:
        if self._echo:
            self._add_prompt()
            yield self._part(self._prompt.text, slice(0))

    def _piece(self, text: str, tokens: slice) -> Json:
        return self._part(text, tokens)

    def _closing(self, tokens: slice) -> Iterator[Json]:
        yield self._part("", tokens, self.generation.progress.finish_reason)


class TextCall(StreamedCall):
    """For each prompt, a choice for each of `samplings`, which differ in their seeds alone."""

    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        state: Loaded,
        model_name: str,
        prompts: Sequence[Prompt],
        samplings: Sequence[Sampling],
        *,
        echo: bool = False,
    ) -> None:
        n_top = samplings[0].logprobs
        vocabulary = None if n_top is None else state.vocabulary
        self.is_bulky = echo and n_top is not None
        n_copies = len(samplings) * (1 + (n_top or 0) * echo)
        check_prompt_tokens(sum(len(prompt.tokens) for prompt in prompts) * n_copies)
        choices: list[_TextChoice] = []
        requests: list[Request] = []
        for prompt in prompts:
            generations = [state.continuation(prompt.tokens, sampling) for sampling in samplings]
            # It goes first, so that the generations find the prompt in the cache.
            scores = Echo(prompt.tokens, n_top) if echo and n_top is not None else None
            requests += [scores, *generations] if scores else generations
            for generation in generations:
                choices.append(_TextChoice(len(choices), generation, prompt, vocabulary, echo=echo))
                choices[-1].scores = scores
        super().__init__(state.scheduler, choices, requests, model_name, len(samplings))
