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
from dlpatch.kernels.ops.sparse.int8 import Int8IndexTopK, Int8SparseLatentAttention, latent_tile
from dlpatch.vendors.ascend.kernels.attention_steps import joined, latent_rules
from dlpatch.vendors.ascend.kernels.support import release, unsupported

__all__ = ["FusedInt8SparseAttention", "FusedSparseAttention", "NpuIndexTopK", "NpuInt8IndexTopK"]

_CAUSAL = 3
_ABSORBED = 2
_MAX_TOP_K = 2048
_MAX_HEADS = 64
_BY_TOKEN_AND_HEAD, _BY_TILE = 0, 2
_SCALES_IN_THE_CACHE = 1
#: A graph scores all that its table can hold. Beyond this, launching each op from the host costs less.
_MAX_PLAIN_GRAPH_CONTEXT = 32768
_KEYS_AT_ONCE = 1 << 18


def _unfit(spec: IndexSpec, op: str) -> str | None:
    return unsupported(
        spec,
        op,
        (spec.head_dim == 128, f"a head size of 128, not {spec.head_dim}"),
        (spec.heads <= _MAX_HEADS, f"at most {_MAX_HEADS} heads"),
        (spec.top_k <= _MAX_TOP_K, f"at most {_MAX_TOP_K} positions"),
    )


def _scores_together(key_cache: Tensor, batch: Batch) -> bool:
    room = batch.block_table.shape[1] * key_cache.shape[1]
    return batch.is_decode and not (batch.static and room > _MAX_PLAIN_GRAPH_CONTEXT)


def _in_torch(
    spec: IndexSpec,
    query: Tensor,
    weights: Tensor,
    key_cache: Tensor,
    batch: Batch,
    key_scales: Tensor | None = None,
) -> Tensor:
    blocks, block_size = key_cache.shape[:2]
    used = batch.block_table.shape[1] if batch.static else -(-max(batch.kv_lens) // block_size)
    # The entries after a sequence's end may be anything.
    table, room = batch.block_table[:, :used].clamp(0, blocks - 1), used * block_size
    is_unused = torch.arange(room, dtype=torch.int32, device=query.device) >= batch.device_kv_lens[:, None]
    step, results = max(1, _KEYS_AT_ONCE // room), []
    for rows in (slice(first, first + step) for first in range(0, len(batch), step)):
        ids = table[rows].flatten()
        keys = key_cache.index_select(0, ids).view(-1, room, spec.head_dim)
        scores = (weights[rows, None].float() @ (query[rows].float() @ keys.float().mT).relu_())[:, 0]
        if key_scales is not None:
            scores = scores * key_scales.index_select(0, ids).view(-1, room)
        best, positions = scores.masked_fill(is_unused[rows], -torch.inf).topk(min(spec.top_k, room))
        results.append(positions.int().masked_fill(best == -torch.inf, -1))
    return functional.pad(joined(results), (0, max(0, spec.top_k - room)), value=-1)


class NpuIndexTopK(IndexTopK):
    """Where the op does not serve, decodes are still scored together, in a way that a graph can record."""

    def __init__(self, spec: IndexSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._unfit = _unfit(spec, "npu_lightning_indexer")

    def __call__(self, query: Tensor, weights: Tensor, key_cache: Tensor, batch: Batch) -> Tensor:
        if not batch:
            return query.new_empty(0, self.spec.top_k, dtype=torch.int32)
        # A cache of pooled keys has fewer in a block than the device's own block sizes.
        if self._unfit or key_cache.shape[1] % 16:
            reason = self._unfit or "npu_lightning_indexer takes blocks of 16 * n keys"
            fallbacks.record(self.name, reason, summary=f"{self.name} uses torch's ops")
            if _scores_together(key_cache, batch):
                return _in_torch(self.spec, query, weights, key_cache, batch)
            return super().__call__(query, weights, key_cache, batch)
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


class NpuInt8IndexTopK(Int8IndexTopK):
    """It does without its op as `NpuIndexTopK` does."""

    def __init__(self, spec: IndexSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._unfit = _unfit(spec, "npu_quant_lightning_indexer")
        # Earlier releases take exactly that many heads. One with a weight of zero changes no score.
        self._added_heads = _MAX_HEADS - spec.heads if release() < (9, 1) else 0

    def __call__(
        self,
        query: Tensor,
        query_scales: Tensor,
        weights: Tensor,
        key_cache: Tensor,
        scale_cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        if not batch:
            return query.new_empty(0, self.spec.top_k, dtype=torch.int32)
        key_scales = scale_cache.flatten(2).view(torch.float16)
        if self._unfit or key_cache.shape[1] % 16:
            reason = self._unfit or "npu_quant_lightning_indexer takes blocks of 16 * n keys"
            fallbacks.record(self.name, reason, summary=f"{self.name} uses torch's ops")
            if _scores_together(key_cache, batch):
                return _in_torch(self.spec, query, weights * query_scales, key_cache, batch, key_scales)
            return super().__call__(query, query_scales, weights, key_cache, scale_cache, batch)
        weights, query_scales = weights.half(), query_scales.half()
        if added := self._added_heads:
            query = functional.pad(query, (0, 0, 0, added))
            weights, query_scales = (functional.pad(x, (0, added)) for x in (weights, query_scales))
        positions: Tensor = torch_npu.npu_quant_lightning_indexer(
            query.contiguous(),
            key_cache,
            weights.contiguous(),
            query_scales.contiguous(),
            key_scales,
            query_quant_mode=_BY_TOKEN_AND_HEAD,
            key_quant_mode=_BY_TOKEN_AND_HEAD,
            actual_seq_lengths_query=batch.device_query_starts[1:],
            actual_seq_lengths_key=batch.device_kv_lens,
            block_table=batch.block_table.contiguous(),
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=self.spec.top_k,
            sparse_mode=_CAUSAL,
        )
        return positions[:, 0]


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


class FusedInt8SparseAttention(Int8SparseLatentAttention):
    @classmethod
    def unsupported(cls, spec: SparseLatentAttentionSpec) -> str | None:
        return unsupported(spec, "npu_kv_quant_sparse_flash_attention", *latent_rules(spec))

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, cache: Tensor, indices: Tensor, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query_latent)
        result: Tensor = torch_npu.npu_kv_quant_sparse_flash_attention(
            torch.cat((query_latent, query_rope), -1),
            cache,
            cache,
            indices.contiguous()[:, None],
            self.spec.scale,
            key_quant_mode=_BY_TILE,
            value_quant_mode=_BY_TILE,
            block_table=batch.block_table.contiguous(),
            actual_seq_lengths_query=batch.device_query_starts[1:],
            actual_seq_lengths_kv=batch.device_kv_lens,
            sparse_block_size=1,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=_CAUSAL,
            attention_mode=_ABSORBED,
            quant_scale_repo_mode=_SCALES_IN_THE_CACHE,
            tile_size=latent_tile(self.spec),
            rope_head_dim=self.spec.rope_dim,
        )
        return result
