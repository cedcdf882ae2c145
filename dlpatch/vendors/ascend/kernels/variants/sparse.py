"""The indexer, and latent attention over what it chose. Both ops read their lengths on the device."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import (
    Batch,
    IndexSpec,
    IndexTopK,
    SparseLatentAttention,
    SparseLatentAttentionSpec,
)
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.ascend.kernels.attention_steps import joined, latent_rules
from dlpatch.vendors.ascend.kernels.support import unsupported

__all__ = ["FusedSparseAttention", "NpuIndexTopK"]

_CAUSAL = 3
_ABSORBED = 2
_MAX_TOP_K = 2048
#: A graph scores all that its table can hold. Beyond this, launching each op from the host costs less.
_MAX_PLAIN_GRAPH_CONTEXT = 32768
_KEYS_AT_ONCE = 1 << 18


class NpuIndexTopK(IndexTopK):
    """Where the op does not serve, decodes are still scored together, in a way that a graph can record."""

    def __init__(self, spec: IndexSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._unfit = unsupported(
            spec,
            "npu_lightning_indexer",
            (spec.head_dim == 128, f"a head size of 128, not {spec.head_dim}"),
            (spec.heads <= 64, "at most 64 heads"),
            (spec.top_k <= _MAX_TOP_K, f"at most {_MAX_TOP_K} positions"),
        )

    def __call__(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch) -> Tensor:
        if not batch:
            return query.new_empty(0, self.spec.top_k, dtype=torch.int32)
        # A cache of pooled keys has fewer in a block than the device's own block sizes.
        if self._unfit or key_cache.shape[1] % 16:
            reason = self._unfit or "npu_lightning_indexer takes blocks of 16 * n keys"
            fallbacks.record(self.name, reason, summary=f"{self.name} uses torch's ops")
            return self._in_torch(query, weights, key_cache, batch)
        positions: Tensor = torch_npu.npu_lightning_indexer(
            query.contiguous(),
            key_cache,
            weights.to(query.dtype).contiguous(),
            actual_seq_lengths_query=batch.device_query_starts[1:],
            actual_seq_lengths_key=batch.device_kv_lens,
            block_table=batch.block_table.contiguous(),
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=self.spec.top_k,
            sparse_mode=_CAUSAL,
        )[0]
        return positions[:, 0]

    def _in_torch(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch) -> Tensor:
        blocks, block_size = key_cache.shape[:2]
        room = batch.block_table.shape[1] * block_size
        if not batch.is_decode or (batch.static and room > _MAX_PLAIN_GRAPH_CONTEXT):
            return super().__call__(query, weights, key_cache, batch)
        if not batch.static:
            room = -(-max(batch.kv_lens) // block_size) * block_size
        # The entries after a sequence's end may be anything.
        table = batch.block_table[:, : room // block_size].clamp(0, blocks - 1)
        is_unused = (
            torch.arange(room, dtype=torch.int32, device=query.device) >= batch.device_kv_lens[:, None]
        )
        top_k, step, results = self.spec.top_k, max(1, _KEYS_AT_ONCE // room), []
        for rows in (slice(first, first + step) for first in range(0, len(batch), step)):
            keys = key_cache.index_select(0, table[rows].flatten()).view(-1, room, self.spec.head_dim)
            scores = weights[rows, None].float() @ (query[rows].float() @ keys.float().mT).relu_()
            best, positions = scores[:, 0].masked_fill(is_unused[rows], -torch.inf).topk(min(top_k, room))
            results.append(positions.int().masked_fill(best == -torch.inf, -1))
        return functional.pad(joined(results), (0, max(0, top_k - room)), value=-1)


class FusedSparseAttention(SparseLatentAttention):
    @classmethod
    def unsupported(cls, spec: SparseLatentAttentionSpec) -> str | None:
        return unsupported(spec, "npu_sparse_flash_attention", *latent_rules(spec))

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        indices: Tensor,
        batch: Batch,
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query_latent)
        result: Tensor = torch_npu.npu_sparse_flash_attention(
            query_latent.contiguous(),
            latent_cache,
            latent_cache,
            indices.contiguous()[:, None],
            self.spec.scale,
            block_table=batch.block_table.contiguous(),
            actual_seq_lengths_query=batch.device_query_starts[1:],
            actual_seq_lengths_kv=batch.device_kv_lens,
            query_rope=query_rope.contiguous(),
            key_rope=rope_cache,
            sparse_block_size=1,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=_CAUSAL,
            attention_mode=_ABSORBED,
        )[0]
        return result
