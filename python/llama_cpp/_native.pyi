"""The extension module. It is private: the classes in this package wrap it."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]
_Work: TypeAlias = tuple[float, float, float]  # bytes read, int8 multiply-adds, float multiply-adds

GGML_VERSION: str
MAX_THREADS: int

# The machine

def supported_isas() -> list[str]:
    """The CPU paths that this machine can run, slowest first."""

def default_thread_count() -> int:
    """The least of physical cores, affinity mask and cgroup quota."""

def memory_limit() -> int:
    """Bytes of physical memory, or the cgroup's limit if that is less."""

def cpu_name() -> str: ...

# Formats

def supported_types() -> list[int]: ...
def type_name(type: int) -> str: ...
def quantize(values: _Floats, type: int) -> NDArray[np.uint8]:
    """Encode along the last axis, to F32, F16, BF16, Q8_0 or Q4_0."""

def dequantize(blocks: NDArray[np.uint8], type: int) -> _Floats: ...

class File:
    """A GGUF file, or all parts of a split one."""

    def __init__(self, path: bytes, use_mmap: bool) -> None: ...
    @property
    def version(self) -> int: ...
    @property
    def n_parts(self) -> int: ...
    def keys(self) -> list[str]: ...
    def value(self, index: int) -> Any:
        """A scalar, a list of `str`, or an array of numbers. Bad UTF-8 is kept as surrogates."""

    def length(self, index: int) -> int | None:
        """The number of items of an array, without reading them; `None` for a scalar."""

    def tensors(self) -> list[tuple[str, int, tuple[int, ...], int]]:
        """Each tensor's name, type, shape and size in bytes."""

    def value_type(self, index: int) -> int:
        """GGUF's number for a key's type."""

    def stored_items(self, index: int) -> tuple[int, bytes]:
        """GGUF's number for the type of a key's items, and the items as the file holds them."""

    def tensor_bytes(self, index: int) -> NDArray[np.uint8]:
        """A flat, read-only view, which keeps the file alive."""

    def tensor_place(self, index: int) -> tuple[int, int]:
        """The part that holds a tensor, and the offset of its bytes there."""

    def part_paths(self) -> list[bytes]: ...

# Graphs

class Backend:
    """The CPU. `isa` caps its path; with `repack`, matrices are copied into the kernels' layout."""

    def __init__(self, isa: str | None = None, repack: bool = True) -> None: ...
    @property
    def name(self) -> str:
        """Such as "cpu (avx2)"."""

    def measure(self, n_threads: int) -> _Work:
        """The most that it can do in a second. A figure that it cannot measure is 0."""

    def assign(self, file: File) -> list[Weight]:
        """Every tensor of the file, in its order. `Graph.load_weights` does the loading."""

class Weight: ...

class Graph:
    """Tensors are numbers. Shapes are in NumPy order, with -1 for the token count."""

    def __init__(self) -> None: ...
    def shape(self, x: int) -> tuple[int, ...]: ...
    def load_weights(self, n_threads: int) -> None: ...
    def tokens(self) -> int: ...
    def positions(self) -> int: ...
    def weight(self, weight: Weight) -> int: ...
    def get_rows(self, table: int, rows: int) -> int: ...
    def reshape(self, x: int, shape: Sequence[int]) -> int: ...
    def add(self, a: int, b: int) -> int: ...
    def mul(self, a: int, b: int) -> int: ...
    def silu(self, x: int) -> int: ...
    def rms_norm(self, x: int, eps: float) -> int: ...
    def mul_mat(self, weight: int, x: int) -> int: ...
    def rope(
        self, x: int, positions: int, factors: int | None, n_dims: int, base: float, scale: float
    ) -> int: ...
    def attention(self, q: int, k: int, v: int, scale: float) -> int: ...

class Context:
    """A plan and its KV cache. One call at a time: a second one raises `EngineError`."""

    def __init__(
        self,
        graph: Graph,
        output: int,
        backends: Sequence[Backend],
        *,
        n_ubatch: int,
        n_threads: int,
        n_threads_batch: int,
        type_k: int,
        type_v: int,
    ) -> None: ...
    @property
    def bytes_per_token(self) -> int:
        """What one position takes in the cache."""

    @property
    def token_count(self) -> int:
        """Positions in the cache; one that sequences share counts once."""

    @property
    def page_count(self) -> int: ...
    def set_limits(self, n_ctx: int, n_per_sequence: int, n_bytes: int) -> None:
        """Bound `token_count`, each sequence's length, and the bytes of all pages."""

    def decode(
        self,
        tokens: _Ints,
        positions: _Ints,
        seq_counts: _Ints,
        seq_ids: _Ints,
        wanted: NDArray[np.bool_],
        rewind: bool = False,
    ) -> _Floats:
        """Return a new `(n_wanted, n_vocab)` array, in the batch's order.

        Token i belongs to the next `seq_counts[i]` entries of `seq_ids`. Each sequence's positions must
        rise past what it holds. With `rewind`, the first token's sequence first drops what it holds from
        that token's position on. The GIL is released, Ctrl-C is heard, and any failure leaves the cache
        as it was.
        """

    def start_profile(self) -> None: ...
    def profile(self) -> tuple[_Work, list[tuple[str, float]]]:
        """Since `start_profile`: the work that was needed, and each phase's name and seconds."""

    def clear(self) -> None: ...
    def seq_rm(self, seq_id: int, p0: int, p1: int) -> None:
        """Drop positions in [p0, p1). A negative id is every sequence, and a negative bound is open."""

    def seq_share(self, source: int, target: int, n_rows: int) -> None:
        """Make `target` the first `n_rows` of `source`. Pages are shared and copied on write."""

    def seq_length(self, seq_id: int) -> int: ...
    def seq_pos_max(self, seq_id: int) -> int:
        """-1 for an empty sequence."""

# Sampling

class Sampler:
    """Penalties, top-k, top-p, min-p and temperature, in that order, and then one draw."""

    def __init__(
        self,
        *,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        repeat_penalty: float,
        frequency_penalty: float,
        presence_penalty: float,
        seed: int,
    ) -> None: ...
    def sample(self, logits: _Floats, recent: Sequence[int], index: int) -> int:
        """The draw depends only on the seed and on `index`. The penalties fall on `recent`."""

    def distribution(self, logits: _Floats, recent: Sequence[int]) -> tuple[_Ints, _Floats]:
        """The tokens that `sample` draws from, and their probabilities."""

# Text

class SentencePiece:
    """The merge loop of a SentencePiece BPE vocabulary."""

    def __init__(self, pieces: Sequence[bytes], scores: _Floats, byte_ids: Sequence[int]) -> None: ...
    def encode(self, text: bytes) -> list[int]: ...
