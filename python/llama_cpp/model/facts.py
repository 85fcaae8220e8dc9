"""What `Model` tells of its file."""

from collections.abc import Mapping
from typing import Any

from .. import description
from ..architectures import find_architecture
from ..hyperparams import stated_rope_scale
from .base import ModelBase


class Facts(ModelBase):
    @property
    def metadata(self) -> Mapping[str, Any]:
        """The file's keys, read-only."""
        return self._loaded().file.metadata

    @property
    def desc(self) -> str:
        """Such as "llama 135M Q8_0"."""
        return description.describe(self._loaded().file)

    @property
    def size(self) -> int:
        """The bytes of all tensors."""
        return self._loaded().file.n_bytes

    @property
    def n_params(self) -> int:
        return self._loaded().file.n_params

    @property
    def devices(self) -> dict[str, int]:
        """How many layers each device runs, such as {"cuda:0 (NVIDIA H100)": 32}."""
        network = self._loaded().network
        return network.placement.devices if network else {}

    @property
    def vocab_type(self) -> int:
        """One of `LLAMA_VOCAB_TYPE_*`."""
        return self._loaded().vocabulary.vocab_type

    @property
    def n_vocab(self) -> int:
        return self._loaded().n_vocab

    def _count(self, key: str) -> int:
        # From the file and not the network, as a model opened with vocab_only has none.
        return description.architecture_keys(self._loaded().file).count(key, 0, least=0)

    @property
    def n_ctx_train(self) -> int:
        return self._count("context_length")

    @property
    def n_embd(self) -> int:
        return self._count("embedding_length")

    @property
    def n_layer(self) -> int:
        return self._count("block_count")

    @property
    def rope_type(self) -> int:
        """0 where RoPE pairs neighbours, 2 where it pairs a head's halves, and -1 where there is none."""
        return find_architecture(description.architecture_name(self._loaded().file)).rope_type

    @property
    def rope_freq_scale_train(self) -> float:
        return stated_rope_scale(description.architecture_keys(self._loaded().file))
