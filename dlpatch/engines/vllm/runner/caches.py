"""The KV caches of a model's attention layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.attention import allocate
from dlpatch.engines.shared.layers.int8_cache import give_scales
from dlpatch.engines.shared.weights.names import decoder_layer
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.env import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

__all__ = ["allocate_caches", "check_groups", "give_cache_scales", "layers_with_cache"]


def give_cache_scales(model: torch.nn.Module, config: VllmConfig, is_drafter: bool = False) -> None:
    """Call it before the layers are bound. A `kv_cache_dtype` that names the model's dtype is honoured."""
    load = vars(model).get("dlpatch_quantised_load")
    if load is None or not load.checkpoint.cache.layers:
        return
    if config.cache_config.cache_dtype != "auto":
        logger.info("`kv_cache_dtype` is set, so the checkpoint's scales for an int8 cache have no effect.")
        return
    # Some drafters number their layers from 0 again, and must not get the scales of the model's own.
    first = config.model_config.hf_text_config.num_hidden_layers if is_drafter else 0
    layers = [
        (number, module)
        for name, module in model.named_modules()
        if isinstance(module, AttentionLayerBase) and (number := decoder_layer(name)) is not None
        if number >= first
    ]
    ranks = get_tp_group()
    give_scales(load.checkpoint.cache.layers, layers, ranks.rank_in_group, ranks.world_size)


def layers_with_cache(config: VllmConfig) -> dict[str, AttentionLayerBase]:
    """Returns the layers that keep something between steps, by vLLM's names for them.

    Binding gave each one `dlpatch_cache_rows`, with a `CacheRow` for each of its caches, or else
    `dlpatch_states`, with a `StateRow` for each of its recurrent states.
    """
    layers = config.compilation_config.static_forward_context.items()
    return {
        name: layer for name, layer in layers if vars(layer).keys() & {"dlpatch_cache_rows", "dlpatch_states"}
    }


def check_groups(planned: KVCacheConfig, block_size: int) -> None:
    """Raises `UnsupportedError` unless all layers share one block table, with blocks of that size."""
    if len(planned.kv_cache_groups) > 1:
        SUPPORT.refuse("models whose layers need different kinds of cache", "Choose another model.")
    for group in planned.kv_cache_groups:
        if (size := compat.CACHE_GROUP_SPEC.read(group, group).block_size) != block_size:
            SUPPORT.refuse(
                f"a model whose cache needs blocks of {size} tokens instead of {block_size}",
                "Choose another model, or another `block_size`.",
            )


def allocate_caches(config: VllmConfig, num_blocks: int, context: Context) -> dict[str, Tensor]:
    """Gives each layer its `kv_cache`, a tuple of caches, and returns all caches by a name of their own."""
    layers = layers_with_cache(config)
    for layer in layers.values():
        layer.kv_cache = allocate(
            layer.dlpatch_cache_rows, num_blocks, config.cache_config.block_size, context
        )
    return {f"{name}.{index}": x for name, layer in layers.items() for index, x in enumerate(layer.kv_cache)}
