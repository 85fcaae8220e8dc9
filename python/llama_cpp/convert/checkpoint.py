"""What an architecture describes its conversion with."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..architectures import ROPE_NONE
from ..constants import LLAMA_POOLING_TYPE_RANK
from ..errors import ModelFileError, UnsupportedError
from ..fields import Fields
from ..hyperparams import LAYER_NORM_EPS_KEY, RMS_EPS_KEY, Hyperparams
from ..reranking.head import DENSE, LABELS_KEY, OUTPUT, YES_NO, means_yes_first
from .config import read_config, read_hyperparams
from .files import CONFIG
from .rerankers import answer_tokens, read_labels
from .tensor_plan import TensorPlan

MAX_EXPERTS = 4096


class Checkpoint(TensorPlan):
    """A transformers folder, and the GGUF keys and tensors that its architecture makes of it.

    Only headers are read here, so a folder that does not fit its config fails before anything is written.
    """

    def __init__(self, folder: Path) -> None:
        self.settings, self.architecture = read_config(folder)
        super().__init__(folder, Fields(self.settings, str(folder / CONFIG)))  # which sees later changes
        self.keys: dict[str, Any] = {}  # without the architecture's prefix
        assert self.architecture.read_config and self.architecture.map_tensors
        hyperparams = self.architecture.read_config(self)
        self.n_vocab = hyperparams.n_vocab
        self.architecture.map_tensors(self, hyperparams)
        self.ignore("*.rotary_emb.inv_freq")  # older checkpoints store what RoPE computes
        self.require_all_used()

    def require(self, key: str, *supported: object, section: Fields | None = None) -> None:
        """Refuse a config whose `key`, if it has one, is none of `supported`."""
        value = (section or self.config).get(key)
        if value is not None and value not in supported:
            raise UnsupportedError(
                f"'{self.config.origin}' has {key} = {value!r:.80}, but only {supported[0]!r} is supported."
            )

    def assume(self, **defaults: object) -> None:
        """What transformers takes for the keys that are absent. A null is not absent."""
        self.settings |= {key: value for key, value in defaults.items() if key not in self.settings}

    def alias(self, **others: str) -> None:
        """For each usual key, the name that this family may give it."""
        self.settings |= {key: self.settings[other] for key, other in others.items() if other in self.config}

    def forget(self, *keys: str) -> None:
        """Usual keys that mean nothing in this family. transformers saves whatever it was given."""
        for key in keys:
            self.settings.pop(key, None)

    def read_hyperparams(
        self,
        *,
        has_window: bool = False,
        has_long_rope: bool = False,
        has_partial_rope: bool = False,
        layer_norm_eps: float | None = None,
    ) -> Hyperparams:
        """Carry over the usual sizes and RoPE settings. Without `layer_norm_eps`, norms are RMS norms."""
        hyperparams, factors = read_hyperparams(
            self.config,
            has_window=has_window,
            has_long_rope=has_long_rope,
            has_partial_rope=has_partial_rope,
            eps=layer_norm_eps,
        )
        eps_key = LAYER_NORM_EPS_KEY if layer_norm_eps else RMS_EPS_KEY
        self.keys |= hyperparams._to_keys(eps_key, has_rope=self.architecture.rope_type != ROPE_NONE)
        if not self.architecture.is_causal:
            self.keys["attention.causal"] = False
        for name, values in factors.items():
            self.add(name, values)
        return replace(hyperparams, _keys=Fields(self.keys, self.config.origin))

    def read_experts(self, n_experts: int, usual_n_used: int) -> None:
        if n_experts > MAX_EXPERTS:
            raise UnsupportedError(
                f"'{self.config.origin}' has {n_experts:,} experts. The limit is {MAX_EXPERTS:,}."
            )
        self.keys["expert_count"] = n_experts
        self.keys["expert_used_count"] = self.config.count(
            "num_experts_per_tok", usual_n_used, most=n_experts
        )

    def read_window_layers(self, usual: list[bool]) -> None:
        """Carry over which layers have the window. llama.cpp reads only a period, so that comes first."""
        flags = self.layers_of_kind("sliding_attention", usual)
        self.keys["attention.sliding_window_pattern"] = self.period(flags) or flags

    def layers_of_kind(self, kind: str, usual: list[bool]) -> list[bool]:
        """For each layer, whether it is of this kind. The others must have full attention."""
        kinds, n = ("full_attention", kind), len(usual)
        if isinstance(listed := self.config.get("layer_types"), list) and len(listed) != n:
            raise ModelFileError(
                f"'{self.config.origin}' has {len(listed)} layer_types, but num_hidden_layers is {n}. "
                "The two counts must be the same."
            )
        stated = self.config.checked(
            "layer_types",
            [kinds[flag] for flag in usual],
            lambda v: isinstance(v, list) and all(each in kinds for each in v),
            f"one of {kinds} for each layer",
        )
        return [each == kind for each in stated]

    @staticmethod
    def period(flags: list[bool]) -> int | None:
        """n, if all flags are set but each nth."""
        n = [*flags, False].index(False) + 1
        return n if flags == [(i + 1) % n > 0 for i in range(len(flags))] else None

    def read_encoder_head(self, d: int) -> None:
        """A reranker's, if any. BERT's pooler and classifier are the layers of RoBERTa's classifier."""
        for dense, output in (("pooler.dense", "classifier"), ("classifier.dense", "classifier.out_proj")):
            if self.has(output):
                labels = read_labels(self.config)
                self.copy(DENSE, dense, d, d)
                self.copy(OUTPUT, output, len(labels), d)
                self._mark_reranker(labels)

    def read_decoder_head(self, hp: Hyperparams) -> None:
        """Likewise. llama.cpp takes a softmax, so there is always a row for yes and then one for no."""
        if self.has("score"):
            labels = read_labels(self.config)
            picked = [0] if len(labels) == 1 else [0, 1] if means_yes_first(labels) else [1, 0]
            source, n_stored = "score", len(labels)
        elif picked := answer_tokens(self.folder, hp.n_vocab):
            is_tied = self.config.flag("tie_word_embeddings", False)
            if is_tied and not self.has("model.embed_tokens"):
                self.rename("lm_head", "model.embed_tokens")
            source, n_stored = "model.embed_tokens" if is_tied else "lm_head", hp.n_vocab
        else:
            return
        self.pick_rows(OUTPUT, len(YES_NO), source, picked, n_stored, hp.n_embd)
        # No output matrix is needed, which is the same to the rest of the conversion as a tied one.
        self.ignore("score.weight", "lm_head.weight")
        self.settings["tie_word_embeddings"] = True
        self._mark_reranker(YES_NO)

    def _mark_reranker(self, labels: list[str]) -> None:
        self.keys |= {"pooling_type": int(LLAMA_POOLING_TYPE_RANK), LABELS_KEY: labels}
