"""Tells LoRA's layers which of a step's rows they get, where that is not all of them."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

__all__ = ["FIRST_ROW", "AdaptedHead", "first_scored_row"]

#: The key under which the `Batch.memo` of a step's second half has that half's first row.
FIRST_ROW = "first_row"
#: The first of the step's rows whose logits are being computed, or None for the rows that are sampled.
first_scored_row: ContextVar[int | None] = ContextVar("first_scored_row", default=None)


class AdaptedHead:
    """Tells the adapters of the output head which rows they get when a prompt's logprobs are computed."""

    #: Those of the current step.
    hidden_states = torch.empty(0)

    def __init__(self, model: Any) -> None:
        if hasattr(model, "compute_logits"):
            self._compute, model.compute_logits = model.compute_logits, self._compute_logits

    def _compute_logits(self, rows: Tensor) -> Any:
        # A prompt's rows are a slice of the step's, and those to sample from are a copy.
        whole = self.hidden_states
        is_slice = rows.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        first = (rows.storage_offset() - whole.storage_offset()) // whole.stride(0) if is_slice else None
        previous = first_scored_row.set(first)
        try:
            return self._compute(rows)
        finally:
            first_scored_row.reset(previous)
