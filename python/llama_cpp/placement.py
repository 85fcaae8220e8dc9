"""Decides which device holds each part of a model, and how much cache they leave room for."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from . import _native, gpus
from .backends import open_backend, repacks
from .constants import LLAMA_SPLIT_MODE_LAYER, LLAMA_SPLIT_MODE_NONE, LLAMA_SPLIT_MODE_ROW
from .errors import ArgumentError
from .fitting import Room, Sizes, part_of
from .gguf_file import GGUFFile, TensorInfo
from .gpus import Gpu
from .hyperparams import Hyperparams
from .params import ContextParams, ModelParams

logger = logging.getLogger(__name__)

MEMORY_SHARE = 0.5  # of the machine's or container's memory, which a cache may take when n_ctx is 0
PAGE_SLACK_SHARE = 0.25  # which partly filled pages may take beyond n_ctx
GPU_CACHE_SHARE = 0.9  # of what is free on a GPU; the rest is for partly filled pages
DEFAULT_POSITIONS = 8192  # that offloading leaves room for when n_ctx is 0
STATE_COPIES = 8  # of a recurrent layer's state that it leaves room for: a few sequences, with checkpoints


class CacheRoom(NamedTuple):
    n_bytes: int
    slack_bytes: int


def _spare_bytes(gpu: Gpu) -> int:
    """Less what is taken on first use: expanded matrices, cuBLAS and the driver's own."""
    return max(gpu.free_bytes - min(512 << 20, gpu.total_bytes // 8), 0)


def _layer_cache_bytes(file: GGUFFile, hp: Hyperparams, params: ContextParams, layer: int) -> int:
    """Told from the file, as the weights are placed before the architecture is run."""
    if not params.offload_kqv or layer >= hp.n_layer - hp.read("attention.shared_kv_layers", int, 0):
        return 0
    if f"blk.{layer}.ssm_conv1d.weight" in file.tensors:
        n_floats = hp._keys.count("ssm.inner_size", 1) * hp._keys.count("ssm.state_size", 1)
        return 4 * n_floats * STATE_COPIES
    keys = file.tensors.get(f"blk.{layer}.attn_k.weight")
    width = keys.shape[0] if keys and keys.shape else hp.block(layer).n_head_kv * hp.head_size
    pair = sum(_native.row_bytes(int(kind), 32) / 32 for kind in (params.type_k, params.type_v))
    return math.ceil((params.n_ctx or DEFAULT_POSITIONS) * width * pair / GPU_CACHE_SHARE)


def _wanted_shares(params: ModelParams, n_gpus: int) -> dict[int, float | None]:
    """By GPU, in the order of their use. `None` leaves a share to the free memory."""
    there_are = f"this machine's GPUs go from 0 to {n_gpus - 1}"
    if params.main_gpu >= n_gpus:
        raise ArgumentError(f"main_gpu is {params.main_gpu}, but {there_are}.")
    if params.split_mode == LLAMA_SPLIT_MODE_NONE:
        return {params.main_gpu: None}
    given: dict[int, float | None] = {i: share for i, share in enumerate(params.tensor_split or []) if share}
    if given and max(given) >= n_gpus:
        raise ArgumentError(f"tensor_split has a share for GPU {max(given)}, but {there_are}.")
    if not given:
        return dict.fromkeys([params.main_gpu, *range(n_gpus)])
    return given if params.split_mode == LLAMA_SPLIT_MODE_LAYER else {params.main_gpu: 0, **given}


class Placement:
    """`step_bytes` is the scratch memory of one step. `reason` says why no GPU is used, if none is."""

    def __init__(
        self, file: GGUFFile, hp: Hyperparams, params: ModelParams, context: ContextParams, step_bytes: int
    ) -> None:
        caches = [_layer_cache_bytes(file, hp, context, layer) for layer in range(hp.n_layer)]
        self._sizes = Sizes.of(file.tensors, hp.n_layer, caches)
        self._homes: dict[int, _native.Backend] = {}  # by part
        self._cache_gpus: dict[_native.Backend, int] = {}
        self.reason = self._offload(params, step_bytes)
        n_bytes = sum(size for part, size in self._sizes.weights.items() if part not in self._homes)
        self.repacks = repacks(n_bytes)
        self.cpu = open_backend(self.repacks, n_bytes)
        self.backends = [*self._cache_gpus, self.cpu]
        self.refusals = gpus.Refusals(self.backends)

    def _offload(self, params: ModelParams, step_bytes: int) -> str:
        if params.n_gpu_layers == 0:
            return "n_gpu_layers is 0."
        if params.n_gpu_layers is None and gpus.USES_METAL:
            return gpus.METAL_IS_OFF
        wanted = _wanted_shares(params, n_gpus) if (n_gpus := gpus.count()) else {}
        sizes, by_rows, asked = self._sizes, params.split_mode == LLAMA_SPLIT_MODE_ROW, params.n_gpu_layers
        parts = sizes.last_parts(asked if asked and 0 < asked < sizes.n_layer else sizes.n_layer + 1)
        is_free_to_choose = not by_rows and not any(params.tensor_split or [])
        rooms: dict[int, Room] = {}
        reasons = []
        for gpu in gpus.survey(list(wanted)):
            if isinstance(gpu, str):
                reasons.append(gpu)
                continue
            n_bytes, share = _spare_bytes(gpu) - step_bytes, wanted[gpu.number]
            rooms[gpu.number] = Room(max(n_bytes, 1) if share is None else share, n_bytes)
            # Each further GPU costs memory to open, and a trip through the host for every token.
            if is_free_to_choose and sizes.fits(parts, list(rooms.values()), by_rows=False):
                break
        if not any(room.share for room in rooms.values()):
            return " ".join(reasons)
        for reason in reasons:
            logger.info("%s", reason)

        if asked is None:
            parts = sizes.most_parts(list(rooms.values()), by_rows=by_rows)
        if not parts:
            return "No GPU has free memory for a layer and its cache."
        numbers = list(rooms)
        places = dict.fromkeys(parts, 0) if by_rows else sizes.deal(parts, list(rooms.values()))
        shares = [room.share for room in rooms.values()]
        for place in sorted(set(places.values())):
            backend = gpus.open_gpus(numbers, shares) if by_rows else gpus.open_gpus([numbers[place]])
            self._cache_gpus[backend] = numbers[place]
            self._homes.update({part: backend for part in parts if places[part] == place})
        return ""

    def follow(self, moved: Mapping[str, TensorInfo]) -> None:
        """A GPU has left these tensors to the CPU. A part is where most of its bytes are."""
        gone = Counter[int]()
        for name, tensor in moved.items():
            gone[part_of(name, is_tied=self._sizes.is_tied)] += tensor.n_bytes
        sizes = self._sizes.weights
        self._homes = {part: home for part, home in self._homes.items() if 2 * gone[part] <= sizes[part]}
        if moved and not any(part >= 0 for part in self._homes):
            self._homes, self.reason = {}, "The GPU cannot run this model's matrices."
        self._cache_gpus = {each: n for each, n in self._cache_gpus.items() if each in self._homes.values()}

    def backend_of(self, tensor_name: str) -> _native.Backend:
        return self._homes.get(part_of(tensor_name, is_tied=self._sizes.is_tied), self.cpu)

    def _layer_counts(self) -> Counter[_native.Backend]:
        return Counter(self._homes.get(layer, self.cpu) for layer in range(self._sizes.n_layer))

    @property
    def devices(self) -> dict[str, int]:
        counts = self._layer_counts()
        return {each.name: counts[each] for each in self.backends if counts[each] or each in self._cache_gpus}

    def __str__(self) -> str:
        n_layer = self._sizes.n_layer
        return ", ".join(f"{n} of {n_layer} layers on {name}" for name, n in self.devices.items())

    def cache_room(self, offload_kqv: bool) -> CacheRoom:
        """For a cache of all layers, as far as the device that would be full first allows."""
        parts: Counter[_native.Backend] = Counter()
        for layer, n_bytes in enumerate(self._sizes.cache if offload_kqv else ()):
            parts[self._homes.get(layer, self.cpu)] += n_bytes
        parts, rooms = +parts or Counter([self.cpu]), []
        for backend, part in parts.items():
            if backend is self.cpu:
                memory, shares = _native.memory_limit(), (MEMORY_SHARE, PAGE_SLACK_SHARE)
            else:
                gpu = gpus.describe(self._cache_gpus[backend])
                memory = min(_spare_bytes(gpu), gpu.most_cache_bytes)
                shares = GPU_CACHE_SHARE, 1 - GPU_CACHE_SHARE
            rooms.append([int(share * memory * parts.total() / part) for share in shares])
        return CacheRoom(*map(min, zip(*rooms, strict=True)))
