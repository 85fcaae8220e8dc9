"""Conversion from a folder of safetensors to GGUF. The work is imported only when there is some to do."""

from pathlib import Path

from ..constants import LLAMA_POOLING_TYPE_RANK
from ..errors import FileAccessError
from ..quantizing.file_types import check_type
from ..safe_files import check_output, explained

DEFAULT_TYPE = "Q8_0"
# Raise this when the same folder would give another file, so that cached conversions are made again.
VERSION = 2


def convert(folder: Path, output: Path, type_name: str, *, progress: bool, name: str | None = None) -> None:
    """Write the model in `folder` to `output`. `name`, by default the folder's, is what it is called."""
    from .checkpoint import Checkpoint
    from .files import input_files
    from .generation import sampling_keys
    from .modules import pooling_keys
    from .vocabulary import vocabulary_keys
    from .writer import write_gguf

    type_name, target = check_type(type_name), check_output(output)
    with explained("read", folder):
        if target in {path.resolve() for path in input_files(folder)}:
            raise FileAccessError(f"Cannot write '{output}': it is one of the model's own files.")
        checkpoint = Checkpoint(folder)
        is_reranker = checkpoint.keys.get("pooling_type") == LLAMA_POOLING_TYPE_RANK
        checkpoint.keys |= pooling_keys(folder, is_reranker=is_reranker)
        needs_prompt = is_reranker and checkpoint.architecture.is_causal
        keys = vocabulary_keys(folder, checkpoint.config, checkpoint.n_vocab, rerank_prompt=needs_prompt)
        keys |= sampling_keys(folder)
        if is_reranker and keys["tokenizer.ggml.model"] == "bert":
            keys["tokenizer.ggml.add_sep_token"] = False  # or llama.cpp puts two between a pair's texts
        if n_types := checkpoint.keys.pop("token_type_count", None):  # GGUF has it among the tokenizer's keys
            keys["tokenizer.ggml.token_type_count"] = n_types
    write_gguf(target, checkpoint, keys, type_name, name or folder.resolve().name, progress=progress)
