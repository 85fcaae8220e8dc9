"""Reads what sentence-transformers does after the network: its list of modules, and how it pools."""

import json
from pathlib import Path

from .. import constants
from ..errors import ModelFileError, UnsupportedError
from ..fields import Fields
from .files import MODULES, POOLING, read_fields, read_text

LOGIT_SCORE = "LogitScore"  # makes a reranker of a language model
# By `pooling_mode`, with the flag that older versions set.
_KINDS = {
    "mean": ("mean_tokens", constants.LLAMA_POOLING_TYPE_MEAN),
    "cls": ("cls_token", constants.LLAMA_POOLING_TYPE_CLS),
    "lasttoken": ("lasttoken", constants.LLAMA_POOLING_TYPE_LAST),
}


def module_kinds(folder: Path) -> list[str]:
    path = folder / MODULES
    if not path.exists():
        return []
    try:
        listed = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"'{path}' is not valid JSON: {error}.") from error
    modules = Fields({"modules": listed}, str(path)).sections("modules")
    return [module.text("type").rpartition(".")[2] for module in modules]


def pooling_keys(folder: Path, *, is_reranker: bool) -> dict[str, int]:
    """A reranker's head has been converted with its network, and decides the pooling."""
    keys = {}
    for kind in module_kinds(folder):
        if kind == "Pooling" and not is_reranker:
            keys["pooling_type"] = _pooling_type(read_fields(folder / POOLING))
        elif kind not in ("Transformer", LOGIT_SCORE if is_reranker else "Normalize"):
            raise UnsupportedError(
                f"'{folder / MODULES}' has a {kind[:80]} module, which cannot be converted. Results would be "
                "wrong without it. To convert the network alone, remove that file."
            )
    return keys


def _pooling_type(config: Fields) -> int:
    flagged = [
        key.removeprefix("pooling_mode_")
        for key in config
        if key.startswith("pooling_mode_") and config.get(key)
    ]
    stated = config.get("pooling_mode") or flagged or "mean"
    for name, (flag, kind) in _KINDS.items():
        if stated in (name, [name], [flag]):
            return int(kind)
    raise UnsupportedError(
        f"'{config.origin}' pools by {stated!r:.80}. The known kinds are: {', '.join(_KINDS)}."
    )
