"""The class itself: opening, facts and the tokenizer."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import arguments, constants
from ..params import ContextParams, ModelParams
from ..scheduling.drafters import Guess
from ..scheduling.prefix_cache import common_length
from .caches import BaseLlamaCache
from .chatting import Chatting
from .embedding import Embedding
from .history import History
from .hooks import Logits
from .opening import open_model
from .seeds import Seeds
from .stepping import Stepping
from .tokenizer import LlamaTokenizer

_Path = str | os.PathLike[str]


class Llama(Chatting, Embedding, Stepping):
    """llama-cpp-python's high-level class. docs/llama-cpp-python.md lists the differences.

    By default it uses a GPU if there is one, and its context is as long as the model was trained for.
    """

    __module__ = "llama_cpp"  # which pickles name

    def __init__(
        self,
        model_path: _Path,
        *,
        n_gpu_layers: int | None = None,
        split_mode: int = constants.LLAMA_SPLIT_MODE_LAYER,
        main_gpu: int = 0,
        tensor_split: Sequence[float] | None = None,
        vocab_only: bool = False,
        use_mmap: bool = True,
        use_mlock: bool = False,
        kv_overrides: Mapping[str, bool | int | float | str] | None = None,
        seed: int | None = constants.LLAMA_DEFAULT_SEED,
        n_ctx: int = 0,
        n_batch: int = 512,
        n_ubatch: int = 512,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        rope_scaling_type: int | None = constants.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED,
        pooling_type: int = constants.LLAMA_POOLING_TYPE_UNSPECIFIED,
        rope_freq_base: float = 0.0,
        rope_freq_scale: float = 0.0,
        yarn_ext_factor: float = -1.0,
        yarn_attn_factor: float = 1.0,
        yarn_beta_fast: float = 32.0,
        yarn_beta_slow: float = 1.0,
        yarn_orig_ctx: int = 0,
        logits_all: bool = False,
        embedding: bool = False,
        offload_kqv: bool = True,
        last_n_tokens_size: int = 64,
        lora_scale: float = 1.0,
        lora_path: _Path | None = None,
        chat_format: str | None = None,
        draft_model: "Guess | Llama | None" = None,
        type_k: int | None = None,
        type_v: int | None = None,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        given = locals()
        self._keywords = {name: given[name] for name in _NAMED} | kwargs
        self.last_n_tokens_size = arguments.integer("last_n_tokens_size", last_n_tokens_size, -1)
        self._seeds, self._history, self._logits_all = Seeds(seed), History([]), logits_all
        # Only langchain's embeddings pass `device`. They would take each token's vector for a text's.
        self._always_pools = "device" in kwargs
        self.model = open_model(model_path, self._keywords)
        self.model_path = os.fspath(model_path)
        self.chat_format = chat_format
        self.cache = None
        self.tokenizer_ = LlamaTokenizer(self)
        self.n_batch, self.draft_model, self.lora_path, self.verbose = (
            n_batch,
            draft_model,
            lora_path,
            verbose,
        )

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None = None,
        additional_files: Sequence[str] | None = None,
        local_dir: _Path | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: _Path | None = None,
        *,
        revision: str | None = None,
        token: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Download and open the file that `filename`, a name or a pattern such as "*Q8_0.gguf", picks."""
        from .pretrained import fetch

        path = fetch(repo_id, filename, additional_files, local_dir, cache_dir, revision, token)
        return cls(model_path=str(path), **kwargs)

    def close(self) -> None:
        self.model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the file again, and has read nothing."""
        chat_format = None if self._is_format_guessed else self.chat_format
        return self._keywords | {"model_path": self.model_path, "chat_format": chat_format}

    def __setstate__(self, keywords: dict[str, Any]) -> None:
        Llama.__init__(self, **keywords)

    def set_seed(self, seed: int) -> None:
        self._seeds = Seeds(seed)

    def set_cache(self, cache: BaseLlamaCache | None) -> None:
        """Completions and chats then look their prompts up in it, and store their states there."""
        if not isinstance(cache, BaseLlamaCache | None):
            raise arguments.wrong_type("cache", cache, "a LlamaRAMCache, a LlamaDiskCache or None")
        self.cache = cache

    def tokenizer(self) -> LlamaTokenizer:
        return self.tokenizer_

    def tokenize(self, text: bytes | str, add_bos: bool = True, special: bool = False) -> list[int]:
        return self.tokenizer_.tokenize(text, add_bos, special)

    def detokenize(
        self, tokens: Sequence[int], prev_tokens: Sequence[int] | None = None, special: bool = False
    ) -> bytes:
        return self.tokenizer_.detokenize(tokens, prev_tokens, special)

    @property
    def metadata(self) -> dict[str, str]:
        """The file's keys but for its arrays, with each value as text."""
        scalars = bool | int | float | str
        return {
            key: _as_text(value) for key, value in self.model.metadata.items() if isinstance(value, scalars)
        }

    @property
    def model_params(self) -> ModelParams:
        return self.model.params

    @property
    def context_params(self) -> ContextParams:
        """A copy, whose `n_ctx` is the bound in force."""
        return replace(self._loaded().context_params, n_ctx=self.n_ctx())

    def n_ctx(self) -> int:
        """How many tokens a prompt and its reply may have."""
        loaded = self._loaded()
        if loaded.network is None:
            return loaded.context_params.n_ctx or self.model.n_ctx_train
        return loaded.schedulers()[0].limit.n_tokens

    def n_embd(self) -> int:
        return self.model.n_embd

    def n_vocab(self) -> int:
        return self.model.n_vocab

    def token_bos(self) -> int:
        return self.model.token_bos

    def token_eos(self) -> int:
        return self.model.token_eos

    def token_nl(self) -> int:
        return self.model.token_nl

    @staticmethod
    def logits_to_logprobs(logits: ArrayLike, axis: int = -1) -> Logits:
        wide = np.asarray(logits, np.float64)
        return (wide - np.logaddexp.reduce(wide, axis=axis, keepdims=True)).astype(np.float32)

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        return common_length(a, b)


_NAMED = frozenset(Llama.__init__.__kwdefaults__ or ())


def _as_text(value: bool | int | float | str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:f}" if isinstance(value, float) else str(value)
