"""Multi-item scoring: one prompt holds a query and several items, and each item sees only the query."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

__all__ = ["separate_items"]


def separate_items(forward_batch: ForwardBatch, batch: Batch) -> None:
    """Gives each item the mask and the positions that it would have right after the query."""
    prompts = zip(batch.query_lens, forward_batch.multi_item_delimiter_indices, strict=True)
    places = torch.cat([_places(length, delimiters) for length, delimiters in prompts], 1)
    width = int(places[2].max()) + 1
    positions, nearest, farthest = upload(places, batch.slots.device)
    distances = torch.arange(width, device=positions.device)
    mask = (distances >= nearest[:, None]) & (distances <= farthest[:, None])
    for group in (batch, *batch.others):
        group.tree_mask = mask
    forward_batch.positions.copy_(positions)
    if forward_batch.mrope_positions is not None:
        forward_batch.mrope_positions.copy_(positions)


def _places(length: int, delimiters: Tensor) -> Tensor:
    """Returns three rows: each token's position, and how far back its hidden keys begin and end.

    A delimiter stands before each item, and after the last. No other token sees it.
    """
    tokens, query = torch.arange(length, device="cpu"), int(delimiters[0])
    before = delimiters[(torch.searchsorted(delimiters, tokens, right=True) - 1).clamp(min=0)]
    in_item = tokens - before
    positions = torch.where(tokens < query, tokens, query + in_item - 1).clamp(min=0)
    return torch.stack([positions, in_item.clamp(min=1), (tokens - query).clamp(min=0)])
