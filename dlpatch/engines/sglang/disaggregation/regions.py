"""Describes a rank's caches and states, and a request's share of them, in the terms of the transfer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from sglang.srt.mem_cache.base_prefix_cache import window_sub_pool_of
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from torch import Tensor

from dlpatch.engines.sglang.layers.caches import WINDOW, caches_of
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.recurrent import StateRow
from dlpatch.engines.shared.transfer.blocks import Blocks, Region, Span, paged_region

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.mem_cache.memory_pool import HybridReqToTokenPool
    from sglang.srt.model_executor.model_runner import ModelRunner

__all__ = ["Regions", "regions_of"]

#: The table of the recurrent states. Those of the two cache groups come before it.
_STATES = WINDOW + 1
_NONE = Span(0, [])


class Regions:
    """Layers go by the order in which they were bound, which is the same on any node with that model."""

    def __init__(self, runner: ModelRunner, context: Context) -> None:
        caches, layout = caches_of(runner.model_config), context.limits.cache_layout
        self._requests: HybridReqToTokenPool = runner.req_to_token_pool
        self._allocator, self._page = runner.token_to_kv_pool_allocator, runner.page_size
        self.by_name = {
            f"cache {layer}.{index}": paged_region(tensor, layout, cache.group)
            for layer, cache in enumerate(caches.paged)
            for index, tensor in enumerate(cache.tensors)
            if tensor.numel()
        } | {
            f"state {layer}.{index}": _state_region(tensor, row)
            for layer, state in enumerate(caches.states)
            for index, (tensor, row) in enumerate(zip(state.tensors, state.rows, strict=True))
            if tensor.numel()
        }
        tables = {region.table for region in self.by_name.values()}
        self.has_windows, self.has_states = WINDOW in tables, _STATES in tables
        vars(self._requests)["dlpatch_regions"] = self

    def blocks(self, request: Req, start: int, stop: int) -> Blocks:
        """Returns what a request needs of these tokens to go on from `stop`. `start` begins a page."""
        row, window, state = request.kv.req_pool_idx, _NONE, _NONE
        pages = self._requests.req_to_token[row, start : stop : self._page] // self._page
        if self.has_windows:
            kept = kv_storage_of(self._requests, self._allocator).resume_units(
                window_sub_pool_of(self._allocator), request, token_start=start, token_boundary=stop
            )
            window = Span(kept.token_start // self._page, kept.unit_ids.tolist())
        if self.has_states:
            state = Span(0, [int(self._requests.get_mamba_indices(row))])
        return Blocks(self.by_name, [Span(start // self._page, pages.tolist()), window, state])

    def blank(self, request: Req, start: int, stop: int) -> None:
        """Fills those blocks with zeros."""
        blocks = self.blocks(request, start, stop)
        room = blocks.host_room()
        with torch.inference_mode():
            for region in room.regions.values():
                region.tensor.zero_()
        sum(blocks.fill_from(room))


def regions_of(requests: object) -> Regions:
    """Returns the regions of the node that has this pool of requests."""
    regions: Regions = vars(requests)["dlpatch_regions"]
    return regions


def _state_region(tensor: Tensor, row: StateRow) -> Region:
    if row.split_axis is None:
        # It then fits only a state of the same shape.
        return Region(tensor[:, None], _STATES)
    return Region(tensor, _STATES, 1 + row.split_axis, row.segments)
