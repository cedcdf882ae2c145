"""Lays the caches of a model with int8 layers into lmdeploy's pool, which has one width for all layers.

The pool of keys gets the layers' average width, and that of values none. The layers' caches lie end to end in
it. lmdeploy itself copies blocks only for features that are refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.checkpoints.cache import LayerScales, int8_layers
from dlpatch.engines.shared.layers.attention import CacheRow, token_bytes
from dlpatch.engines.shared.layers.int8_cache import give_scales
from dlpatch.engines.shared.weights.names import decoder_layer

if TYPE_CHECKING:
    from lmdeploy.pytorch.config import ModelConfig

__all__ = ["Place", "narrow_pool", "place_layers"]


@dataclass(frozen=True)
class Place:
    """Where a layer's caches lie, in bytes for each token and head of the pool."""

    start: int
    size: int

    def views(self, pool: Tensor, rows: Iterable[CacheRow]) -> list[Tensor]:
        """`pool` is any layer's part of lmdeploy's keys."""
        blocks, block_size, heads, _ = pool.shape
        count = pool.untyped_storage().nbytes() // pool.itemsize
        memory = pool.as_strided((count,), (1,), 0).view(torch.int8)
        own = memory.narrow(0, *(blocks * block_size * heads * n for n in (self.start, self.size)))
        parts = own.split_with_sizes([blocks * block_size * token_bytes([row]) for row in rows])
        return [
            part.view(row.dtype).view(blocks, block_size, row.heads, row.size)
            for part, row in zip(parts, rows, strict=True)
        ]


@dataclass(frozen=True)
class _Plan:
    scales: Mapping[int, LayerScales]
    places: list[Place]


def narrow_pool(config: ModelConfig, folder: str) -> None:
    """Changes the widths in `config` if the checkpoint has an int8 cache. The ranks get a copy of it."""
    if not (scales := int8_layers(folder)):
        return
    width, itemsize = config.k_head_dim + config.v_head_dim, config.dtype.itemsize
    # Without values, a key is a latent and a rope key. Only the latent is rounded.
    rounded = width if config.v_head_dim else (config.llm_config or config.hf_config).kv_lora_rank
    places, end = [], 0
    for number in range(config.num_layers):
        places.append(Place(end, width * itemsize - (number in scales) * rounded * (itemsize - 1)))
        end += places[-1].size
    config.k_head_dim, config.v_head_dim = -(-end // (config.num_layers * itemsize)), 0
    vars(config)["dlpatch_int8_cache"] = _Plan(scales, places)


def place_layers(model: torch.nn.Module, config: ModelConfig, attention_class: type[Any]) -> None:
    """Gives each attention layer its place and its scales, if `narrow_pool` has changed the pool."""
    from lmdeploy.pytorch.distributed import get_tp_world_rank

    plan: _Plan | None = vars(config).get("dlpatch_int8_cache")
    if plan is None:
        return
    layers: dict[int, Any] = {}
    for name, module in model.named_modules():
        if isinstance(attention := getattr(module, "impl", None), attention_class):
            number = decoder_layer(name)
            if number is None or number in layers or number >= len(plan.places):
                next(iter(plan.scales.values())).refuse(f"a model with the layer {name}")
            layers[number], attention.place = attention, plan.places[number]
    ranks, rank = get_tp_world_rank("attn")
    give_scales(plan.scales, layers.items(), rank, ranks)
