"""Where a step's images, videos and sounds lie among its tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dlpatch.kernels.transfer import upload

if TYPE_CHECKING:
    from lmdeploy.pytorch.model_inputs import StepContext
    from lmdeploy.pytorch.multimodal.data_type import MultiModalData

__all__ = ["media_ranges", "without_stray_placeholders"]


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
            shift = batch.query_starts[row] - int(step.position_ids[0, batch.query_starts[row]])
            is_text[:, start + shift : stop + shift] = False
    for token in tokens:
        token_ids = token_ids.masked_fill(upload(is_text, token_ids.device) & (token_ids == token), -1)
    return token_ids
