"""The memory of the caches and states, laid out as `plan` describes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.recurrent import StateRow, allocate_states, slot_bytes
from dlpatch.engines.vllm.groups.specs import kernel_block_size
from dlpatch.engines.vllm.runner.caches import layers_with_cache
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

__all__ = ["Zeroer", "allocate_pools", "slots_of"]


def slots_of(blocks: Tensor) -> Tensor:
    """Returns the state's slot for each block id.

    Slot 0 is a row before all blocks, since attention could not bear padding's states in its spare block.
    """
    return blocks + (blocks > 0)


def allocate_pools(config: VllmConfig, planned: KVCacheConfig, context: Context) -> dict[str, Tensor]:
    """Gives each layer its `kv_cache` and its group's number. Returns the pools, whose rows are blocks."""
    layers, pools = layers_with_cache(config), {}
    kernel_block = kernel_block_size(planned.kv_cache_groups, context.limits)
    # The row that `slots_of` adds.
    first = int(any("dlpatch_states" in vars(layer) for layer in layers.values()))
    for number, group in enumerate(planned.kv_cache_groups):
        taken: Counter[int] = Counter()
        for layer in (layers[name] for name in group.layer_names if name in layers):
            tensors = []
            for row in _rows(layer, group.block_size):
                size = slot_bytes([row])
                key, taken[size] = f"{size}.{taken[size]}", taken[size] + 1
                if key not in pools:
                    (pools[key],) = allocate_states([row], first + planned.num_blocks, context)
                tensor = pools[key].view(-1).view(row.dtype).view(-1, *row.shape)
                is_state = "dlpatch_states" in vars(layer)
                tensors.append(tensor if is_state else tensor[first:].view(-1, kernel_block, *row.shape[1:]))
            layer.kv_cache, layer.dlpatch_group = tuple(tensors), number
    return {key: pool[first:] for key, pool in pools.items()}


def _rows(layer: Any, block_size: int) -> Sequence[StateRow]:
    states: Sequence[StateRow] | None = vars(layer).get("dlpatch_states")
    return states or [
        StateRow((block_size, row.heads, row.size), row.dtype) for row in layer.dlpatch_cache_rows
    ]


class Zeroer:
    """Clears the blocks that attention takes over, in which another dtype's bytes could read as NaN."""

    def __init__(self, pools: Sequence[Tensor], context: Context) -> None:
        # The host's kernels read only slots that were written.
        self._pools = () if context.device.is_host else pools

    def zero_block_ids(self, block_ids: list[int]) -> None:
        if self._pools:
            ids = upload(block_ids, self._pools[0].device)
            for pool in self._pools:
                pool.index_copy_(0, ids, pool.new_zeros(len(ids), *pool.shape[1:]))
