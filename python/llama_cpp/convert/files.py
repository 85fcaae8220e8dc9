"""The files of a transformers folder: which ones a conversion reads, and how."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import ModelFileError, ModelNotFoundError
from ..fields import Fields
from ..safe_files import explained

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
BPE_VOCABULARY, BPE_MERGES = "vocab.json", "merges.txt"
WORDPIECES = "vocab.txt"
MODULES, POOLING = "modules.json", "1_Pooling/config.json"  # of sentence-transformers
LOGIT_SCORE_CONFIG, PROMPTS = "1_LogitScore/config.json", "config_sentence_transformers.json"  # likewise
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
MORE_CHAT_TEMPLATES = "additional_chat_templates"  # a folder of NAME.jinja
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # PEFT's
SMALL_FILES = (
    CONFIG,
    WEIGHTS_INDEX,
    GENERATION_CONFIG,
    TOKENIZER,
    SENTENCEPIECE,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    BPE_VOCABULARY,
    BPE_MERGES,
    WORDPIECES,
    MODULES,
    POOLING,
    LOGIT_SCORE_CONFIG,
    PROMPTS,
)
# The largest published tokenizers take about 35 MB.
MAX_SMALL_FILE_BYTES = 100_000_000


def has_weights(names: Collection[str]) -> bool:
    return WEIGHTS in names or WEIGHTS_INDEX in names


def is_small_file(name: str) -> bool:
    """Whether a conversion reads this file, given by its path in the folder, and it holds no weights."""
    return name in SMALL_FILES or (name.startswith(f"{MORE_CHAT_TEMPLATES}/") and name.endswith(".jinja"))


def input_files(folder: Path) -> list[Path]:
    """Every file that a conversion may read."""
    paths = [folder / name for name in SMALL_FILES]
    paths += [*folder.glob("*.safetensors"), *folder.glob(f"{MORE_CHAT_TEMPLATES}/*.jinja")]
    return sorted(path for path in paths if path.exists())


def weight_files(folder: Path) -> list[str]:
    """The names of the safetensors files, which need not be there yet."""
    if (folder / WEIGHTS).exists() or not (folder / WEIGHTS_INDEX).exists():
        return [WEIGHTS]
    index = read_fields(folder / WEIGHTS_INDEX)
    shards = index.checked(
        "weight_map", None, _is_weight_map, "a safetensors file of this folder for each tensor"
    )
    return sorted(set(shards.values()))


def _is_weight_map(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(name, str) and name.endswith(".safetensors") and name.isprintable() and "/" not in name
        for name in value.values()
    )


def require_file(path: Path) -> None:
    if not path.is_file():
        raise ModelNotFoundError(f"The model in '{path.parent}' lacks the file '{path.name}'.")


def refuse_lfs_pointer(start: bytes, path: Path) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"'{path}' is a Git LFS pointer, not the file itself. Run 'git lfs pull'.")


def read_bytes(path: Path) -> bytes:
    require_file(path)
    with explained("read", path):
        if (size := path.stat().st_size) > MAX_SMALL_FILE_BYTES:
            raise ModelFileError(f"'{path}' has {size:,} bytes, but the limit is {MAX_SMALL_FILE_BYTES:,}.")
        content = path.read_bytes()
    refuse_lfs_pointer(content, path)
    return content


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ModelFileError(f"'{path}' is not UTF-8 text: {error}.") from error


def parse_object(content: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{what} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise ModelFileError(f"{what} is not a JSON object.")
    return value


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    return {} if optional and not path.exists() else parse_object(read_bytes(path), f"'{path}'")


def read_fields(path: Path, *, optional: bool = False) -> Fields:
    return Fields(read_object(path, optional=optional), str(path))
