"""Describes a worker's caches and states in the terms of the transfer."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor
from vllm.config.load import LoadConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from dlpatch.checkpoints.fingerprint import fingerprint
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.recurrent import StateRow
from dlpatch.engines.shared.transfer.blocks import Blocks, Region, Span, paged_region
from dlpatch.engines.vllm.groups.specs import is_recurrent, kernel_block_size
from dlpatch.engines.vllm.runner.caches import layers_with_cache

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

    from dlpatch.engines.vllm.disaggregation.orders import Order

__all__ = ["Regions", "traits"]


class Regions:
    """Layers go by their names and tokens by the kernels' blocks, since each node plans its own groups."""

    def __init__(self, config: VllmConfig, planned: KVCacheConfig, context: Context) -> None:
        layers, layout = layers_with_cache(config), context.limits.cache_layout
        self._groups = [(group.block_size, is_recurrent(group)) for group in planned.kv_cache_groups]
        self._kernel_block = kernel_block_size(planned.kv_cache_groups, context.limits)
        self.by_name: dict[str, Region] = {}
        for table, group in enumerate(planned.kv_cache_groups):
            for name in (name for name in group.layer_names if name in layers):
                states = vars(layers[name]).get("dlpatch_states")
                for index, tensor in enumerate(layers[name].kv_cache):
                    if tensor.numel():
                        self.by_name[f"{name}.{index}"] = (
                            _state_region(tensor, states[index], table)
                            if states
                            else paged_region(tensor, layout, table)
                        )

    def blocks(self, order: Order) -> Blocks:
        spans = [
            _state_span(table, size, order) if has_states else self._span(table, size, order)
            for table, (size, has_states) in zip(order.tables, self._groups, strict=True)
        ]
        return Blocks(self.by_name, spans)

    def _span(self, table: list[int], block_size: int, order: Order) -> Span:
        parts = block_size // self._kernel_block
        # Block 0 stands for the blocks that a window has left behind.
        kept = next((place for place, block in enumerate(table) if block), len(table))
        first = max(kept * parts, order.start // self._kernel_block)
        places = range(first, -(-order.stop // self._kernel_block))
        return Span(first, [table[place // parts] * parts + place % parts for place in places])


def _state_region(tensor: Tensor, row: StateRow, table: int) -> Region:
    if row.split_axis is None:
        # It then fits only a state of the same shape.
        return Region(tensor[:, None], table)
    return Region(tensor, table, 1 + row.split_axis, row.segments)


def _state_span(table: list[int], block_size: int, order: Order) -> Span:
    # The slots are those of `pools.slots_of`.
    return Span(0, [table[(order.stop - 1) // block_size] + 1])


def traits(config: VllmConfig, context: Context) -> dict[str, str]:
    """Returns what two nodes must agree on."""
    model, limits = config.model_config, context.limits
    overrides = model.hf_overrides if isinstance(model.hf_overrides, dict) else {}
    return {
        "weights": _weights(config),
        "`hf_overrides`": json.dumps(overrides, sort_keys=True, default=str),
        "dtype": str(model.dtype),
        "cache layout": f"{limits.cache_layout} and {limits.int8_latent_layout}",
    }


def _weights(config: VllmConfig) -> str:
    model, folder = config.model_config, config.model_config.model
    if config.load_config.load_format == "dummy":
        return f"random, from the seed {model.seed}"
    if not os.path.isdir(folder):
        loader = DefaultModelLoader(LoadConfig(download_dir=config.load_config.download_dir))
        folder = loader._prepare_weights(folder, None, model.revision, True, None)[0]
    return fingerprint(Path(folder))
