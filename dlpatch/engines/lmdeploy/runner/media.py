"""Where a step's images, videos and sounds lie among its tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from lmdeploy.pytorch.model_inputs import StepContext
    from lmdeploy.pytorch.multimodal.data_type import MultiModalData

__all__ = ["media_ranges", "share_positions", "without_stray_placeholders"]


def _items(step: StepContext) -> list[list[MultiModalData]]:
    by_sequence = step.input_multimodals or ()
    return [[item for items in (kinds or {}).values() for item in items] for kinds in by_sequence]


def media_ranges(step: StepContext) -> list[list[tuple[int, int]]]:
    """Returns the start and the stop of each item, by sequence. Without any, the list may be empty."""
    return [sorted((item.start, item.end) for item in items) for items in _items(step)]


def without_stray_placeholders(step: StepContext) -> Tensor:
    """Returns the step's token ids, with -1 for each token of an image that is only part of a text."""
    items = [item for own in _items(step) for item in own]
    tokens = {
        value for item in items for name, value in (item.meta or {}).items() if name.endswith("token_id")
    }
    batch = step.attn_metadata.batch
    token_ids: Tensor = step.input_ids
    is_text = torch.ones(token_ids.shape, dtype=torch.bool, device="cpu")
    for row, ranges in enumerate(media_ranges(step)):
        for start, stop in ranges:
            shift = batch.query_starts[row] - (batch.kv_lens[row] - batch.query_lens[row])
            is_text[:, start + shift : stop + shift] = False
    for token in tokens:
        token_ids = token_ids.masked_fill(upload(is_text, token_ids.device) & (token_ids == token), -1)
    return token_ids


def share_positions(step: StepContext, skipped: list[int]) -> list[int]:
    """Gives all patches of an image one position, between those of the marks around them.

    `skipped` has the positions that each sequence has saved before this step. The new counts are returned.
    """
    batch, ranges = step.attn_metadata.batch, media_ranges(step)
    counts, shifts = [], []
    for row, (new, total) in enumerate(zip(batch.query_lens, batch.kv_lens, strict=True)):
        # A sequence that was preempted starts again.
        count = skipped[row] if skipped and new < total else 0
        places = torch.arange(total - new, total, device="cpu")
        shift = torch.full_like(places, count)
        for start, stop in ranges[row] if ranges else ():
            shift += (places - start - 1).clamp(0, stop - start - 3)
            count += stop - start - 3
        counts.append(count)
        shifts.append(shift)
    if any(counts):
        step.position_ids = step.position_ids - upload(torch.cat(shifts), step.position_ids.device)
    return counts
