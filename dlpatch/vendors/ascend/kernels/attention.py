"""Attention on A2 and A3, through npu_fused_infer_attention_score.

One packed call (TND) serves a whole step where CANN takes it. Elsewhere the decodes share a call (BSH), and
each prefill has its own (BSND).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels import state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.ops.attention import (
    AttentionSpec,
    LatentAttention,
    LatentAttentionSpec,
    PagedAttention,
    VisionAttention,
    VisionAttentionSpec,
)
from dlpatch.kernels.transfer import upload
from dlpatch.vendors.ascend.chips import is_known
from dlpatch.vendors.ascend.graph import lengths_become
from dlpatch.vendors.ascend.installation import cann
from dlpatch.vendors.ascend.kernels.attention_steps import (
    aligned,
    beyond_limits,
    equal_runs,
    head_rules,
    hidden_keys,
    joined,
    latent_rules,
    padded_heads,
    size_rule,
    visible_blocks,
    window_of,
)
from dlpatch.vendors.ascend.kernels.support import attention_bounds, release, unsupported

__all__ = ["FusedLatentAttention", "FusedPagedAttention", "FusedVisionAttention", "fused_attention"]

_OP = "npu_fused_infer_attention_score"
_FULL, _CAUSAL, _BAND = 0, 3, 4
_UNBOUNDED = 2147483647
_MASK_SIZE = 2048
_MAX_GROUP = 64
#: The head sizes that every release packs.
_USUAL_SIZES = (64, 128)
_LATENT_QUERIES = 16


@cache
def _causal_mask(device: torch.device) -> Tensor:
    """Returns the mask, which is true above the diagonal. The op tiles it over any length."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu_(1)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    layout: str,
    heads: tuple[int, int],
    scale: float,
    mode: int = _FULL,
    before: int = _UNBOUNDED,
    query_ends: list[int] | None = None,
    kv_lens: Sequence[int] | None = None,
    table: Tensor | None = None,
    ropes: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    scales: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    hidden: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    logs: list[Tensor] | None = None,
) -> Tensor:
    """Calls the op. `scales` are those of int8 keys and values, and `hidden` is the call's own mask.

    `logs` gains the log of each softmax's denominator.
    """
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    mask, after = hidden if mode == _FULL else _causal_mask(query.device), 0 if mode == _BAND else _UNBOUNDED
    # Cumulative too without a block table, but one for each sequence with it.
    lengths = query_ends if kv_lens is None else list(kv_lens)
    table, block_size = (None, 0) if table is None else (table.contiguous(), key.shape[1])
    result: Tensor
    if sinks is not None and _takes_sinks(query, layout):
        result, _ = torch_npu.npu_fused_infer_attention_score_v2(
            query,
            key,
            value,
            learnable_sink=sinks.to(query.dtype),
            input_layout=layout,
            num_query_heads=heads[0],
            num_key_value_heads=heads[1],
            softmax_scale=scale,
            sparse_mode=mode,
            atten_mask=mask,
            pre_tokens=before,
            next_tokens=after,
            actual_seq_qlen=query_ends,
            actual_seq_kvlen=lengths,
            block_table=table,
            block_size=block_size,
        )
        return result
    result, log_sums = torch_npu.npu_fused_infer_attention_score(
        query,
        key,
        value,
        pse_shift=bias,
        query_rope=ropes[0],
        key_rope=ropes[1],
        key_antiquant_scale=scales[0],
        value_antiquant_scale=scales[1],
        input_layout=layout,
        num_heads=heads[0],
        num_key_value_heads=heads[1],
        scale=scale,
        sparse_mode=mode,
        atten_mask=mask,
        pre_tokens=before,
        next_tokens=after,
        actual_seq_lengths=query_ends,
        actual_seq_lengths_kv=lengths,
        block_table=table,
        block_size=block_size,
        softmax_lse_flag=sinks is not None or logs is not None,
    )
    if logs is not None:
        logs.append(log_sums)
    if sinks is None:
        return result
    # A sink only takes its share of the softmax from the keys.
    shares = ((log_sums if layout == "TND" else log_sums.transpose(1, 2)) - sinks[:, None]).sigmoid()
    result.view(*shares.shape[:-1], -1).mul_(shares)
    return result


def _takes_sinks(query: Tensor, layout: str) -> bool:
    """Says whether the op itself takes the sinks. They must be bfloat16, which is too coarse for float16."""
    fits = layout == "TND" and query.dtype is torch.bfloat16 and query.shape[-1] in _USUAL_SIZES
    return fits and attention_bounds().packs_sinks


def _packs_usual_size(dtype: torch.dtype, size: int, sequences: int) -> bool:
    bounds = attention_bounds()
    takes_dtype = bounds.packs_freely or dtype is torch.bfloat16
    return takes_dtype and size in _USUAL_SIZES and sequences <= bounds.max_sequences


class FusedPagedAttention(PagedAttention):
    obeys_tree_mask = True

    @classmethod
    def unsupported(cls, spec: AttentionSpec) -> str | None:
        return unsupported(spec, _OP, *head_rules(spec, _MAX_GROUP))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query)
        if reason := self.unfit_step(batch, key_cache):
            self.fall_back(reason)
            return super().__call__(query, key, value, key_cache, value_cache, batch)
        return self.attend(query, key, value, key_cache, value_cache, batch)

    def unfit_step(self, batch: Batch, paged: Tensor) -> str | None:
        """Returns why the op cannot run this step."""
        window = window_of(self.spec, batch, paged.shape[1])
        # An unpacked decode gives its window in an argument that later releases silently ignore.
        honours_window = is_known(cann().version) and not attention_bounds().packs_any_size_in_window
        if (
            window
            and batch.tree_mask is None
            and not honours_window
            and 1 in batch.query_lens
            and not self.is_packed(batch, paged, window)
        ):
            return "decode beyond the sliding window, with this block size and version of CANN"
        return beyond_limits(batch, paged)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        spec, window = self.spec, window_of(self.spec, batch, key_cache.shape[1])
        caches = key_cache.flatten(2), value_cache.flatten(2)
        if batch.tree_mask is not None:
            return self._in_trees(query, caches, batch.by_token(), window, sinks)
        if not self.is_packed(batch, key_cache, window):
            return self._unpacked(query, caches, batch, window, sinks)
        # Other sizes are packed only with grouped heads, so a head that is alone gets a twin.
        twins = spec.head_dim not in _USUAL_SIZES and spec.heads == spec.kv_heads
        if twins:
            query = query[:, :, None].expand(-1, -1, 2, -1).flatten(1, 2)
            sinks = None if sinks is None else sinks[:, None].expand(-1, 2).flatten()
        result = fused_attention(
            query,
            *((key, value) if batch.is_fresh else caches),
            layout="TND",
            heads=(query.shape[1], spec.kv_heads),
            scale=spec.scale,
            mode=_BAND if window else _FULL if batch.is_decode else _CAUSAL,
            before=window - 1 if window else _UNBOUNDED,
            query_ends=batch.query_starts[1:],
            kv_lens=None if batch.is_fresh else batch.kv_lens,
            table=None if batch.is_fresh else batch.block_table,
            sinks=sinks,
        )
        return result[:, ::2].contiguous() if twins else result

    def is_packed(self, batch: Batch, paged: Tensor, window: int | None) -> bool:
        """Says whether one call in TND serves the step."""
        spec, bounds, (blocks, block_size) = self.spec, attention_bounds(), paged.shape[:2]
        if spec.head_dim not in _USUAL_SIZES:
            grouped = bounds.packs_any_size and spec.heads > spec.kv_heads
            return (bounds.packs_any_size_in_window if window else grouped) and block_size == 128
        if bounds.packs_freely:
            return True
        # A graph cannot know how many blocks its replays will name.
        if batch.is_decode or not _packs_usual_size(spec.dtype, spec.head_dim, len(batch)):
            return False
        return batch.is_fresh or sum(-(-length // block_size) for length in batch.kv_lens) <= blocks

    def _in_trees(
        self,
        query: Tensor,
        caches: tuple[Tensor, Tensor],
        rows: Batch,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Decodes each draft with a mask of its own, which the packed call does not take."""
        spec, hidden = self.spec, hidden_keys(rows, window, caches[0].shape[1])
        attend = partial(fused_attention, heads=(spec.heads, spec.kv_heads), scale=spec.scale, sinks=sinks)
        results = [
            attend(
                query[part].flatten(1)[:, None],
                *caches,
                layout="BSH",
                kv_lens=rows.kv_lens[part],
                table=rows.block_table[part],
                hidden=hidden[part],
            )
            for part, _ in equal_runs(rows.query_lens, attention_bounds().max_sequences)
        ]
        return joined(results).view(query.shape)

    def _unpacked(
        self,
        query: Tensor,
        caches: tuple[Tensor, Tensor],
        batch: Batch,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        spec, block_size = self.spec, caches[0].shape[1]
        attend = partial(fused_attention, heads=(spec.heads, spec.kv_heads), scale=spec.scale, sinks=sinks)
        results = []
        for sequences, tokens in equal_runs(batch.query_lens, attention_bounds().max_sequences):
            new, table, totals = (
                batch.query_lens[sequences.start],
                batch.block_table[sequences],
                batch.kv_lens[sequences],
            )
            if new == 1:
                # Here `before` counts the token itself.
                rows = query[tokens].flatten(1)[:, None]
                result = attend(
                    rows, *caches, layout="BSH", before=window or _UNBOUNDED, kv_lens=totals, table=table
                )
                results.append(result.view(-1, *query.shape[1:]))
                continue
            for rows, row, total in zip(query[tokens].split(new), table, totals, strict=True):
                columns = visible_blocks(new, total, window, block_size)
                result = attend(
                    rows[None],
                    *caches,
                    layout="BSND",
                    mode=_BAND if window else _CAUSAL,
                    before=window - 1 if window else _UNBOUNDED,
                    kv_lens=[total - columns.start * block_size],
                    table=row[None, columns],
                )
                results.append(result[0])
        return joined(results)


def _in_pieces(batch: Batch) -> tuple[list[int], list[int], Tensor]:
    """Cuts each prefill into sequences of few queries. Returns their queries, their keys and their table."""
    if batch.is_decode:
        return list(batch.query_lens), list(batch.kv_lens), batch.block_table
    if "latent pieces" not in batch.memo:
        pieces = [
            (index, min(_LATENT_QUERIES, new - start), min(total - new + start + _LATENT_QUERIES, total))
            for index, (new, total) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True))
            for start in range(0, new, _LATENT_QUERIES)
        ]
        owners, query_lens, kv_lens = map(list, zip(*pieces, strict=True))
        table = batch.block_table.index_select(0, upload(owners, batch.block_table.device, torch.int32))
        batch.memo["latent pieces"] = query_lens, kv_lens, table
    result: tuple[list[int], list[int], Tensor] = batch.memo["latent pieces"]
    return result


class FusedLatentAttention(LatentAttention):
    """CANN 8.3 takes 16 queries a sequence, and later releases are known to be used with no more."""

    obeys_tree_mask = True

    @classmethod
    def unsupported(cls, spec: LatentAttentionSpec) -> str | None:
        return unsupported(spec, _OP, *latent_rules(spec))

    def __call__(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query_latent)
        reason = beyond_limits(batch, latent_cache)
        if batch.tree_mask is not None and release() < (8, 5):
            reason = "a tree of drafts needs a latent's log-sum-exp, which CANN gives only from 8.5 on"
        if reason:
            self.fall_back(reason)
            return super().__call__(query_latent, query_rope, latent_cache, rope_cache, batch)
        if batch.tree_mask is not None:
            return self._in_trees(query_latent, query_rope, latent_cache, rope_cache, batch.by_token())
        query_lens, kv_lens, table = _in_pieces(batch)
        latents, most = latent_cache.flatten(2), attention_bounds().max_sequences
        results, start = [], 0
        for first in range(0, len(query_lens), most):
            pieces = slice(first, first + most)
            ends = list(accumulate(query_lens[pieces]))
            tokens, start = slice(start, start + ends[-1]), start + ends[-1]
            result = fused_attention(
                query_latent[tokens],
                latents,
                latents,
                layout="TND",
                heads=(self.spec.heads, 1),
                scale=self.spec.scale,
                mode=_FULL if batch.is_decode else _CAUSAL,
                query_ends=ends,
                kv_lens=kv_lens[pieces],
                table=table[pieces],
                ropes=(query_rope[tokens].contiguous(), rope_cache.flatten(2)),
            )
            results.append(result)
        return joined(results)

    def _in_trees(
        self, query_latent: Tensor, query_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, rows: Batch
    ) -> Tensor:
        """The op takes no mask with a latent. So it attends up to the mask, and torch adds the rest."""
        assert rows.tree_mask is not None
        spec, latents, width = self.spec, latent_cache.flatten(2), rows.tree_mask.shape[1]
        attend = partial(fused_attention, layout="BNSD", heads=(spec.heads, 1), scale=spec.scale)

        def before_mask(kv_lens: Sequence[int]) -> list[int]:
            return [max(length - width, 1) for length in kv_lens]

        logs: list[Tensor] = []
        with lengths_become(before_mask):
            older = [
                attend(
                    query_latent[part, :, None],
                    latents,
                    latents,
                    ropes=(query_rope[part, :, None].contiguous(), rope_cache.flatten(2)),
                    kv_lens=before_mask(rows.kv_lens[part]),
                    table=rows.block_table[part],
                    logs=logs,
                )
                for part, _ in equal_runs(rows.query_lens, attention_bounds().max_sequences)
            ]
        places = rows.device_positions[:, None] - torch.arange(width, device=latents.device)
        values, ropes = (
            state.read(cache, rows.block_table, places.clamp(min=0), self.limits.cache_layout)[
                :, :, 0
            ].float()
            for cache in (latent_cache, rope_cache)
        )
        scores = (query_latent.float() @ values.mT + query_rope.float() @ ropes.mT) * spec.scale
        scores.masked_fill_((rows.tree_mask | (places < 1))[:, None], -torch.inf)
        shares = torch.cat((joined(logs).view(*scores.shape[:2], 1), scores), -1).softmax(-1)
        mixed = joined(older).view(query_latent.shape) * shares[..., :1] + shares[..., 1:] @ values
        return mixed.to(query_latent.dtype)


class FusedVisionAttention(VisionAttention):
    @classmethod
    def unsupported(cls, spec: VisionAttentionSpec) -> str | None:
        return unsupported(spec, _OP, size_rule(spec.heads, aligned(spec.head_dim)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int]) -> Tensor:
        if not len(query):
            return torch.empty_like(query)
        spec = self.spec
        attend = partial(fused_attention, heads=(spec.heads, spec.heads), scale=spec.scale)
        usual = next((size for size in _USUAL_SIZES if size >= spec.head_dim), 0)
        runs = list(equal_runs(lengths, attention_bounds().max_sequences))
        # Wider heads cost more, which pays only if it saves calls.
        if _packs_usual_size(spec.dtype, usual, len(lengths)) and (len(runs) > 1 or usual == spec.head_dim):
            padded = padded_heads(usual, query, key, value)
            results = [attend(*padded, layout="TND", query_ends=list(accumulate(lengths)))]
        else:
            padded, results = padded_heads(aligned(spec.head_dim), query, key, value), []
            for images, tokens in runs:
                rows = (x[tokens].unflatten(0, (-1, lengths[images.start])) for x in padded)
                results.append(attend(*rows, layout="BSND").flatten(0, 1))
        return joined(results)[..., : spec.head_dim].contiguous()
