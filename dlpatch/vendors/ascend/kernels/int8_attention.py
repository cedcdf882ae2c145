"""Attention over an int8 cache.

On A2 and A3 a decode reads the integers. Anything else copies the blocks that it sees to 16 bits, and runs
the kernel of a 16-bit cache on the copy.
"""

from __future__ import annotations

from typing import ClassVar

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Packed
from dlpatch.kernels.ops.attention import AttentionSpec, LatentAttentionSpec, PagedAttention
from dlpatch.kernels.ops.int8_cache import Int8LatentAttention, Int8PagedAttention
from dlpatch.kernels.state import as_stored
from dlpatch.vendors.ascend.kernels.attention import (
    FusedLatentAttention,
    FusedPagedAttention,
    fused_attention,
)
from dlpatch.vendors.ascend.kernels.attention_310p import SplitPagedAttention
from dlpatch.vendors.ascend.kernels.attention_steps import beyond_limits, joined, window_of
from dlpatch.vendors.ascend.kernels.int8_steps import Part, parts_of

__all__ = ["FusedInt8Attention", "FusedInt8LatentAttention", "WidenedInt8Attention"]

_LATENT_BLOCK_SIZE = 128
_BY_TOKEN_AND_HEAD = 3
#: A query of zeros has a scale of 0, which its rope part cannot be divided by.
_LEAST_SCALE = 1e-12


class WidenedInt8Attention(Int8PagedAttention):
    """Copies in every step, as 310P does."""

    _wide_kernel: ClassVar[type[PagedAttention]] = SplitPagedAttention
    _reads_directly: ClassVar[bool] = False

    def __init__(self, spec: AttentionSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._wide = self._wide_kernel(spec, limits)

    @classmethod
    def unsupported(cls, spec: AttentionSpec) -> str | None:
        return cls._wide_kernel.unsupported(spec)

    def prepare(self, scales: Tensor, offsets: Tensor) -> Packed:
        """Appends the two scales in the model's dtype.

        Any offsets follow likewise, and then what the values' offsets add to each head's result.
        """
        spec = self.spec
        steps = scales, offsets, *scales.to(spec.dtype)[:, None]
        if not offsets.cpu().any():
            return steps
        excess = (offsets[1] * steps[3][0]).cpu().repeat_interleave(spec.heads // spec.kv_heads, 0)
        return *steps, *offsets.to(spec.dtype), excess.to(scales.device, spec.dtype)

    def __call__(
        self, query: Tensor, key_cache: Tensor, value_cache: Tensor, steps: Packed, batch: Batch
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query)
        if reason := beyond_limits(batch, key_cache):
            self.fall_back(reason)
            return super().__call__(query, key_cache, value_cache, steps, batch)
        block_size = key_cache.shape[1]
        parts = parts_of(batch, block_size, window_of(self.spec, batch, block_size), self._reads_directly)
        return joined(
            [self._attend(query[part.tokens], key_cache, value_cache, steps, part) for part in parts]
        )

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, steps: Packed, part: Part) -> Tensor:
        assert part.blocks is not None
        copies = [cache.index_select(0, part.blocks).to(query.dtype) for cache in (keys, values)]
        for copy, offset in zip(copies, steps[4:6], strict=False):
            copy.sub_(offset)
        keys, values = (copy.mul_(scale) for copy, scale in zip(copies, steps[2:4], strict=True))
        key, value = (x.flatten(0, 1).index_select(0, part.batch.slots) for x in (keys, values))
        return self._wide(query, key, value, keys, values, part.batch)


def _outside_window(batch: Batch, window: int, block_size: int) -> Tensor:
    """Returns a decode's mask. With an int8 cache, the op silently ignores its own argument for a window."""
    if (name := ("outside window", window)) not in batch.memo:
        room = batch.block_table.shape[1] * block_size
        positions = torch.arange(room, dtype=torch.int32, device=batch.slots.device)
        batch.memo[name] = (positions < (batch.device_kv_lens - window)[:, None])[:, None]
    hidden: Tensor = batch.memo[name]
    return hidden


class FusedInt8Attention(WidenedInt8Attention):
    _wide_kernel = FusedPagedAttention
    _reads_directly = True

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, steps: Packed, part: Part) -> Tensor:
        if part.blocks is not None:
            return super()._attend(query, keys, values, steps, part)
        spec, batch, block_size = self.spec, part.batch, keys.shape[1]
        window = window_of(spec, batch, block_size)
        result = fused_attention(
            query.flatten(1)[:, None],
            keys.flatten(2),
            values.flatten(2),
            layout="BSH",
            heads=(spec.heads, spec.kv_heads),
            scale=spec.scale,
            kv_lens=batch.kv_lens,
            table=batch.block_table,
            scales=(steps[2], steps[3]),
            hidden=_outside_window(batch, window, block_size) if window else None,
        ).view(query.shape)
        # The keys' offsets add the same to all scores of a query, which the softmax removes.
        return result.sub_(steps[6]) if steps[6:] else result


class FusedInt8LatentAttention(Int8LatentAttention):
    """The op reads an int8 latent only with an int8 query, in bfloat16, and in blocks of 128."""

    def __init__(self, spec: LatentAttentionSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self._wide = FusedLatentAttention(spec, limits)

    @classmethod
    def unsupported(cls, spec: LatentAttentionSpec) -> str | None:
        return FusedLatentAttention.unsupported(spec)

    def __call__(
        self,
        query_latent: Tensor,
        query_rope: Tensor,
        latent_cache: Tensor,
        rope_cache: Tensor,
        scale: Tensor,
        batch: Batch,
    ) -> Tensor:
        if not batch:
            return torch.empty_like(query_latent)
        if reason := beyond_limits(batch, latent_cache):
            self.fall_back(reason)
            return super().__call__(query_latent, query_rope, latent_cache, rope_cache, scale, batch)
        block_size, dtype, results = latent_cache.shape[1], self.spec.dtype, []
        tiles = [as_stored(cache, "nz") for cache in (latent_cache, rope_cache)]
        for part in parts_of(
            batch, block_size, None, dtype is torch.bfloat16 and block_size == _LATENT_BLOCK_SIZE
        ):
            query, rope = query_latent[part.tokens], query_rope[part.tokens]
            if part.blocks is None:
                results.append(self._decode(query, rope, tiles[0], tiles[1], scale, part.batch))
                continue
            latents, ropes = (
                x.index_select(0, part.blocks).transpose(1, 2).reshape(len(part.blocks), block_size, 1, -1)
                for x in tiles
            )
            results.append(self._wide(query, rope, latents.to(dtype).mul_(scale), ropes, part.batch))
        return joined(results)

    def _decode(
        self, query: Tensor, rope: Tensor, latents: Tensor, ropes: Tensor, scale: Tensor, batch: Batch
    ) -> Tensor:
        rounded, query_scale = torch_npu.npu_dynamic_quant(query.contiguous())
        query_scale = query_scale.clamp_min(_LEAST_SCALE)
        # The op multiplies the rope's scores by both scales too.
        rope = (rope / (query_scale * scale)[..., None]).to(rope.dtype)
        result: Tensor = torch_npu.npu_fused_infer_attention_score_v2(
            rounded[:, None],
            latents[:, None],
            latents[:, None],
            query_rope=rope.contiguous()[:, None],
            key_rope=ropes[:, None],
            actual_seq_kvlen=list(batch.kv_lens),
            block_table=batch.block_table.contiguous(),
            block_size=_LATENT_BLOCK_SIZE,
            dequant_scale_query=query_scale[:, None],
            dequant_scale_key=scale,
            dequant_scale_value=scale,
            query_quant_mode=_BY_TOKEN_AND_HEAD,
            num_query_heads=self.spec.heads,
            num_key_value_heads=1,
            softmax_scale=self.spec.scale,
            input_layout="BSND",
        )[0]
        return result[:, 0]
