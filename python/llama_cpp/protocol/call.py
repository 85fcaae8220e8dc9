"""One call of the API: the scheduler's requests for it, and the reply that they make."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

from ..errors import ArgumentError
from ..scheduling import Generation, Scheduler
from ..scheduling.request import Request
from .limits import MAX_PROMPT_TOKENS

Json: TypeAlias = dict[str, Any]


class Call(ABC):
    """Making one checks all its arguments. `submit` starts the work, and someone must then drive it."""

    streams = False  # whether the caller asked for chunks

    def __init__(self, scheduler: Scheduler, requests: Sequence[Request], model_name: str) -> None:
        self.scheduler, self._requests, self._model_name = scheduler, requests, model_name

    def submit(self) -> None:
        self.scheduler.submit_in_turns(self._requests)

    def cancel(self) -> None:
        """Stop whatever work is left. Any thread may call it."""
        for request in self._requests:
            request.cancelled = True

    def has_ended(self) -> bool:
        for request in self._requests:
            if request.error or not request.has_ended():
                return request.error is not None
        return True

    def _check(self) -> None:
        for request in self._requests:
            if request.error:
                self.cancel()
                raise request.error

    def reply(self) -> Json:
        """Once it has ended. A failure of any part is raised."""
        self._check()
        return self._reply()

    @abstractmethod
    def _reply(self) -> Json: ...

    def run(self) -> Json:
        """Do the work in this thread, and give the reply."""
        self.scheduler.run(self._requests)
        return self._reply()


class Choice(ABC):
    """A generation, and how much of it has been streamed."""

    def __init__(self, index: int, generation: Generation) -> None:
        self.index, self.generation = index, generation
        self.is_sent = False
        self._is_opened = False
        self._n_pieces = self._n_tokens = 0

    def has_news(self) -> bool:
        if self.is_sent or not self._can_open():
            return False
        generation = self.generation
        return not self._is_opened or generation.progress.n_pieces > self._n_pieces or generation.has_ended()

    def news(self) -> Iterator[Json]:
        """A part for each new piece, with the tokens that led to it."""
        if not self.has_news():
            return
        if not self._is_opened:
            self._is_opened = True
            yield from self._opening()
        generation = self.generation
        progress = generation.progress  # another thread may be adding to it
        for piece in range(self._n_pieces, progress.n_pieces):
            tokens = slice(self._n_tokens, generation.piece_ends[piece])
            self._n_pieces, self._n_tokens = piece + 1, tokens.stop
            yield self._piece(generation.pieces[piece], tokens)
        if progress.finish_reason:
            self.is_sent = True
            yield from self._closing(slice(self._n_tokens, progress.length - generation.n_prompt))

    def _can_open(self) -> bool:
        return True

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def _piece(self, text: str, tokens: slice) -> Json: ...

    @abstractmethod
    def _closing(self, tokens: slice) -> Iterator[Json]: ...


def check_prompt_tokens(n_tokens: int) -> None:
    if n_tokens > MAX_PROMPT_TOKENS:
        raise ArgumentError(
            f"Over all choices, and with their echoed logprobs, the prompts come to {n_tokens:,} tokens. "
            f"The limit is {MAX_PROMPT_TOKENS:,}, so split the request."
        )


class StreamedCall(Call):
    """A call that writes text, whose reply may also come in chunks."""

    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    is_bulky = False  # a chunk may be megabytes, so few are taken at once
    includes_usage = False  # in a last chunk of its own
    tells_cached_tokens = False  # which would make a reply depend on earlier ones

    def __init__(
        self,
        scheduler: Scheduler,
        choices: Sequence[Choice],
        requests: Sequence[Request],
        model_name: str,
        n_per_prompt: int,
    ) -> None:
        super().__init__(scheduler, requests, model_name)
        self.choices, self._n_per_prompt = choices, n_per_prompt
        choices[0].generation.prepare()  # the others have the same grammar and tools
        self._id, self._created = f"{self._ID_PREFIX}-{uuid.uuid4().hex}", int(time.time())

    def submit(self) -> None:
        for request in self._requests:
            request.is_watched = self.streams
        super().submit()

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self._model_name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        generations = [choice.generation for choice in self.choices]
        firsts = generations[:: self._n_per_prompt]
        n_prompt = sum(each.n_prompt for each in firsts)
        n_drawn = sum(each.length - each.n_prompt for each in generations)
        usage: Json = {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_drawn,
            "total_tokens": n_prompt + n_drawn,
        }
        if self.tells_cached_tokens:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(each.n_reused or 0 for each in firsts)}
        return usage

    def _reply(self) -> Json:
        choices = [choice.whole() for choice in self.choices]
        return self._envelope(self._OBJECT, choices) | {"usage": self._usage()}

    @property
    def is_sent(self) -> bool:
        """Whether `take_chunks` has given the last one."""
        return all(choice.is_sent for choice in self.choices)

    def has_news(self) -> bool:
        return any(choice.has_news() for choice in self.choices) or self.has_ended()

    def take_chunks(self) -> list[Json]:
        """Those that are new. A failure is raised once the text before it has been taken."""
        extra = {"usage": None} if self.includes_usage else {}
        parts: list[Json] = []
        for choice in self.choices:
            parts += choice.news()
            if parts and self.is_bulky:
                break
        if not parts:
            self._check()
        chunks = [self._envelope(self._CHUNK_OBJECT, [part]) | extra for part in parts]
        if parts and self.includes_usage and self.is_sent:
            chunks.append(self._envelope(self._CHUNK_OBJECT, []) | {"usage": self._usage()})
        return chunks

    def chunks(self) -> Generator[Json, None, None]:
        """Do the work in this thread, chunk by chunk. Dropping the iterator stops it."""
        self.streams = True
        try:
            self.submit()
            while not self.is_sent:
                self.scheduler.wait(self.has_news)
                yield from self.take_chunks()
        finally:
            self.cancel()
