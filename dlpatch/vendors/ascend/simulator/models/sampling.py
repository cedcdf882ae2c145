"""The sampler's filter."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models.model import EVERY_CHIP, Results, model, require


@model(EVERY_CHIP)
def npu_top_k_top_p(machine: Machine, logits: Tensor, p: Tensor | None, k: Tensor | None) -> Results:
    """Before CANN 9, a k above 1024 reads outside a buffer, and p alone can drop every token."""
    is_old = machine.card.cann < (9, 0)
    values, order = logits.float().sort(stable=True)
    width = values.shape[1]
    if k is not None:
        most = min(width, 1024) if is_old else width
        require(((k >= 1) & (k <= most)).all(), f"k must be 1 to {most}")
        values[values < values.gather(1, width - k.long()[:, None])] = -torch.inf
    if p is not None:
        dropped = values.softmax(-1).cumsum(-1) <= 1 - p.float()[:, None]
        if k is not None or not is_old:
            dropped[:, -1] = False
        values[dropped] = -torch.inf
    return [torch.empty_like(values).scatter_(1, order, values)]
