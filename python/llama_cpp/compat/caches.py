"""Stores of states, which keep prompts after the context has dropped them, or for another process."""

import hashlib
import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np

from .. import arguments
from ..errors import LlamaError
from ..safe_files import explained, path_text, replacing
from ..scheduling.prefix_cache import common_length
from .state import LlamaState

_Key: TypeAlias = tuple[int, ...]

DEFAULT_CAPACITY = 2 << 30
_UNREADABLE = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)


class _Miss(LlamaError, KeyError):
    def __init__(self) -> None:
        super().__init__("No state in the cache begins as these tokens do.")


def _closest(keys: Iterable[_Key], tokens: Sequence[int]) -> _Key | None:
    best = max(keys, key=lambda key: common_length(key, tokens), default=())
    return best if common_length(best, tokens) else None


class BaseLlamaCache(ABC):
    """Tokens look up the state that shares the longest beginning with them."""

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY) -> None:
        self.capacity_bytes = arguments.integer("capacity_bytes", capacity_bytes, 0, 2**63)

    @property
    @abstractmethod
    def cache_size(self) -> int:
        """The bytes that it holds."""

    @abstractmethod
    def __getitem__(self, key: Sequence[int]) -> LlamaState: ...

    @abstractmethod
    def __contains__(self, key: Sequence[int]) -> bool: ...

    @abstractmethod
    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None: ...


class LlamaRAMCache(BaseLlamaCache):
    """Past its capacity, it drops the state that was used longest ago."""

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY) -> None:
        super().__init__(capacity_bytes)
        # Threads share it, so each loop goes over a copy.
        self.cache_state: dict[_Key, LlamaState] = {}

    @property
    def cache_size(self) -> int:
        return sum(state.llama_state_size for state in self.cache_state.copy().values())

    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        found = _closest(self.cache_state.copy(), key)
        if found is None or (state := self.cache_state.pop(found, None)) is None:
            raise _Miss
        self.cache_state[found] = state
        return state

    def __contains__(self, key: Sequence[int]) -> bool:
        return _closest(self.cache_state.copy(), key) is not None

    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None:
        self.cache_state.pop(tuple(key), None)
        self.cache_state[tuple(key)] = value
        for oldest in self.cache_state.copy():
            if self.cache_size <= self.capacity_bytes:
                break
            self.cache_state.pop(oldest, None)


class LlamaDiskCache(BaseLlamaCache):
    """A file for each state. None is a pickle, so reading the folder runs no code."""

    def __init__(
        self, cache_dir: str | os.PathLike[str] = ".cache/llama_cache", capacity_bytes: int = DEFAULT_CAPACITY
    ) -> None:
        super().__init__(capacity_bytes)
        self._folder = Path(path_text(cache_dir, "cache_dir")).absolute()
        with explained("write", self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)

    def _sizes(self) -> dict[Path, int]:
        """The file that was used longest ago comes first."""
        found = []
        for path in self._folder.glob("*.llama-state"):
            with suppress(FileNotFoundError):  # another process has dropped it
                status = path.stat()
                found.append((status.st_mtime_ns, path, status.st_size))
        return {path: size for _, path, size in sorted(found)}

    def _find(self, key: Sequence[int]) -> Path | None:
        paths = {}
        for path in self._sizes():
            with suppress(*_UNREADABLE), path.open("rb") as file:
                paths[tuple(np.load(file)["key"].tolist())] = path
        found = _closest(paths, key)
        return None if found is None else paths[found]

    @property
    def cache_size(self) -> int:
        return sum(self._sizes().values())

    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        if path := self._find(key):
            with suppress(*_UNREADABLE), path.open("rb") as file:
                saved = np.load(file)
                tokens, data = saved["tokens"], saved["data"].tobytes()
                with suppress(OSError):  # the folder may be read-only
                    os.utime(path)
                return LlamaState(tokens, saved["scores"], len(tokens), data, len(data), int(saved["seed"]))
        raise _Miss

    def __contains__(self, key: Sequence[int]) -> bool:
        return self._find(key) is not None

    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None:
        ids = arguments.token_array("key", key)
        path = self._folder / f"{hashlib.sha256(ids.data).hexdigest()[:32]}.llama-state"
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez(
                file,
                key=ids,
                tokens=value.input_ids[: value.n_tokens],
                scores=value.scores,
                data=np.frombuffer(value.llama_state, np.uint8),
                seed=value.seed,
            )
        sizes = self._sizes()
        excess = sum(sizes.values()) - self.capacity_bytes
        for oldest, size in sizes.items():
            if excess <= 0:
                break
            with explained("write", oldest):
                oldest.unlink(missing_ok=True)
            excess -= size


LlamaCache = LlamaRAMCache
