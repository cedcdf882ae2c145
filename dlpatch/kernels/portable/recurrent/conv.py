"""The short convolution."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.portable.base import Portable, cdiv, dense, padded
from dlpatch.kernels.portable.functions import activate
from dlpatch.kernels.portable.recurrent.chains import ROW_ARGUMENTS, chain_from, row_arguments

__all__ = ["KERNELS"]

_TOKENS = 16
_MOST_TOKEN_TILES = 32


@triton.jit(do_not_specialize=ROW_ARGUMENTS)
def _convolve(
    starts: tl.tensor, kv_lens: tl.tensor, reads: tl.tensor, writes: tl.tensor, rows: tl.tensor, x: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, state: tl.tensor, out: tl.tensor, x_stride: tl.tensor,
    slot_stride: tl.tensor, CHANNELS: tl.constexpr, PAST: tl.constexpr, SILU: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The tokens of a chain lie end to end, so they are one run. Only its first program meets the state."""
    first, part = tl.program_id(0), tl.program_id(2)
    stop, has_past = chain_from(starts, kv_lens, reads, writes, rows, first)
    start = tl.load(starts + first)
    count = tl.load(starts + stop) - start
    if part * TOKENS >= count:
        return
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    is_channel = channel < CHANNELS
    inputs = x + start.to(tl.int64) * x_stride + channel
    old = state + tl.load(reads + first).to(tl.int64) * slot_stride + channel
    for begin in range(part * TOKENS, count, tl.num_programs(2) * TOKENS):
        token = begin + tl.arange(0, TOKENS)[:, None]
        inside = (token < count) & is_channel
        total = tl.full([TOKENS, WIDTH], 0.0, tl.float32)
        for tap in tl.static_range(PAST + 1):
            source = token + (tap - PAST)
            seen = tl.load(inputs + source.to(tl.int64) * x_stride, inside & (source >= 0), 0.0).to(
                tl.float32
            )
            if tap < PAST:
                is_old = inside & (source < 0) & (channel < CHANNELS * has_past)
                seen += tl.load(old + (source + PAST) * CHANNELS, is_old, 0.0).to(tl.float32)
            total += seen * tl.load(weight + channel * (PAST + 1) + tap, is_channel, 0.0).to(tl.float32)
        if bias is not None:
            total += tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
        if SILU:
            total = activate(total, "silu")
        tl.store(out + (start + token).to(tl.int64) * CHANNELS + channel, total, inside)
    if part == 0:
        age = tl.arange(0, ROWS)[:, None]
        is_kept = (age < PAST) & is_channel
        for row in range(first, stop):
            end = tl.load(starts + row + 1)
            new = end - tl.load(starts + row)
            # Each row shifts the state that the row before it has left.
            before = state + tl.load(reads + row).to(tl.int64) * slot_stride + channel
            is_shifted = is_kept & (age + new < PAST * tl.minimum(has_past + row - first, 1))
            shifted = tl.load(before + tl.minimum(age + new, PAST) * CHANNELS, is_shifted, 0.0)
            latest = (end - PAST + age).to(tl.int64)
            added = tl.load(x + latest * x_stride + channel, is_kept & (age + new >= PAST), 0.0)
            # Other threads read what this one writes, both before and after.
            tl.debug_barrier()
            after = state + tl.load(writes + row).to(tl.int64) * slot_stride + channel
            tl.store(after + age * CHANNELS, tl.where(age + new < PAST, shifted, added), is_kept)
            tl.debug_barrier()


class CausalConv1d(Portable, contracts.CausalConv1d):
    @classmethod
    def too_large(cls, spec: contracts.ConvSpec) -> str | None:
        return f"the Triton kernel has at most {_TOKENS} taps" if spec.width > _TOKENS else None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, batch: Batch) -> Tensor:
        spec, x, out = self.spec, dense(x), x.new_empty(x.shape)
        if batch:
            # The first tile has every token that sees the state, unless it is the only program.
            tokens = 1 if batch.is_decode else _TOKENS
            parts = min(cdiv(max(batch.query_lens), _TOKENS), _MOST_TOKEN_TILES)
            width = min(padded(spec.channels), 256)
            _convolve[len(batch), cdiv(spec.channels, width), parts](
                *row_arguments(batch), x, weight.contiguous(), None if bias is None else dense(bias),
                state, out, x.stride(0), state.stride(0),
                spec.channels, spec.width - 1, spec.silu, tokens, padded(spec.width - 1), width,
            )  # fmt: skip
        return out


KERNELS = (CausalConv1d,)
