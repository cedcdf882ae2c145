"""What torch_npu's fused ops compute and what they refuse, after their pages or their kernels' source.

Nothing here may use dlpatch's kernels or references: the two are checked against each other.
"""

from __future__ import annotations

from dlpatch.vendors.ascend.simulator.models import (
    attention,
    exchange,
    layers,
    moe,
    quantised,
    recurrent,
    sampling,
    sparse,
)
from dlpatch.vendors.ascend.simulator.models.model import Model

__all__ = ["MODELS"]

MODELS = [
    value
    for module in (attention, exchange, layers, moe, quantised, recurrent, sampling, sparse)
    for value in vars(module).values()
    if isinstance(value, Model)
]
