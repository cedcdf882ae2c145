"""The two kinds of state that ops keep between steps: a paged cache, and a recurrent state.

A paged cache is contiguous and has the shape [blocks, block_size, heads, dim]. The order of the values inside
a block is the vendor's (`Limits.cache_layout`), so an engine may copy whole blocks, and nothing smaller.

A recurrent state is contiguous and has the shape [slots, ...]. A slot holds all that a layer knows of a
sequence up to one token, so a copy of a slot is a snapshot.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import CacheLayout

__all__ = [
    "PagedCache",
    "RecurrentState",
    "StateKind",
    "as_stored",
    "copy_slots",
    "read",
    "read_slots",
    "write",
]

_NZ_TILE, _INT8_NZ_TILE = 16, 32


class StateKind(ABC):
    """The way in which a batch addresses the tensors that an op names in `Op.caches`."""

    @abstractmethod
    def compact(self, state: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        """Returns the rows of `state` that `batch` uses, and the batch that addresses `state[rows]` alike."""


class PagedCache(StateKind):
    """Blocks of tokens, addressed by the batch's block table and slots."""

    def compact(self, state: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        block_size, device = state.shape[1], batch.slots.device
        table, slots = batch.block_table.cpu().long(), batch.slots.cpu().long()
        block_starts = torch.arange(table.shape[1], device="cpu") * block_size
        used = block_starts < table.new_tensor(batch.kv_lens)[:, None]
        old_ids = torch.cat(((table.clamp_min(0) * used).flatten(), slots // block_size))
        blocks, new_ids = old_ids.unique(return_inverse=True)
        compacted = batch.replace(
            block_table=new_ids[: table.numel()].view_as(table).int(),
            slots=(new_ids[table.numel() :] * block_size + slots % block_size).int(),
        )
        return blocks.to(device), compacted.to(device)


class RecurrentState(StateKind):
    """Slots, addressed by the batch's `state_reads` and `state_writes`."""

    def compact(self, state: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        assert batch.state_reads is not None and batch.state_writes is not None
        slots, new_ids = (
            torch.stack((batch.state_reads, batch.state_writes)).cpu().unique(return_inverse=True)
        )
        reads, writes = new_ids.int().to(state.device)
        return slots.long().to(state.device), batch.replace(state_reads=reads, state_writes=writes)


def as_stored(cache: Tensor, layout: CacheLayout) -> Tensor:
    """Returns a contiguous view with the axes of the layout. Rows that NZ cannot tile stay token-major."""
    blocks, block_size, heads, dim = cache.shape
    if layout == "head_major":
        return cache.view(blocks, heads, block_size, dim)
    tile = _INT8_NZ_TILE if cache.dtype is torch.int8 else _NZ_TILE
    if layout == "nz" and heads * dim % tile == 0:
        return cache.view(blocks, heads * dim // tile, block_size, tile)
    return cache


def _by_token(cache: Tensor, layout: CacheLayout) -> Tensor:
    stored = as_stored(cache, layout)
    return cache if stored is cache else stored.transpose(1, 2)


def write(cache: Tensor, values: Tensor, slots: Tensor, layout: CacheLayout) -> None:
    """Stores a row of `values` in each slot."""
    rows, slots, block_size = _by_token(cache, layout), slots.long(), cache.shape[1]
    rows[slots // block_size, slots % block_size] = values.reshape(slots.shape[0], *rows.shape[2:])


def read_slots(cache: Tensor, slots: Tensor, layout: CacheLayout) -> Tensor:
    """Returns the token in each slot, as [slots, heads, dim]."""
    slots, block_size = slots.long(), cache.shape[1]
    return _by_token(cache, layout)[slots // block_size, slots % block_size].reshape(-1, *cache.shape[2:])


def copy_slots(cache: Tensor, sources: Tensor, targets: Tensor, layout: CacheLayout) -> None:
    """Copies tokens between int64 slots. All are read before any is written."""
    if as_stored(cache, layout) is cache:
        rows = cache.flatten(0, 1)
        rows.index_copy_(0, targets, rows.index_select(0, sources))
    else:
        write(cache, read_slots(cache, sources, layout), targets, layout)


def read(cache: Tensor, block_table: Tensor, positions: Tensor, layout: CacheLayout) -> Tensor:
    """Returns the tokens at int64 `positions` [sequences, n], as [sequences, n, heads, dim]."""
    block_size = cache.shape[1]
    blocks = block_table.gather(1, positions // block_size).long()
    rows = _by_token(cache, layout)[blocks, positions % block_size]
    return rows.reshape(*positions.shape, *cache.shape[2:])
