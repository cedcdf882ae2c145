"""The KV caches of a model's attention layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.v1.kv_cache_interface import KVCacheConfig

__all__ = ["allocate_caches", "check_groups", "layers_with_cache"]


def layers_with_cache(config: VllmConfig) -> dict[str, AttentionLayerBase]:
    """Returns the attention layers by vLLM's names for them.

    Binding gave each one `dlpatch_cache_shapes`, which holds the shape of one token in each of its caches.
    """
    layers = config.compilation_config.static_forward_context.items()
    return {name: layer for name, layer in layers if hasattr(layer, "dlpatch_cache_shapes")}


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
    # Kernels read only slots that were written, and torch.empty pages use no RAM until they are written.
    allocate = torch.empty if context.device.is_host else torch.zeros
    block_size, dtype = config.cache_config.block_size, config.model_config.dtype
    layers = layers_with_cache(config)
    for layer in layers.values():
        layer.kv_cache = tuple(
            allocate(num_blocks, block_size, *shape, dtype=dtype, device=context.device.torch_device)
            for shape in layer.dlpatch_cache_shapes
        )
    return {f"{name}.{index}": x for name, layer in layers.items() for index, x in enumerate(layer.kv_cache)}
