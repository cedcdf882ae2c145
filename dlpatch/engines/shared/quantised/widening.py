"""FP8 and FP4 weights become float weights on a device that has no kernel for them."""

from __future__ import annotations

from functools import cache
from math import prod
from typing import Any, cast

import torch

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.checkpoints.layer import Layer
from dlpatch.engines.shared.context import Context
from dlpatch.env import logger
from dlpatch.errors import UnsupportedError
from dlpatch.kernels import contracts

__all__ = ["widened_layers"]

_GROUP = 32


def widened_layers(checkpoint: Checkpoint, context: Context, dtype: torch.dtype, ranks: int) -> set[Layer]:
    """Returns the layers to widen. `ranks` share them. Raises `UnsupportedError` if they cannot fit.

    The reference would widen them in every step. An integer format keeps it, and so stays small.
    """

    @cache
    def lacks_kernel(op: Any, is_expert: bool) -> bool:
        if op not in (contracts.Fp8Linear, contracts.Fp4Linear):
            return False
        if not is_expert:
            return not context.dispatcher.offers(op)
        spec = contracts.QuantisedExpertsSpec(
            dtype=dtype,
            experts=8,
            hidden_size=256,
            intermediate_size=256,
            projection=op.name,
            group_size=_GROUP,
        )
        return all(
            kernel.unsupported(spec) for kernel in context.dispatcher.offers(contracts.QuantisedExperts)
        )

    layers = {
        it for it in checkpoint.layers.values() if lacks_kernel(cast(Any, it.op), ".experts." in it.name)
    }
    if not layers:
        return layers
    packed = sum(prod(layer.shape) * layer.op.bits // 8 for layer in layers)
    widened = sum(prod(layer.shape) for layer in layers) * dtype.itemsize
    kinds = " and ".join(sorted({f"FP{layer.op.bits}" for layer in layers}))
    facts = (
        f"Vendor {context.vendor.name} has no kernel for {kinds} weights, so they are widened to "
        f"{str(dtype).removeprefix('torch.')} at load: {_size(widened)} instead of {_size(packed)}"
    )
    if widened / ranks > (free := context.device.memory()[0]):
        raise UnsupportedError(
            f"{facts}. That is {_size(widened / ranks)} for each of {ranks} ranks, and this device has "
            f"{_size(free)} free. Use more ranks, or a checkpoint with integer weights."
        )
    logger.warning("%s, over all ranks.", facts)
    return layers


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
