"""Describe a model, without loading its weights."""

import argparse
from collections import Counter

import numpy as np

from .. import _native, description, sources
from ..gguf_file import CHAT_TEMPLATE_KEY, GGUFFile, Metadata, has_small_super_blocks
from ..hyperparams import MAX_LAYERS
from . import options
from .output import print_table, size_text

# Each label's key; {} is the architecture.
_FACTS = {
    "name": "general.name",
    "context length": "{}.context_length",
    "layers": "{}.block_count",
    "embedding length": "{}.embedding_length",
    "heads": "{}.attention.head_count",
    "key-value heads": "{}.attention.head_count_kv",
    "sliding window": "{}.attention.sliding_window",
    "experts": "{}.expert_count",
    "experts used": "{}.expert_used_count",
    "tokenizer": "tokenizer.ggml.model",
    "pre-tokenizer": "tokenizer.ggml.pre",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--metadata", action="store_true", help="also list every key")
    parser.add_argument("--tensors", action="store_true", help="also list every tensor")


def run(args: argparse.Namespace) -> None:
    file = GGUFFile(sources.resolve(args.source, **options.source_options(args)))
    print_table(_summary(file))
    if args.metadata:
        print()
        print_table((key, file.metadata.summary(key)) for key in file.metadata)
    if args.tensors and file.tensors:
        print()
        print_table(
            (name, f"{_native.type_name(tensor.type).upper():<7}  {tensor.shape}")
            for name, tensor in file.tensors.items()
        )


def _fact(metadata: Metadata, key: str) -> object:
    """A size that is given for each layer reads as "4 in 5 layers, 1 in 1 layer"."""
    if (length := metadata.length(key)) is None:
        return metadata[key]
    if not 0 < length <= MAX_LAYERS or not isinstance(sizes := metadata[key], np.ndarray):
        return metadata.summary(key)
    counts = Counter(sizes.tolist()).most_common()
    return ", ".join(f"{size} in {n} layer{'s' * (n > 1)}" for size, n in counts)


def _summary(file: GGUFFile) -> list[tuple[str, object]]:
    metadata = file.metadata
    architecture = description.architecture_name(file)
    parts = f", in {file.native.n_parts} parts" if file.native.n_parts > 1 else ""
    rows: list[tuple[str, object]] = [
        ("file", f"{file.path} (GGUF version {file.native.version}{parts})"),
        ("model", description.describe(file)),
        ("architecture", architecture),
    ]
    for label, pattern in _FACTS.items():
        if (key := pattern.format(architecture)) in metadata:
            rows.append((label, _fact(metadata, key)))
    if "tokenizer.ggml.tokens" in metadata:
        rows.append(("vocabulary", metadata.length("tokenizer.ggml.tokens")))
    if any(has_small_super_blocks(tensor.type) for tensor in file.tensors.values()):
        rows.append(("super-blocks", "64 weights (QK_K=64)"))
    types = ", ".join(f"{name} {size_text(n_bytes)}" for name, n_bytes in description.bytes_by_type(file))
    return [
        *rows,
        ("chat template", "yes" if CHAT_TEMPLATE_KEY in metadata else "no"),
        ("parameters", f"{file.n_params:,}"),
        ("tensors", len(file.tensors)),
        ("size", size_text(file.n_bytes) + (f" ({types})" if types else "")),
    ]
