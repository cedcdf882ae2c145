"""Turns vLLM's description of a step into a `Batch`. It does not import vLLM."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata

__all__ = ["SPARE_BLOCK", "build_batch", "split_in_two", "valid_slots"]

#: vLLM's block pool gives this block to no request, so padding and idle steps may write to it.
SPARE_BLOCK = 0


def valid_slots(slots: Tensor) -> Tensor:
    """Sends the tokens that vLLM pads with -1 to the spare block."""
    return slots.clamp(min=0).int()


def build_batch(
    step: CommonAttentionMetadata, kv_lens: Sequence[int], block_size: int, max_verified: int
) -> Batch:
    """Returns the batch, in which up to `max_verified` tokens after cached ones are a row each.

    As rows of one token, drafts keep the step a decode: graphs apply, and they may share a batch.
    """
    query_lens = [stop - start for start, stop in pairwise(step.query_start_loc_cpu.tolist())]
    table = step.block_table_tensor[: len(query_lens), : -(-max(kv_lens) // block_size)]
    slots = valid_slots(step.slot_mapping[: sum(query_lens)])
    if max_verified == 1 or len(slots) == len(query_lens):
        return Batch(query_lens, kv_lens, table.contiguous(), slots)
    rows: list[tuple[int, int, int]] = []
    for request, (new, total) in enumerate(zip(query_lens, kv_lens, strict=True)):
        if not step.causal:
            # Each token is written before any is read, so each row sees the whole block of drafts.
            rows += [(request, 1, total)] * new
        elif new <= max_verified and new < total:
            rows += [(request, 1, length) for length in range(total - new + 1, total + 1)]
        else:
            rows.append((request, new, total))
    requests, new_tokens, totals = map(list, zip(*rows, strict=True))
    return Batch(new_tokens, totals, table[upload(requests, table.device)], slots)


def split_in_two(batch: Batch) -> tuple[Batch, Batch]:
    """Splits a batch between the sequences nearest to its middle token. A single sequence is split itself."""
    starts, new, totals, table = batch.query_starts, batch.query_lens, batch.kv_lens, batch.block_table
    if len(batch) == 1:
        row = new[0] // 2
        first = Batch([row], [totals[0] - new[0] + row], table, batch.slots[:row])
        return first, Batch([new[0] - row], totals, table, batch.slots[row:])
    cut = min(range(1, len(batch)), key=lambda index: abs(2 * starts[index] - starts[-1]))
    first = Batch(new[:cut], totals[:cut], table[:cut], batch.slots[: starts[cut]])
    return first, Batch(new[cut:], totals[cut:], table[cut:], batch.slots[starts[cut] :])
