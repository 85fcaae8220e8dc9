"""From the keywords of `Llama` to a `Model`."""

import os
import warnings
from dataclasses import fields
from typing import Any

from .. import arguments
from ..errors import ModelNotFoundError, UnsupportedError
from ..model import Model
from ..params import ContextParams, ModelParams
from ..scheduling.speculation import DEFAULT_DRAFT, MAX_DRAFT

# `n_batch` is only a hint, as langchain's 8 would make prompts slow. `Llama` itself serves the other two.
_FIELDS = {field.name for kind in (ModelParams, ContextParams) for field in fields(kind)}
_FIELDS -= {"n_batch", "seed", "logits_all"}
_OWN = ["chat_format", "draft_model", "embedding", "last_n_tokens_size", "lora_path", "lora_scale"]
_OWN += ["n_batch", "seed", "logits_all"]
# None of these changes a result.
_IGNORED = "device f16_kv flash_attn lora_base low_vram mul_mat_q n_gqa n_parts no_perf numa op_offload"
_IGNORED += " swa_full verbose"
_REFUSED = {
    "chat_handler": "Images are not read. For a template of your own, pass its Jinja text as chat_format.",
    "tokenizer": "Leave it out: the file's own tokenizer is used.",
    "spm_infill": "Leave it out, or put the tokens of the gap in that order yourself.",
}
# langchain passes these whatever the model.
_BLIND_ROPE = {"rope_freq_base": 10000.0, "rope_freq_scale": 1.0}


class NoSuchModelError(ModelNotFoundError, ValueError):
    """Programs for llama-cpp-python catch `ValueError`."""


def open_model(path: str | os.PathLike[str], keywords: dict[str, Any]) -> Model:
    known = [*_FIELDS, *_OWN, *_IGNORED.split(), *_REFUSED]
    for name, value in keywords.items():
        if name in _REFUSED and value:
            raise UnsupportedError(f"{name} is not supported. {_REFUSED[name]}")
        if name not in known:  # llama-cpp-python takes any keyword
            _warn(f"{arguments.unknown_name(name, 'Llama', sorted(known))} It is ignored.")
    settings = {name: value for name, value in keywords.items() if name in _FIELDS and value is not None}
    for name in ("n_threads", "n_threads_batch"):
        if settings.get(name) in (0, -1):
            del settings[name]
    draft = keywords.get("draft_model")
    n_draft = min(getattr(draft, "num_pred_tokens", DEFAULT_DRAFT), MAX_DRAFT)
    if isinstance(inner := getattr(draft, "model", None), Model) and hasattr(draft, "create_completion"):
        draft = inner
    try:
        model = Model(path, draft=draft, n_draft=n_draft, **settings)
    except ModelNotFoundError as error:
        raise NoSuchModelError(str(error)) from None
    if keywords.get("lora_path"):
        model.apply_lora_from_file(keywords["lora_path"], keywords["lora_scale"])
    if (network := model._loaded().network) and model.rope_type >= 0:
        rope = network.hyperparams.rope
        for (name, blind), own in zip(_BLIND_ROPE.items(), (rope.base, rope.scale), strict=True):
            if settings.get(name) == blind != own:
                _warn(
                    f"{name}={blind:g} replaces the model's own {own:g}, which makes its text worse. "
                    f"langchain passes it unless told otherwise. Pass {name}=0 for the model's own."
                )
    return model


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=4)  # past this function, `open_model` and `__init__`
