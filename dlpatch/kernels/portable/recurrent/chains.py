"""Finds the rows that continue one another, on the device."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.portable.base import dense

__all__ = ["ROW_ARGUMENTS", "chain_from", "row_arguments"]

#: The first parameters of each recurrent kernel. They vary by step, and must not cause a compilation.
ROW_ARGUMENTS = ["starts", "kv_lens", "reads", "writes", "rows"]


def row_arguments(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    assert batch.state_reads is not None and batch.state_writes is not None, "The batch has no state slots."
    slots = dense(batch.state_reads), dense(batch.state_writes)
    return batch.device_query_starts, batch.device_kv_lens, *slots, len(batch)


@triton.jit
def _has_past(starts: tl.tensor, kv_lens: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(kv_lens + row) > tl.load(starts + row + 1) - tl.load(starts + row)


@triton.jit
def _follows(
    starts: tl.tensor, kv_lens: tl.tensor, reads: tl.tensor, writes: tl.tensor, rows: tl.tensor,
    row: tl.tensor,
) -> tl.tensor:  # fmt: skip
    own = tl.minimum(row, rows - 1)
    is_linked = tl.load(reads + own) == tl.load(writes + tl.maximum(own - 1, 0))
    return (row > 0) & (row < rows) & is_linked & _has_past(starts, kv_lens, own)


@triton.jit
def chain_from(
    starts: tl.tensor, kv_lens: tl.tensor, reads: tl.tensor, writes: tl.tensor, rows: tl.tensor,
    first: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the row after the chain that begins at `first`, and 1 if that row has a state to read, or 0.

    The chain is empty if `first` continues an earlier row.
    """
    begins = _follows(starts, kv_lens, reads, writes, rows, first) == 0
    stop = first + begins.to(tl.int32)
    while begins & _follows(starts, kv_lens, reads, writes, rows, stop):
        stop += 1
    # A number, because the interpreter cannot broadcast a single comparison into a mask.
    return stop, _has_past(starts, kv_lens, first).to(tl.int32)
