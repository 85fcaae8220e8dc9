"""What a PEFT folder's adapter_config.json says about the strength of each update."""

import logging
import math
from pathlib import Path

from ..arguments import FLOAT_MAX
from ..convert.files import read_fields
from ..errors import ModelFileError, UnsupportedError
from ..fields import Fields, is_number
from .patterns import Patterns

logger = logging.getLogger(__name__)

# The keys that make an adapter more than `b @ a`.
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained rows of the embedding",
    "lora_bias": "biases in its LoRA layers",
    "layer_replication": "repeated layers",
    "target_parameters": "updates to bare parameters",
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
}
# These starts take their first `b @ a` out of the base weights, so the adapter belongs to what was left.
_STARTS_THAT_EDIT_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# The rest of PEFT's keys: read here, shown by the stored tensors, or for training only. `fan_in_fan_out` is
# about how the base model stores a matrix, and the factors are stored one way whatever it says.
_KNOWN = """
    alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying
    eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform loftq_config lora_alpha lora_dropout lora_ga_config megatron_config megatron_core
    peft_type peft_version qalora_group_size r rank_pattern revision runtime_config target_modules task_type
    use_rslora
"""


class PeftConfig:
    def __init__(self, path: Path) -> None:
        self._config = config = read_fields(path)
        _refuse_variants(config)
        if unknown := [key for key in config if config.get(key) and key not in _KNOWN.split()]:
            logger.warning("'%s' sets %s, which this version does not know.", path, ", ".join(unknown))
        self._ranks, self._alphas = config.section("rank_pattern"), config.section("alpha_pattern")
        self._patterns = Patterns([*self._ranks, *self._alphas], path)

    def strength(self, module: str, stored_rank: int) -> float:
        settings, key = self._setting(self._ranks, module, "r")
        if (rank := settings.count(key, 8)) != stored_rank:
            raise ModelFileError(
                f"'{self._config.origin}' gives '{module}' a rank of {rank}, "
                f"but its tensors have {stored_rank}."
            )
        settings, key = self._setting(self._alphas, module, "lora_alpha")
        alpha = settings.checked(key, 8, lambda v: is_number(v) and abs(v) <= FLOAT_MAX, "a finite number")
        return float(alpha / (math.sqrt(rank) if self._config.flag("use_rslora", False) else rank))

    def _setting(self, exceptions: Fields, module: str, usual_key: str) -> tuple[Fields, str]:
        """Where a module's setting is: under the first pattern that ends its name, or else the usual key."""
        matches = ((exceptions, key) for key in exceptions if self._patterns.ends(key, module))
        return next(matches, (self._config, usual_key))


def _refuse_variants(config: Fields) -> None:
    if (kind := config.text("peft_type")).upper() != "LORA":
        raise _unsupported(config, "peft_type", f"the method {kind[:80]!r}")
    for key, feature in _REFUSED.items():
        if config.get(key):
            raise _unsupported(config, key, feature)
    if config.text("bias", "none") != "none":
        raise _unsupported(config, "bias", "trained biases")
    if (start := str(config.get("init_lora_weights"))).lower().startswith(_STARTS_THAT_EDIT_THE_BASE):
        raise _unsupported(config, "init_lora_weights", f"base weights that {start[:80]!r} has changed")


def _unsupported(config: Fields, key: str, feature: str) -> UnsupportedError:
    return UnsupportedError(
        f"'{config.origin}' uses {feature} ({key}), but only plain LoRA can be applied. "
        "Merge the adapter into its model with PEFT, and convert that."
    )
