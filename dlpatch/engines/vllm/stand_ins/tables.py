"""Stand-ins for the writes to the runner's tables, and for its block tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dlpatch.engines.vllm.stand_ins.step import known, spread
from dlpatch.kernels.ops.shards.layout import ShardSpec
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.buffer_utils import FusedStagedWriter, StagedWriteTensor

__all__ = [
    "PADDING",
    "apply_fused_writes",
    "apply_write",
    "compute_slot_mappings",
    "gather_block_tables",
    "prepare_dcp_local_seq_lens",
]

#: The slot of a token that has none.
PADDING = -1


def apply_write(self: StagedWriteTensor) -> None:
    if not self._staged_write_indices:
        return
    ends = np.array(self._staged_write_cu_lens)
    lengths = np.diff(ends, prepend=0)
    firsts = np.array(self._staged_write_indices) * self.gpu.stride(0) + self._staged_write_starts
    places = np.arange(ends[-1]) + np.repeat(firsts - ends + lengths, lengths)
    values = torch.from_numpy(np.concatenate(self._staged_chunks()))
    device = self.gpu.device
    self.gpu.view(-1)[upload(torch.from_numpy(places), device)] = upload(values, device, self.dtype)
    self.clear_staged_writes()


def apply_fused_writes(
    self: FusedStagedWriter, tensors: Sequence[StagedWriteTensor], output_ptrs: Tensor, output_strides: Tensor
) -> None:
    for tensor in tensors:
        apply_write(tensor)


def gather_block_tables(
    self: BlockTables,
    idx_mapping: Tensor,
    num_reqs_padded: int,
    out: tuple[Tensor, ...] | None = None,
    out_ptrs: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    count, num_rows = len(idx_mapping), num_reqs_padded
    if out is None:
        out = tuple(self.input_block_tables)
        num_rows, self._num_dirty_rows = max(num_rows, self._num_dirty_rows), count
    for group, (table, gathered) in enumerate(zip(self.block_tables, out, strict=True)):
        # A table is as wide as the longest context, and most of it is empty.
        width = int(self.num_blocks.np[group].max())
        blocks = table.gpu[:, :width].index_select(0, idx_mapping)
        reach = self._sliding_window_reach[group]
        if reach and num_computed_tokens is not None:
            first_visible = (num_computed_tokens[idx_mapping, None] - reach) // self.block_sizes[group]
            blocks.masked_fill_(torch.arange(width, device=blocks.device) < first_visible, 0)
        gathered[:count, :width] = blocks
        if num_rows > count:
            gathered[count:num_rows].zero_()
    return tuple(gathered[:num_reqs_padded] for gathered in out)


def compute_slot_mappings(
    self: BlockTables,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    num_tokens_padded: int,
    out: Tensor | None = None,
) -> Tensor:
    slots = (self.slot_mappings if out is None else out)[:, :num_tokens_padded]
    count, positions = len(idx_mapping), positions[:num_tokens_padded]
    is_plain = self.cp_size == 1 and all(self._slot_mapping_enabled)
    if known.is_decode and num_tokens_padded == count and is_plain:
        for group, (table, size) in enumerate(zip(self.block_tables, self.block_sizes, strict=True)):
            # The same as below, in fewer kinds of op: on a host, each kind's code is fetched anew every step.
            columns = torch.div(positions, size, rounding_mode="floor")
            blocks = table.gpu.take(torch.add(columns, idx_mapping, alpha=table.gpu.shape[1]))
            torch.add(positions, torch.add(blocks, columns, alpha=-1), alpha=size, out=slots[group])
        return slots
    states = idx_mapping
    if len(positions) != count:
        is_past_the_end = torch.arange(len(positions), device=slots.device) >= query_start_loc[count]
        states = idx_mapping[spread(query_start_loc, count, len(positions))[0]].masked_fill_(
            is_past_the_end, -1
        )
    if len(positions) < num_tokens_padded or not all(self._slot_mapping_enabled):
        slots.fill_(PADDING)
    for group, (table, size) in enumerate(zip(self.block_tables, self.block_sizes, strict=True)):
        if self._slot_mapping_enabled[group]:
            places, has_slot = positions, states >= 0
            if self.cp_size > 1:
                is_sharded, run = self.dcp_sharded[group], self.cp_interleave
                places = (positions // (run * self.cp_size) * run + positions % run).where(is_sharded, places)
                has_slot &= (positions // run % self.cp_size == self.cp_rank) | ~is_sharded
            found = torch.add(places % size, table.gpu[states, places // size], alpha=size)
            slots[group, : len(positions)] = found.where(has_slot, PADDING)
    return slots


def prepare_dcp_local_seq_lens(
    dcp_local_seq_lens: Tensor,
    seq_lens: Tensor,
    num_reqs: int,
    dcp_size: int,
    dcp_rank: int,
    cp_interleave: int,
    *,
    num_reqs_padded: int | None = None,
) -> Tensor:
    shard = ShardSpec(dtype=seq_lens.dtype, ranks=dcp_size, rank=dcp_rank, interleave=cp_interleave)
    dcp_local_seq_lens.zero_()[:num_reqs] = shard.device_held(seq_lens[:num_reqs])
    return dcp_local_seq_lens[:num_reqs_padded]
