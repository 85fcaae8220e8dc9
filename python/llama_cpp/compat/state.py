"""`LlamaState`. docs/llama-cpp-python.md states its format, which every later release must read."""

import json
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .. import arguments
from ..context.session.origin import check_same, origin_of
from ..errors import ContextFullError, SessionFileError
from ..loaded import Loaded
from ..scheduling.batcher import Batcher
from ..scheduling.prefix_cache import Prefix
from .history import History

VERSION = 1

_MAGIC = b"LCPPSTAT"
_PREAMBLE = struct.Struct("<8sIII")  # the magic, the version, the header's size, a CRC-32 of all that follows


class LlamaState:
    """What `Llama.save_state` gives. `llama_state` has the cache rows, and `scores` the last logits."""

    __module__ = "llama_cpp"  # which pickles name

    def __init__(
        self,
        input_ids: ArrayLike,
        scores: ArrayLike,
        n_tokens: int,
        llama_state: bytes,
        llama_state_size: int,
        seed: int,
    ) -> None:
        self.input_ids = np.asarray(input_ids, np.int32)
        self.scores = np.asarray(scores, np.float32)
        self.n_tokens, self.seed = n_tokens, seed
        self.llama_state, self.llama_state_size = llama_state, llama_state_size

    def __getstate__(self) -> dict[str, Any]:
        """Built-in types alone, so that a pickle does not depend on NumPy's version."""
        return vars(self) | {
            "version": VERSION,
            "input_ids": self.input_ids.tolist(),
            "scores": (self.scores.shape, self.scores.astype("<f4").tobytes()),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update({"seed": 0} | saved)
        if "version" in saved:  # llama-cpp-python's pickles have none, and hold arrays
            _check_version(vars(self).pop("version"))
            shape, scores = saved["scores"]
            self.input_ids = np.array(saved["input_ids"], np.int32)
            self.scores = np.frombuffer(scores, "<f4").astype(np.float32).reshape(shape)


class Restored(NamedTuple):
    history: History
    n_draws: int


def capture(loaded: Loaded, history: History, seed: int, n_draws: int) -> LlamaState:
    """With as many of the tokens' rows as the cache holds."""
    prefix, origin = loaded.scheduler.between_steps(
        lambda batcher: (batcher.read_prefix(history.tokens), _origin(batcher))
    )
    sizes = [(n_tokens, state.size) for n_tokens, state in prefix.states]
    header = json.dumps(
        {"origin": origin, "tokens": prefix.tokens, "n_draws": n_draws, "states": sizes}
    ).encode()
    parts: list[bytes | memoryview] = [
        header,
        prefix.lost.astype("<i4").tobytes(),
        prefix.rows.reshape(-1).data,
        *(state.data for _, state in prefix.states),
    ]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    data = b"".join([_PREAMBLE.pack(_MAGIC, VERSION, len(header), checksum), *parts])
    scores = np.array([] if history.last is None else history.last, np.float32).reshape(-1, loaded.n_vocab)
    return LlamaState(history.tokens, scores, len(history.tokens), data, len(data), seed)


def restore(loaded: Loaded, state: LlamaState) -> Restored:
    """Give the scheduler the state's rows. Of a state of llama-cpp-python, only the tokens are of use."""
    if not isinstance(state, LlamaState):
        raise arguments.wrong_type("state", state, "a LlamaState")
    saved = None
    if state.llama_state[: len(_MAGIC)] == _MAGIC:
        saved = header, prefix = _unpack(state.llama_state)
        check_same("LlamaState", header["origin"], loaded.scheduler.between_steps(_origin))
    tokens = arguments.token_array("input_ids", state.input_ids[: state.n_tokens], loaded.n_vocab).tolist()
    if len(tokens) > (most := loaded.scheduler.limit.n_tokens):
        raise ContextFullError(
            f"The state has {len(tokens)} tokens, but the context holds {most}. Raise n_ctx."
        )
    if saved is None:
        return Restored(History(tokens), 0)
    loaded.scheduler.between_steps(lambda batcher: batcher.write_prefix(prefix))
    has_logits = tokens == prefix.tokens and state.scores.shape == (1, loaded.n_vocab)
    return Restored(History(tokens, state.scores[0].copy() if has_logits else None), header["n_draws"])


def _origin(batcher: Batcher) -> dict[str, Any]:
    return origin_of(batcher.plan, tuple(batcher.plan.network.adapters))


def _check_version(version: int) -> None:
    if version > VERSION:
        raise SessionFileError(
            f"The state is of version {version}, and this release reads up to {VERSION}. "
            "Upgrade llama-cpp-native."
        )


def _unpack(data: bytes) -> tuple[dict[str, Any], Prefix]:
    damaged = SessionFileError("The state is damaged: its checksum does not match. Save it again.")
    if len(data) < _PREAMBLE.size:
        raise damaged
    _, version, n_header_bytes, checksum = _PREAMBLE.unpack_from(data)
    _check_version(version)
    body = memoryview(data)[_PREAMBLE.size :]
    if zlib.crc32(body) != checksum or n_header_bytes > len(body):
        raise damaged
    try:
        header = json.loads(bytes(body[:n_header_bytes]))
    except ValueError:
        raise damaged from None
    lost, rows = np.split(np.frombuffer(body[n_header_bytes:], np.uint8), [4 * len(header["tokens"])])
    states = []
    for n_tokens, n_bytes in reversed(header.get("states", [])):
        rows, state = np.split(rows, [len(rows) - n_bytes])
        states.append((n_tokens, state))
    return header, Prefix(header["tokens"], rows, lost.view("<i4").astype(np.int32), states)
