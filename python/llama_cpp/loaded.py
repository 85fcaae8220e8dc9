"""All that an open `Model` holds. Closing the model drops its one reference to this."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import arguments
from .chat import ChatTemplate
from .errors import ArgumentError, ArgumentTypeError
from .gguf_file import GGUFFile
from .network import Network
from .params import ContextParams, ModelParams
from .plan import thread_counts
from .sampling import Sampling
from .scheduling import Generation, Scheduler
from .tokenizer import Vocabulary


class Loaded:
    def __init__(
        self, path: Path, params: ModelParams, context_params: ContextParams, chat_template: str | None
    ) -> None:
        self.context_params = context_params
        self.file = GGUFFile(path, use_mmap=params.use_mmap or params.vocab_only)
        self.vocabulary = Vocabulary(self.file)
        self.chat_template = ChatTemplate(self.vocabulary, self.file.metadata, chat_template)
        self.network: Network | None = None
        self._scheduler: Scheduler | None = None
        if not params.vocab_only:
            self.network = Network(self.file, max(thread_counts(context_params)))
            self._scheduler = Scheduler(self.network, self.vocabulary, context_params)

    def close(self) -> None:
        if self._scheduler:
            self._scheduler.close()

    def weights(self) -> Network:
        if self.network is None:
            raise ArgumentError(f"'{self.file.path.name}' was opened with vocab_only=True, so it cannot run.")
        return self.network

    @property
    def scheduler(self) -> Scheduler:
        self.weights()
        assert self._scheduler is not None
        return self._scheduler

    @property
    def n_vocab(self) -> int:
        return self.network.hyperparams.n_vocab if self.network else self.vocabulary.n_vocab

    def prompt_tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.vocabulary.encode_prompt(prompt)
        first = prompt[0] if isinstance(prompt, list) and prompt else prompt
        if isinstance(first, Mapping) or hasattr(first, "model_dump"):
            raise ArgumentTypeError(
                "A prompt is a string or token ids. For message dicts, call chat or stream_chat."
            )
        if not arguments.is_sequence(prompt):
            raise arguments.wrong_type("A prompt", prompt, "a string or a sequence of token ids")
        tokens: list[int] = arguments.token_array("prompt", prompt, self.n_vocab).tolist()
        return tokens

    def sampling(self, max_tokens: int | None, options: Any) -> Sampling:
        return Sampling.resolve(max_tokens, options, self.file, self.context_params.seed, self.n_vocab)

    def continuation(self, prompt: Any, sampling: Sampling) -> Generation:
        tokens = self.prompt_tokens(prompt)
        return self._generation(tokens, sampling, opens_text=tokens == [self.vocabulary.bos])

    def reply(self, messages: Any, sampling: Sampling) -> Generation:
        return self._generation(self.chat_template.tokenize(messages), sampling, opens_text=True)

    def _generation(self, tokens: list[int], sampling: Sampling, *, opens_text: bool) -> Generation:
        # SentencePiece puts a space before a text's first word, which is no part of the text.
        trim_space = opens_text and self.vocabulary.adds_space_prefix
        return Generation(tokens, sampling, self.vocabulary, self.scheduler.limit, trim_space)
