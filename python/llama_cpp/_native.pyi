"""The extension module. It is private: the classes in this package wrap it."""

from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]
_Work: TypeAlias = tuple[float, float, float]  # bytes read, int8 multiply-adds, float multiply-adds

GGML_VERSION: str
MAX_RUN_TOKENS: int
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
def block_size(type: int) -> tuple[int, int]:
    """The weights and the bytes of one block."""

def quantize(
    values: _Floats, type: int, importance: _Floats | None = None, *, always_search: bool = False
) -> NDArray[np.uint8]:
    """Encode along the last axis. `importance` says how much each column's squared error counts.

    With neither keyword, Q4_0 and Q8_0 are rounded plainly, to the gguf package's bytes.
    """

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

    def __init__(self, isa: str | None = None, repack: bool = True, recode_bytes: int = 0) -> None: ...
    @staticmethod
    def cuda(gpus: Sequence[int], shares: Sequence[float], cublas: str | None) -> Backend:
        """With several GPUs, each has its share of every matrix's rows. `cublas` is "" for none."""

    @staticmethod
    def metal() -> Backend: ...
    @property
    def name(self) -> str:
        """Such as "cpu (avx2)"."""

    @property
    def refusals(self) -> list[str]:
        """Why it has left ops to the CPU so far."""

    def measure(self, n_threads: int) -> _Work:
        """The most that it can do in a second. A figure that it cannot measure is 0."""

    def adopt(self, name: str, rows: NDArray[Any], type: int = 0) -> Weight:
        """A copy of a dense array, whose rows hold the bytes of the weight's rows."""

class Weight:
    @property
    def backend(self) -> Backend: ...
    @property
    def has_moved(self) -> bool:
        """To the CPU, since its back end cannot run an op that uses it."""

def assign(file: File, backends: Sequence[Backend]) -> list[Weight]:
    """Every tensor of the file, in its order, each to its back end. `Graph.load_weights` does the loading."""

def row_bytes(type: int, n_values: int) -> int: ...
def cuda_count() -> int:
    """Raises, with the reason, if CUDA cannot be used."""

def cuda_describe(index: int) -> tuple[str, int, int, int]:
    """The fields of `gpus.Gpu` after its number. Raises, with the reason, if it cannot be used."""

def metal_describe() -> tuple[str, int, int, int]:
    """The same for the Apple GPU."""

class Graph:
    """Tensors are numbers. Shapes are in NumPy order, with -1 for the token count."""

    def __init__(self) -> None: ...
    def shape(self, x: int) -> tuple[int, ...]: ...
    def load_weights(self, n_threads: int, fallback: Backend | None = None) -> None: ...
    def lock_weights(self) -> None:
        """Keep them from being paged out. They must be loaded."""

    def tokens(self) -> int: ...
    def embeddings(self, width: int) -> int: ...
    def positions(self) -> int: ...
    def weight(self, weight: Weight) -> int: ...
    def type(self, x: int) -> int: ...
    def input(self, type: int, shape: Sequence[int]) -> int: ...
    def reshape(self, x: int, shape: Sequence[int]) -> int: ...
    def repeat(self, x: int, shape: Sequence[int]) -> int: ...
    def view(self, x: int, dim: int, first: int, count: int, step: int) -> int:
        """Here, in `permute` and in `im2col`, dimensions count from the innermost."""

    def permute(self, x: int, four_dims: Sequence[int]) -> int: ...
    def im2col(
        self,
        x: int,
        n_dims: int,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        type: int,
    ) -> int: ...
    def cpy(self, x: int, type: int) -> int: ...
    def get_rows(self, table: int, rows: int) -> int: ...
    def add(self, a: int, b: int) -> int: ...
    def mul(self, a: int, b: int) -> int: ...
    def div(self, a: int, b: int) -> int: ...
    def scale(self, x: int, factor: float, offset: float) -> int: ...
    def clamp(self, x: int, least: float, most: float) -> int: ...
    def sqr(self, x: int) -> int: ...
    def tanh(self, x: int) -> int: ...
    def sigmoid(self, x: int) -> int: ...
    def relu(self, x: int) -> int: ...
    def gelu(self, x: int) -> int: ...
    def gelu_quick(self, x: int) -> int: ...
    def gelu_erf(self, x: int) -> int: ...
    def silu(self, x: int) -> int: ...
    def sum_rows(self, x: int) -> int: ...
    def soft_max(self, x: int) -> int: ...
    def norm(self, x: int, eps: float) -> int: ...
    def rms_norm(self, x: int, eps: float) -> int: ...
    def top_k(self, x: int, k: int) -> int: ...
    def causal_mask(self, x: int, n_past: int) -> int: ...
    def alibi(self, x: int, max_bias: float) -> int: ...
    def mul_mat(self, matrix: int, x: int) -> int: ...
    def mul_mat_id(self, matrices: int, x: int, ids: int) -> int: ...
    def rope(
        self,
        x: int,
        positions: int,
        factors: _Floats | None,
        n_dims: int,
        base: float,
        scale: float,
        gain: float,
        pairs_halves: bool = False,
    ) -> int: ...
    def attention(
        self,
        q: int,
        k: int,
        v: int,
        scale: float,
        sees_ahead: bool,
        window: int = 0,
        max_bias: float = 0.0,
        soft_cap: float = 0.0,
        sinks: _Floats | None = None,
    ) -> int: ...
    def gated_delta(
        self,
        x: int,
        steps: int,
        strengths: int,
        taps: _Floats,
        rates: _Floats,
        n_key_heads: int,
        key_size: int,
        eps: float,
        /,
    ) -> int: ...

class Program:
    """A graph of fixed shapes, planned for one output. Its weights must be loaded."""

    def __init__(self, graph: Graph, output: int, backends: Sequence[Backend], n_threads: int) -> None: ...
    def run(self, inputs: Sequence[bytes | None]) -> NDArray[Any]:
        """The inputs are in the order in which the graph got them."""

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
        attends_on_last: bool = False,
    ) -> None: ...
    @property
    def bytes_per_token(self) -> int:
        """What one position takes in the cache."""

    @property
    def token_count(self) -> int:
        """Positions in the cache; one that sequences share counts once."""

    @property
    def page_count(self) -> int: ...
    @property
    def output_width(self) -> int: ...
    def plan_again(self, graph: Graph, output: int) -> None:
        """Run another graph over the same cache. Its attention ops must be alike."""

    def set_limits(self, n_ctx: int, n_per_sequence: int, n_bytes: int) -> None:
        """Bound `token_count`, each sequence's length, and the bytes of all pages."""

    def decode(
        self,
        inputs: _Ints | _Floats,
        positions: _Ints,
        seq_counts: _Ints,
        seq_ids: _Ints,
        wanted: NDArray[np.bool_],
        rewind: bool = False,
        kept: Sequence[int] = (),
    ) -> _Floats:
        """Return a new `(n_wanted, output_width)` array, in the batch's order.

        The inputs are token ids, or a row of floats for each token if the graph reads embeddings.

        Token i belongs to the next `seq_counts[i]` entries of `seq_ids`. Each sequence's positions must
        rise past what it holds. With `rewind`, the first token's sequence first drops what it holds from
        that token's position on. The GIL is released, Ctrl-C is heard, and any failure leaves the cache
        as it was.

        Recurrent layers also keep their state after each token whose `kept` is 1, until the sequence's next
        decode, or 2, as a checkpoint. Without `kept`, a prompt's end is a checkpoint.
        """

    def start_profile(self) -> None: ...
    def profile(self) -> tuple[_Work, list[tuple[str, float]]]:
        """Since `start_profile`: the work that was needed, and each phase's name and seconds."""

    def clear(self) -> None: ...
    def seq_rm(self, seq_id: int, p0: int, p1: int) -> None:
        """Drop positions in [p0, p1). A negative id is every sequence, and a negative bound is open."""

    def seq_share(self, source: int, target: int, n_rows: int, first_row: int = 0, n_kept: int = 0) -> None:
        """`target` keeps `n_kept` rows, and then gets those of `source`. Pages are copied on write."""

    def seq_cp(self, source: int, target: int, p0: int, p1: int) -> None:
        """Merge positions in [p0, p1) into `target`."""

    def seq_move(self, seq_id: int, p0: int, p1: int, divisor: int, delta: int) -> None:
        """Each p in [p0, p1) becomes `p // divisor + delta`, or is dropped if that is negative."""

    @property
    def has_windows(self) -> bool: ...
    def seq_marks(self, seq_id: int) -> tuple[_Ints, _Ints]:
        """For each row, the token that gives it again or -1, and a bit for each group that has freed it."""

    def set_tokens(self, seq_id: int, tokens: Sequence[int]) -> None:
        """Rows past them cannot be computed again."""

    @property
    def state_bytes(self) -> int:
        """What recurrent layers keep of a sequence at one row; 0 if there are none."""

    @property
    def state_count(self) -> int: ...
    def resumable(self, seq_id: int, n_rows: int) -> int:
        """The most rows, up to `n_rows`, that a token can follow with no state computed again."""

    def seq_states(self, seq_id: int) -> list[tuple[int, bool]]:
        """The rows before each state, and whether it is a checkpoint."""

    def state_id(self, seq_id: int, n_rows: int) -> int:
        """The same in all the sequences that share it."""

    def copy_state(
        self, source: int, source_rows: int, seq_id: int, n_rows: int, is_checkpoint: bool
    ) -> None: ...
    def catch_up(self, seq_id: int) -> None:
        """Replay now what the sequence's next token would need."""

    def read_state(self, seq_id: int, n_rows: int) -> NDArray[np.uint8]: ...
    def restore_state(
        self, seq_id: int, n_rows: int, is_checkpoint: bool, state: NDArray[np.uint8]
    ) -> None: ...
    def seq_ids(self) -> list[int]: ...
    def seq_rows(self, seq_id: int) -> tuple[_Ints, _Ints]:
        """Each row's position, and a number that it has in all the sequences that share it."""

    def read_rows(self, seq_id: int, first: int, n_rows: int) -> NDArray[np.uint8]:
        """`(n_rows, bytes_per_token)`: for each group of layers, the keys and then the values."""

    def restore_rows(
        self, seq_id: int, positions: _Ints, rows: NDArray[np.uint8], lost: Sequence[int] = ()
    ) -> None:
        """Append what `read_rows` gave. `lost` is as `seq_marks` has it."""

    def seq_length(self, seq_id: int) -> int: ...
    def seq_pos_max(self, seq_id: int) -> int:
        """-1 for an empty sequence."""

# Sampling

class Sampler:
    """The chain of steps that generation uses, and then one draw."""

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
        tfs_z: float = 1.0,
        typical_p: float = 1.0,
        dynatemp_range: float = 0.0,
        dynatemp_exponent: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        logit_bias: Sequence[tuple[int, float]] = (),
    ) -> None: ...
    def sample(
        self, logits: _Floats, recent: Sequence[int], index: int, allowed: NDArray[np.uint32] | None = None
    ) -> int:
        """The draw depends only on the seed and on `index`, and a step may be repeated.

        The penalties fall on `recent`. `allowed` is a grammar's bitmask.
        """

    def distribution(
        self,
        logits: _Floats,
        recent: Sequence[int],
        index: int = 0,
        allowed: NDArray[np.uint32] | None = None,
    ) -> tuple[_Ints, _Floats]:
        """The tokens that `sample` draws from, and their probabilities."""

class Candidates:
    """Tokens, and the single steps that change them in place. Each `chance` is from `uniform`."""

    @overload
    def __init__(self, logits: _Floats, /) -> None: ...
    @overload
    def __init__(self, ids: _Ints, logits: _Floats, probs: _Floats, sorted: bool, /) -> None: ...
    def __len__(self) -> int: ...
    @property
    def sorted(self) -> bool: ...
    def ids(self) -> _Ints: ...
    def logits(self) -> _Floats: ...
    def probs(self) -> _Floats: ...
    def mask(self, allowed: NDArray[np.uint32], /) -> None: ...
    def penalize(
        self, recent: Sequence[int], repeat: float, frequency: float, presence: float, /
    ) -> None: ...
    def softmax(self) -> None: ...
    def top_k(self, k: int, /) -> None: ...
    def top_p(self, p: float, min_keep: int, /) -> None: ...
    def min_p(self, p: float, min_keep: int, /) -> None: ...
    def tail_free(self, z: float, min_keep: int, /) -> None: ...
    def typical(self, p: float, min_keep: int, /) -> None: ...
    def temperature(self, temperature: float, /) -> None: ...
    def dynamic_temperature(self, least: float, most: float, exponent: float, /) -> None: ...
    def greedy(self) -> int: ...
    def draw(self, chance: float, /) -> int: ...
    def mirostat(
        self, chance: float, tau: float, eta: float, mu: float, m: int, n_vocab: int, /
    ) -> tuple[int, float]: ...
    def mirostat_v2(self, chance: float, tau: float, eta: float, mu: float, /) -> tuple[int, float]: ...

def uniform(seed: int, index: int, /) -> float:
    """Number `index` of the stream `seed`, in [0, 1)."""

def token_logprobs(logits: _Floats, token: int, k: int, /) -> tuple[float, list[tuple[int, float]]]: ...
def log_softmax_at(rows: _Floats, tokens: _Ints, /) -> NDArray[np.float64]: ...
def guided_logits(logits: _Floats, guidance: _Floats, scale: float, /) -> _Floats: ...

# Text

class SentencePiece:
    """The merge loop of a SentencePiece BPE vocabulary."""

    def __init__(self, pieces: Sequence[bytes], scores: _Floats, byte_ids: Sequence[int]) -> None: ...
    def encode(self, text: bytes) -> list[int]: ...
