"""Addresses in a paged cache of any layout, and the writes to it."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts, state
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.limits import CacheLayout
from dlpatch.kernels.op import Packed
from dlpatch.kernels.portable.base import Portable, cdiv, dense, padded
from dlpatch.kernels.portable.functions import nearest

__all__ = ["KERNELS", "channel_offsets", "run_of"]


def run_of(cache: Tensor, layout: CacheLayout) -> int:
    """Returns how many of a token's values lie together. Every layout is [runs, block_size, run]."""
    stored = state.as_stored(cache, layout)
    return int(cache.shape[2] * cache.shape[3] if stored is cache else stored.shape[3])


@triton.jit
def channel_offsets(
    head: tl.tensor, channel: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Returns where a block's first token has these values. Each later token has them RUN further on."""
    if RUN % DIM == 0:
        # In this form the compiler sees that a head is contiguous, and loads it in vectors.
        offsets = head // (RUN // DIM) * (BLOCK * RUN) + head % (RUN // DIM) * DIM + channel
    else:
        value = head * DIM + channel
        offsets = value // RUN * (BLOCK * RUN) + value % RUN
    return offsets


@triton.jit
def _store(
    x: tl.tensor, cache: tl.tensor, scales: tl.tensor, zeros: tl.tensor, slot: tl.tensor, head: tl.tensor,
    head_stride: tl.tensor, block_stride: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, WIDTH)[None, :]
    inside = (head < HEADS) & (channel < DIM)
    values = tl.load(x + head.to(tl.int64) * head_stride + channel, inside, 0.0)
    if scales is not None:
        steps = tl.div_rn(values.to(tl.float32), tl.load(scales + head * DIM + channel, inside, 1.0))
        values = nearest(steps + tl.load(zeros + head * DIM + channel, inside, 0.0))
        values = tl.minimum(tl.maximum(values, -128.0), 127.0)
    token = cache + slot // BLOCK * block_stride + slot % BLOCK * RUN
    tl.store(token + channel_offsets(head, channel, DIM, BLOCK, RUN), values, inside)


@triton.jit(do_not_specialize=["slots"])
def _write(
    slots: tl.tensor, a: tl.tensor, a_cache: tl.tensor, a_scales: tl.tensor, a_zeros: tl.tensor,
    a_token: tl.tensor, a_head: tl.tensor, a_block: tl.tensor, A_DIM: tl.constexpr, A_RUN: tl.constexpr,
    A_WIDTH: tl.constexpr, b: tl.tensor, b_cache: tl.tensor, b_scales: tl.tensor, b_zeros: tl.tensor,
    b_token: tl.tensor, b_head: tl.tensor, b_block: tl.tensor, B_DIM: tl.constexpr, B_RUN: tl.constexpr,
    B_WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot, head = tl.load(slots + token).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    _store(
        a + token * a_token, a_cache, a_scales, a_zeros, slot, head, a_head, a_block,
        HEADS, A_DIM, BLOCK, A_RUN, A_WIDTH,
    )  # fmt: skip
    if b is not None:
        _store(
            b + token * b_token, b_cache, b_scales, b_zeros, slot, head, b_head, b_block,
            HEADS, B_DIM, BLOCK, B_RUN, B_WIDTH,
        )  # fmt: skip


class _Write(Portable):
    def _run(self, batch: Batch, *pairs: tuple[Tensor, Tensor], steps: Packed | None = None) -> None:
        """Stores one or two tensors, each in its cache. `steps` are the scales and offsets of int8."""
        tokens, (_, block_size, heads, dim) = len(batch.slots), pairs[0][1].shape
        if not tokens:
            return
        sides: list[list[object]] = [[None] * 10] * 2
        for side, (x, cache) in enumerate(pairs):
            x, size = dense(x.reshape(tokens, *cache.shape[2:])), cache.shape[3]
            rounding = [part[side].contiguous() for part in steps[:2]] if steps else [None, None]
            sizes = size, run_of(cache, self.limits.cache_layout), padded(size)
            sides[side] = [x, cache, *rounding, *x.stride()[:2], cache.stride(0), *sizes]
        rows = min(padded(heads), max(1, 1024 // padded(dim)))
        _write[tokens, cdiv(heads, rows)](dense(batch.slots), *sides[0], *sides[1], heads, block_size, rows)


class CacheWrite(_Write, contracts.CacheWrite):
    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, batch: Batch
    ) -> None:
        self._run(batch, (key, key_cache), (value, value_cache))


class Int8CacheWrite(_Write, contracts.Int8CacheWrite):
    def __call__(
        self, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, steps: Packed, batch: Batch
    ) -> None:
        self._run(batch, (key, key_cache), (value, value_cache), steps=steps)


class LatentCacheWrite(_Write, contracts.LatentCacheWrite):
    def __call__(
        self, latent: Tensor, rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, batch: Batch
    ) -> None:
        self._run(batch, (latent, latent_cache), *([(rope, rope_cache)] if rope.shape[-1] else []))


class IndexCacheWrite(_Write, contracts.IndexCacheWrite):
    def __call__(self, key: Tensor, key_cache: Tensor, batch: Batch) -> None:
        self._run(batch, (key, key_cache))


KERNELS = (CacheWrite, Int8CacheWrite, LatentCacheWrite, IndexCacheWrite)
