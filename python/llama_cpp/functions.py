"""The module functions of llama_cpp.rb."""

import os
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from . import _native, arguments, gpus, sources
from .arguments import FLOAT_TINY, INT32_MAX, integer, number
from .backends import open_backend
from .candidates import TokenDataArray
from .context import Context
from .errors import ArgumentError, ContextFullError
from .quantizing import ModelQuantizeParams
from .safe_files import output_file, path_text

_N_SPARE = 4  # positions that neither the prompt nor n_keep may take


def generate(
    context: Context,
    prompt: str,
    n_predict: int = 128,
    n_keep: int = 10,
    n_batch: int = 512,
    repeat_last_n: int = 64,
    repeat_penalty: float = 1.1,
    frequency: float = 0.0,
    presence: float = 0.0,
    top_k: int = 40,
    top_p: float = 0.95,
    tfs_z: float = 1.0,
    typical_p: float = 1.0,
    temperature: float = 0.8,
) -> str:
    """Continue the prompt in the context's sequence 0, and return the new text without space around it.

    A full context keeps its first `n_keep` tokens and the later half of the others, and goes on.
    """
    if not isinstance(context, Context):
        raise arguments.wrong_type("context", context, "a Context")
    # Less than `context.n_ctx` where that is meant for several sequences, or passes a sliding window.
    n_ctx, advice = context._open_plan().limit
    model = context.model
    # All is checked before the cache is touched, and under the names that the caller used.
    n_predict = integer("n_predict", n_predict, -1)
    n_keep = min(integer("n_keep", n_keep), n_ctx - _N_SPARE)
    n_batch = integer("n_batch", n_batch, 1)
    n_recent = n_ctx if integer("repeat_last_n", repeat_last_n, -1) < 0 else min(repeat_last_n, n_ctx)
    number("repeat_penalty", repeat_penalty, FLOAT_TINY)
    number("frequency", frequency)
    number("presence", presence)
    integer("top_k", top_k, -INT32_MAX)
    number("top_p", top_p, 0)
    number("tfs_z", tfs_z, 0)
    number("typical_p", typical_p, 0)
    number("temperature", temperature, 0)

    tokens = model.tokenize(" " + arguments.text("prompt", prompt), add_bos=model.add_bos_token)
    n_prompt = len(tokens)
    if not n_prompt:
        raise ArgumentError("The prompt has no tokens, so there is nothing to continue.")
    if n_prompt > n_ctx - _N_SPARE:
        raise ContextFullError(
            f"The prompt has {n_prompt} tokens, but a context of {n_ctx} takes at most "
            f"{max(n_ctx - _N_SPARE, 0)}. {advice}"
        )

    n_past, unread = 0, tokens[:]
    while len(tokens) - n_prompt != n_predict:
        if n_past == n_ctx:
            n_past, unread = n_keep, tokens[-((n_ctx - n_keep) // 2 + 1) :]
        for start in range(0, len(unread), n_batch):
            context.eval(unread[start : start + n_batch], n_past + start)
        n_past += len(unread)

        candidates = TokenDataArray.from_logits(context.logits_ith(-1))
        recent = tokens[max(len(tokens) - n_recent, 0) :]
        context.sample_repetition_penalties(candidates, recent, repeat_penalty, frequency, presence)
        context.sample_top_k(candidates, top_k)
        context.sample_tail_free(candidates, tfs_z)
        context.sample_typical(candidates, typical_p)
        context.sample_top_p(candidates, top_p)
        context.sample_temp(candidates, temperature)
        token = context.sample_token(candidates)
        if model.token_is_eog(token):
            break
        tokens.append(token)
        unread = [token]
    return model.detokenize(tokens[n_prompt:]).strip()


def model_quantize(
    input_path: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    params: ModelQuantizeParams | None = None,
    *,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Write the GGUF `input_path` to `output_path` in the type `params.ftype`.

    `progress(done, total)` is called on this thread with bytes of tensors. If it raises, nothing is written.
    """
    from .quantizing.files import quantize_file

    if not isinstance(params, ModelQuantizeParams | None):
        raise arguments.wrong_type("params", params, "a ModelQuantizeParams")
    if progress is not None and not callable(progress):
        raise arguments.wrong_type("progress", progress, "a function of the bytes done and the bytes in all")
    source = sources.local_gguf(Path(path_text(input_path, "input_path")))
    output = output_file(output_path, "output_path")
    quantize_file(source, output, replace(params) if params else ModelQuantizeParams(), progress)


def backend_init() -> None:
    """Check that the engine can start. No program has to call this, as each model starts its own."""
    open_backend()


init_backend = backend_init


def backend_free() -> None:
    """Does nothing: all that the engine holds belongs to a model or a context, and goes with it."""


def numa_init(strategy: int) -> None:
    """Warns for any of ggml's strategies but 0, as the engine leaves placement to the system."""
    if integer("strategy", strategy, 0, 4):
        message = "numa_init has no effect. To place threads and memory, start Python under numactl."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def print_system_info() -> str:
    """One line about this machine. As in the gem, it is returned and not printed."""
    facts = {
        "CPU": _native.cpu_name(),
        "PATHS": ", ".join(_native.supported_isas()),
        "BACKEND": open_backend().name,
        "THREADS": _native.default_thread_count(),
        "GPU": int(supports_gpu_offload()),
    }
    return " | ".join(f"{name} = {value}" for name, value in facts.items())


def time_us() -> int:
    """Microseconds on the clock of `Timings`, which never goes back."""
    return time.perf_counter_ns() // 1000


def max_devices() -> int:
    """How many devices can share a model: the GPUs, or else the CPU alone."""
    return max(gpus.count(), 1)


def supports_mmap() -> bool:
    return True


def supports_mlock() -> bool:
    return True


def supports_gpu_offload() -> bool:
    """Whether a GPU is there that this build can use."""
    return any(gpus.usable())
