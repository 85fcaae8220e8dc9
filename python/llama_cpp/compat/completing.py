"""`Llama.create_completion`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, cast

from ..grammar import Grammar
from ..llama_types import CreateCompletionResponse
from ..protocol import Json, Prompt, StreamedCall, TextCall
from .base import LlamaBase, generation_of
from .hooks import LogitsProcessor, StoppingCriteria


class Completing(LlamaBase):
    def create_completion(
        self,
        prompt: str | Sequence[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = None,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: StoppingCriteria | None = None,
        logits_processor: LogitsProcessor | None = None,
        grammar: Grammar | None = None,
        logit_bias: Mapping[int, float] | None = None,
    ) -> CreateCompletionResponse | Iterator[CreateCompletionResponse]:
        """Continue a text or token ids. A `max_tokens` of `None`, 0 or less sets no limit."""
        n_top = (1 if logprobs else None) if isinstance(logprobs, bool) else logprobs
        sampling, loaded = self._sampling(locals(), logprobs=n_top), self._loaded()
        call = TextCall(
            loaded, model or self.model_path, [Prompt.of(loaded, prompt, suffix)], [sampling], echo=bool(echo)
        )
        return cast(CreateCompletionResponse, self._answer(call, partial(self._fit_text, call), stream))

    def __call__(
        self, *args: Any, **kwargs: Any
    ) -> CreateCompletionResponse | Iterator[CreateCompletionResponse]:
        """The same as `create_completion`."""
        return self.create_completion(*args, **kwargs)

    def _answer(self, call: StreamedCall, fit: Callable[[Json], None], stream: bool) -> Json | Iterator[Json]:
        """`fit` edits the choice of the reply, or of each chunk."""
        if stream:
            return self._chunks(call, fit)
        with self._tracking(generation_of(call)):
            reply = call.run()
        fit(reply["choices"][0])
        for count in ("completion_tokens", "total_tokens"):
            reply["usage"][count] -= self._met_end_token(call)
        return reply

    def _chunks(self, call: StreamedCall, fit: Callable[[Json], None]) -> Iterator[Json]:
        with self._tracking(generation_of(call)), closing(call.chunks()) as chunks:
            for chunk in chunks:
                fit(chunk["choices"][0])
                self._follow(generation_of(call))  # now, as a dropped stream may be collected at any time
                yield chunk

    def _met_end_token(self, call: StreamedCall) -> bool:
        """llama-cpp-python neither counts it nor lists it."""
        generation = generation_of(call)
        drawn = generation.tokens[generation.n_prompt : generation.length]
        return bool(drawn) and drawn[-1] in self._loaded().vocabulary.eog

    def _fit_text(self, call: StreamedCall, choice: Json) -> None:
        if not (columns := choice["logprobs"]):
            return
        if columns["tokens"] and self._met_end_token(call):
            # Not by the finish reason: in a stream, the token may come earlier, with text that was held back.
            generation = generation_of(call)
            spelling = self._loaded().vocabulary.text(generation.tokens[generation.length - 1])
            if columns["tokens"][-1] == spelling and not choice["text"].endswith(spelling):
                choice["logprobs"] = columns = {name: column[:-1] for name, column in columns.items()}
        if call.streams and not columns["tokens"]:
            choice["logprobs"] = None
