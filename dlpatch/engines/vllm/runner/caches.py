"""The KV caches of a model's attention layers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from dlpatch.engines.shared.context import Context

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

__all__ = ["allocate_caches", "copy_block", "layers_with_cache"]


def layers_with_cache(config: VllmConfig) -> dict[str, AttentionLayerBase]:
    """Returns the attention layers by vLLM's names for them.

    Binding gave each one `dlpatch_cache_shapes`, which holds the shape of one token in each of its caches.
    """
    layers = config.compilation_config.static_forward_context.items()
    return {name: layer for name, layer in layers if hasattr(layer, "dlpatch_cache_shapes")}


def allocate_caches(config: VllmConfig, num_blocks: int, context: Context) -> None:
    # Kernels read only slots that were written, and torch.empty pages use no RAM until they are written.
    allocate = torch.empty if context.device.is_host else torch.zeros
    block_size, dtype = config.cache_config.block_size, config.model_config.dtype
    for layer in layers_with_cache(config).values():
        layer.kv_cache = tuple(
            allocate(num_blocks, block_size, *shape, dtype=dtype, device=context.device.torch_device)
            for shape in layer.dlpatch_cache_shapes
        )


def copy_block(layers: Iterable[Any], source: int, destination: int) -> None:
    for layer in layers:
        for cache in layer.kv_cache:
            cache[destination] = cache[source]
