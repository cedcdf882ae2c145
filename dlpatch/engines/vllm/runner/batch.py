"""Turns vLLM's description of a step into a `Batch`. It does not import vLLM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata

__all__ = ["SPARE_BLOCK", "Rows", "build_batch", "rows_of", "split_in_two", "valid_slots"]

#: vLLM's block pool gives this block to no request, so padding and idle steps may write to it.
SPARE_BLOCK = 0


def valid_slots(slots: Tensor) -> Tensor:
    """Sends the tokens that vLLM pads with -1 to the spare block."""
    return slots.clamp(min=0).int()


@dataclass(frozen=True)
class Rows:
    """The rows of a step's batch. A request has one, or one for each of its tokens."""

    query_lens: Sequence[int]
    kv_lens: Sequence[int]
    #: Each request's first row, then the number of rows.
    firsts: Sequence[int]
    #: Each row's request, unless every request is one row.
    requests: Tensor | None = None

    @property
    def tokens(self) -> int:
        return sum(self.query_lens)

    def take(self, table: Tensor) -> Tensor:
        """Returns a table that has a row for each request with a row for each of these."""
        return table[: len(self.kv_lens)].contiguous() if self.requests is None else table[self.requests]


def rows_of(step: CommonAttentionMetadata, kv_lens: Sequence[int], max_verified: int) -> Rows:
    """Returns the rows, among which up to `max_verified` tokens after cached ones are a row each.

    As rows of one token, drafts keep the step a decode: graphs apply, and they may share a batch.
    """
    query_lens = [stop - start for start, stop in pairwise(step.query_start_loc_cpu.tolist())]
    if max_verified == 1 or sum(query_lens) == len(query_lens):
        return Rows(query_lens, kv_lens, range(len(query_lens) + 1))
    rows: list[tuple[int, int, int]] = []
    firsts = [0]
    for request, (new, total) in enumerate(zip(query_lens, kv_lens, strict=True)):
        if not step.causal:
            # Each token is written before any is read, so each row sees the whole block of drafts.
            rows += [(request, 1, total)] * new
        elif new <= max_verified and new < total:
            rows += [(request, 1, length) for length in range(total - new + 1, total + 1)]
        else:
            rows.append((request, new, total))
        firsts.append(len(rows))
    requests, new_tokens, totals = map(list, zip(*rows, strict=True))
    return Rows(new_tokens, totals, firsts, upload(requests, step.block_table_tensor.device))


def build_batch(
    step: CommonAttentionMetadata, kv_lens: Sequence[int], block_size: int, max_verified: int
) -> Batch:
    """Returns the batch of a model whose layers share one block table."""
    rows = rows_of(step, kv_lens, max_verified)
    table = rows.take(step.block_table_tensor[:, : -(-max(kv_lens) // block_size)])
    return Batch(rows.query_lens, rows.kv_lens, table, valid_slots(step.slot_mapping[: rows.tokens]))


def split_in_two(batch: Batch) -> tuple[Batch, Batch]:
    """Splits a batch between the sequences nearest to its middle token. A single sequence is split itself."""
    starts, new, totals = batch.query_starts, batch.query_lens, batch.kv_lens
    if len(batch) == 1:
        cut, both = new[0] // 2, slice(None)
        first = _part(batch, [cut], [totals[0] - new[0] + cut], both, slice(cut))
        return first, _part(batch, [new[0] - cut], totals, both, slice(cut, None))
    cut = min(range(1, len(batch)), key=lambda index: abs(2 * starts[index] - starts[-1]))
    first = _part(batch, new[:cut], totals[:cut], slice(cut), slice(starts[cut]))
    return first, _part(batch, new[cut:], totals[cut:], slice(cut, None), slice(starts[cut], None))


def _part(batch: Batch, new: Sequence[int], totals: Sequence[int], rows: slice, tokens: slice) -> Batch:
    part = Batch(new, totals, batch.block_table[rows], batch.slots[tokens])
    for other in batch.others:
        part.add_group(block_table=other.block_table[rows], slots=other.slots[tokens])
    return part
