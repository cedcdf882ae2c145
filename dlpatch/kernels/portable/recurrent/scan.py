"""Mamba's selective scan, token by token."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.portable.base import Portable, cdiv, dense, padded
from dlpatch.kernels.portable.functions import softplus
from dlpatch.kernels.portable.recurrent.chains import ROW_ARGUMENTS, chain_from, row_arguments

__all__ = ["KERNELS"]

_STATE_VALUES = 4096


@triton.jit(do_not_specialize=ROW_ARGUMENTS)
def _scan(
    starts: tl.tensor, kv_lens: tl.tensor, reads: tl.tensor, writes: tl.tensor, rows: tl.tensor, x: tl.tensor,
    dt: tl.tensor, b: tl.tensor, c: tl.tensor, a: tl.tensor, d: tl.tensor, dt_bias: tl.tensor,
    state: tl.tensor, out: tl.tensor, x_token: tl.tensor, x_head: tl.tensor, dt_token: tl.tensor,
    dt_head: tl.tensor, b_token: tl.tensor, b_group: tl.tensor, c_token: tl.tensor, c_group: tl.tensor,
    slot_stride: tl.tensor, GROUPS: tl.constexpr, LINES: tl.constexpr, HEAD_DIM: tl.constexpr,
    SIZE: tl.constexpr, BY_CHANNEL: tl.constexpr, LOWEST: tl.constexpr, HIGHEST: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Takes ROWS of a group's LINES, which are its heads' channels end to end, through a chain."""
    first, group = tl.program_id(0), tl.program_id(1).to(tl.int64)
    stop, has_past = chain_from(starts, kv_lens, reads, writes, rows, first)
    if stop == first:
        return
    in_group, channel = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    is_line, is_channel = in_group < LINES, channel < SIZE
    line = group * LINES + in_group
    head, inside = line // HEAD_DIM, is_line[:, None] & is_channel
    own = state + line[:, None] * SIZE + channel
    is_read = inside & (channel < SIZE * has_past)
    memory = tl.load(own + tl.load(reads + first).to(tl.int64) * slot_stride, is_read, 0.0)
    if BY_CHANNEL:
        rate = tl.load(a + head[:, None] * SIZE + channel, inside, 0.0).to(tl.float32)
    else:
        rate = tl.load(a + head, is_line, 0.0).to(tl.float32)[:, None]
    skip = tl.load(d + head, is_line, 0.0).to(tl.float32)
    shift = tl.load(dt_bias + head, is_line, 0.0).to(tl.float32)
    inputs, steps = x + head * x_head + line % HEAD_DIM, dt + head * dt_head
    # No thread may write the state while another has yet to read it.
    tl.debug_barrier()
    for row in range(first, stop):
        current = memory.to(tl.float32)
        for index in range(tl.load(starts + row), tl.load(starts + row + 1)):
            token = tl.cast(index, tl.int64)
            given = tl.load(inputs + token * x_token, is_line, 0.0).to(tl.float32)
            step = softplus(tl.load(steps + token * dt_token, is_line, 0.0).to(tl.float32) + shift)
            if LOWEST is not None:
                step = tl.minimum(tl.maximum(step, LOWEST), HIGHEST)
            k = tl.load(b + token * b_token + group * b_group + channel, is_channel, 0.0).to(tl.float32)
            q = tl.load(c + token * c_token + group * c_group + channel, is_channel, 0.0).to(tl.float32)
            current = current * tl.exp(rate * step[:, None]) + (step * given)[:, None] * k
            tl.store(out + token * (GROUPS * LINES) + line, tl.sum(current * q, 1) + skip * given, is_line)
        memory = current.to(memory.dtype)
        tl.store(own + tl.load(writes + row).to(tl.int64) * slot_stride, memory, inside)


class SelectiveScan(Portable, contracts.SelectiveScan):
    @classmethod
    def too_large(cls, spec: contracts.ScanSpec) -> str | None:
        is_wide = spec.state_size > _STATE_VALUES
        return f"the Triton kernel takes a state size of at most {_STATE_VALUES}" if is_wide else None

    def __call__(
        self, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor,
        state: Tensor, batch: Batch,
    ) -> Tensor:  # fmt: skip
        spec, out = self.spec, x.new_empty(x.shape)
        if batch:
            inputs = dense(x), dt, dense(b), dense(c)
            lines, width = spec.heads * spec.head_dim // spec.groups, padded(spec.state_size)
            height = min(padded(lines), _STATE_VALUES // width, 64)
            bounds = map(float, spec.dt_limit) if spec.dt_limit else (None, None)
            _scan[len(batch), spec.groups, cdiv(lines, height)](
                *row_arguments(batch), *inputs, a.contiguous(), dense(d), dense(dt_bias), state, out,
                *(stride for each in inputs for stride in each.stride()[:2]), state.stride(0),
                spec.groups, lines, spec.head_dim, spec.state_size, spec.decay_by_channel, *bounds,
                height, width,
            )  # fmt: skip
        return out


KERNELS = (SelectiveScan,)
