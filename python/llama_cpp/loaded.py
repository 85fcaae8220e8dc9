"""All that an open `Model` holds. Closing the model drops its one reference to this."""

from functools import partial
from pathlib import Path
from typing import Any

from . import arguments
from .chat import ChatTemplate, Tools
from .chat.template import Prompt
from .errors import ArgumentError, ArgumentTypeError, ModelFileError, UnsupportedError
from .gguf_file import GGUFFile
from .long_text import refuse_overflow
from .network import Network
from .params import ContextParams, ModelParams
from .sampling import Sampling
from .scheduling import Generation, Reader, Scheduler, likelihood
from .scheduling.drafters import FunctionDrafter, Guess, ModelDrafter
from .scheduling.speculation import DEFAULT_DRAFT, Drafter, Speculation
from .tokenizer import Vocabulary


class Loaded:
    def __init__(
        self,
        path: Path,
        params: ModelParams,
        context_params: ContextParams,
        chat_template: str | None,
        draft: "Loaded | Guess | None" = None,
        n_draft: int = DEFAULT_DRAFT,
    ) -> None:
        self.context_params = context_params
        self.file = GGUFFile(
            path, use_mmap=params.use_mmap or params.vocab_only, overrides=params.kv_overrides
        )
        self.vocabulary = Vocabulary(self.file)
        self.use_chat_template(chat_template)
        self.network: Network | None = None
        self._scheduler: Scheduler | None = None
        self._embedder: Scheduler | None = None
        if not params.vocab_only:
            speculation = None if draft is None else Speculation(self._drafter(draft), n_draft)
            self.network = self._load_network(params)
            self._scheduler = Scheduler(
                self.network, self.vocabulary, context_params, speculation=speculation
            )
            self._embedder = Scheduler(self.network, self.vocabulary, context_params, embeds=True)

    def _load_network(self, params: ModelParams) -> Network:
        try:
            return Network(self.file, params, self.context_params)
        except (ModelFileError, UnsupportedError) as error:
            metadata = self.file.metadata
            own = f"{metadata.get('general.architecture')}."
            if suspects := metadata.suspects(own, "general.architecture", "general.type"):
                raise type(error)(f"{error}{suspects}") from None
            raise

    def use_chat_template(self, source: str | None) -> None:
        """`None` is the file's own."""
        self.chat_template = ChatTemplate(self.vocabulary, self.file.metadata, source)

    def _drafter(self, draft: "Loaded | Guess") -> Drafter:
        if not isinstance(draft, Loaded):
            return FunctionDrafter(draft, self.vocabulary.n_vocab)
        subject = f"The draft model '{draft.file.name}'"
        if draft.network is None:
            raise ArgumentError(f"{subject} was opened with vocab_only=True, so it cannot run.")
        if not draft.network.has_logits:
            kind = "a reranker" if draft.network.head else "an encoder"
            raise UnsupportedError(
                f"{subject} is {kind}, but a draft model must write text. "
                "Take a smaller model of the same family, or draft='ngram'."
            )
        return ModelDrafter(draft.network, draft.vocabulary, draft.context_params, self.vocabulary)

    def close(self) -> None:
        for scheduler in (self._scheduler, self._embedder):
            if scheduler:
                scheduler.close()

    def weights(self) -> Network:
        if self.network is None:
            raise ArgumentError(f"'{self.file.name}' was opened with vocab_only=True, so it cannot run.")
        return self.network

    @property
    def scheduler(self) -> Scheduler:
        self.weights().require_logits()
        assert self._scheduler is not None
        return self._scheduler

    @property
    def embedder(self) -> Scheduler:
        self.weights()
        assert self._embedder is not None
        return self._embedder

    def schedulers(self) -> list[Scheduler]:
        """Those that can be used, the model's main one first."""
        return [self.scheduler, self.embedder] if self.weights().has_logits else [self.embedder]

    @property
    def n_vocab(self) -> int:
        return self.network.hyperparams.n_vocab if self.network else self.vocabulary.n_vocab

    def prompt_tokens(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            refuse_overflow(self.vocabulary, prompt, self.scheduler.limit)
            return self.vocabulary.encode_prompt(prompt)
        if arguments.is_chat(prompt):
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
        tokens, limit, vocabulary = self.prompt_tokens(prompt), self.scheduler.limit, self.vocabulary
        # SentencePiece puts a space before a text's first word, which is no part of the text.
        trim_space = tokens == [vocabulary.bos] and vocabulary.adds_space_prefix

        def make_reader() -> Reader:
            return Reader(
                sampling.grammar._matcher(vocabulary, trim_space=trim_space) if sampling.grammar else None
            )

        return Generation(tokens, sampling, make_reader, limit, trim_space=trim_space)

    def chat_prompt(self, messages: Any, tools: Tools, variables: Any) -> Prompt:
        check = partial(refuse_overflow, self.vocabulary, limit=self.scheduler.limit)
        return self.chat_template.prompt(messages, tools=tools, variables=variables, check_text=check)

    def reply(
        self, prompt: Prompt, sampling: Sampling, tools: Tools, *, shows_thoughts: bool = False
    ) -> Generation:
        from .chat.reply import reader_for

        limit, trim_space = self.scheduler.limit, self.vocabulary.adds_space_prefix
        make_reader = partial(reader_for, prompt, tools, sampling.grammar, self.vocabulary, trim_space)
        return Generation(
            prompt.tokens.copy(),
            sampling,
            make_reader,
            limit,
            trim_space=trim_space,
            shows_thoughts=shows_thoughts,
            n_passing=prompt.n_passing(self.vocabulary),
        )

    def loglikelihood(self, prompt: Any, continuations: Any) -> list[tuple[float, bool]]:
        if not arguments.is_sequence(continuations):
            raise arguments.wrong_type("continuations", continuations, "a list of texts or of token id lists")
        tokens, scheduler = self.prompt_tokens(prompt), self.scheduler
        read = []
        for index, continuation in enumerate(continuations):
            name = f"continuations[{index}]"
            if not isinstance(continuation, str):
                ids = arguments.token_array(name, continuation, self.n_vocab).tolist()
                read.append(likelihood.Continuation(len(tokens), ids))
            elif isinstance(prompt, str):
                read.append(
                    likelihood.after_text(self.vocabulary, prompt, tokens, arguments.text(name, continuation))
                )
            else:
                read.append(likelihood.after_ids(self.vocabulary, tokens, arguments.text(name, continuation)))
        return likelihood.loglikelihoods(scheduler, self.n_vocab, tokens, read)
