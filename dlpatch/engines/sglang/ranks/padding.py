"""The rows that SGLang adds to a step, so that ranks can share its tokens out equally."""

from __future__ import annotations

from dlpatch.kernels.batch import Batch, Spare

__all__ = ["with_padding_rows"]


def with_padding_rows(batch: Batch, page_size: int) -> Batch:
    """Returns the batch with a sequence for each slot that SGLang has added after a prefill's tokens."""
    tokens = batch.query_starts[-1]
    if not (extra := len(batch.slots) - tokens):
        return batch

    def unpadded(group: Batch) -> Batch:
        return group.replace(slots=group.slots[:tokens], others=list(map(unpadded, group.others)))

    # SGLang keeps its first page for padding.
    padded = unpadded(batch).padded(len(batch) + extra, Spare(0, page_size))
    for key, value in batch.memo.items():
        padded.memo[key] = with_padding_rows(value, page_size) if isinstance(value, Batch) else value
    return padded
