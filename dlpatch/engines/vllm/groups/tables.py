"""Makes a step's `Batch`, with the blocks or the state slots of every cache group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dlpatch.engines.vllm.groups.pools import slots_of
from dlpatch.engines.vllm.groups.specs import is_recurrent, kernel_block_size
from dlpatch.engines.vllm.groups.states import StateColumns
from dlpatch.engines.vllm.runner.batch import Rows, rows_of, valid_slots
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import KVCacheGroup
    from vllm.v1.worker.gpu.input_batch import InputBatch

__all__ = ["GroupTables"]


class GroupTables:
    """The cache groups of one rank. The kernels see blocks of `kernel_block` tokens in all of them."""

    def __init__(self, groups: list[KVCacheGroup], limits: Limits, caches_prefixes: bool) -> None:
        self._groups = [(group.layer_names, group.block_size, is_recurrent(group)) for group in groups]
        self.kernel_block = kernel_block_size(groups, limits)
        size = next((group.block_size for group in groups if is_recurrent(group)), None)
        self.columns = StateColumns(size if caches_prefixes else None) if size else None

    def batch(
        self,
        metadata: Mapping[str, CommonAttentionMetadata],
        kv_lens: Sequence[int],
        max_verified: int,
        step: InputBatch | None = None,
    ) -> Batch:
        """Returns the batch. Only the target's own `step` moves the states on."""
        any_layer = next(iter(metadata.values()))
        rows, slots = rows_of(any_layer, kv_lens, max_verified), any_layer.slot_mapping
        places = self._state_places(rows, step, slots.device) if self.columns else None
        groups: list[dict[str, Any]] = []
        for names, block_size, has_states in self._groups:
            own = next((metadata[name] for name in names if name in metadata), None)
            if own is not None and not has_states:
                groups.append(
                    {
                        "block_table": self._table(own, block_size, rows),
                        "slots": valid_slots(own.slot_mapping[: rows.tokens]),
                    }
                )
                continue
            # A group of another model or stage has no metadata.
            blank = torch.zeros(rows.tokens, dtype=torch.int32, device=slots.device)
            groups.append({"block_table": blank.new_empty(len(rows.kv_lens), 0), "slots": blank})
            if own is not None:
                both = (
                    blank[: len(rows.kv_lens)].expand(2, -1)
                    if places is None
                    else slots_of(own.block_table_tensor[places[:1], places[1:]])
                )
                groups[-1] |= {"state_reads": both[0], "state_writes": both[1]}
        batch = Batch(rows.query_lens, rows.kv_lens, **groups[0])
        for group in groups[1:]:
            batch.add_group(**group)
        return batch

    def _table(self, own: CommonAttentionMetadata, block_size: int, rows: Rows) -> Tensor:
        table = rows.take(own.block_table_tensor[:, : -(-max(rows.kv_lens) // block_size)])
        if (parts := block_size // self.kernel_block) == 1:
            return table
        offsets = torch.arange(parts, dtype=table.dtype, device=table.device)
        return torch.add(offsets, table[..., None], alpha=parts).flatten(1)

    def _state_places(self, rows: Rows, step: InputBatch | None, device: torch.device) -> Tensor | None:
        """Returns each row's request, the column that it reads, and the column that it writes."""
        if step is None or self.columns is None:
            return None
        requests, reads, writes = [], [], []
        drafts, indices = step.num_draft_tokens_per_req, step.idx_mapping_np.tolist()
        for request, (first, stop) in enumerate(pairwise(rows.firsts)):
            cached, count = rows.kv_lens[first] - rows.query_lens[first], stop - first
            if count == 1:
                read, write = self.columns.whole(indices[request], cached, rows.query_lens[first])
            else:
                read, write = self.columns.chain(
                    indices[request], cached, count, 0 if drafts is None else int(drafts[request])
                )
            requests += [request] * count
            reads += read
            writes += write
        return upload([*requests, *reads, *writes], device).view(3, -1)
