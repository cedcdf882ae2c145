"""What the integer formats share: fields of bits, and the choice of an op."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from dlpatch.checkpoints.layer import Stored
from dlpatch.checkpoints.weight import Weight
from dlpatch.kernels import contracts

__all__ = ["Inputs", "Integers", "fields", "groups_of", "signed"]

#: How a scheme rounds the inputs to int8: not at all, by token, or in fixed steps.
Inputs = Literal["float", "dynamic", "static"]


def fields(words: Tensor, bits: int) -> Tensor:
    """Splits each word into unsigned fields of 4 or 8 bits along the last axis, the lowest first."""
    values = words.contiguous().view(torch.uint8)
    if bits == 8:
        return values
    # Spreading each byte over two is several times as fast as interleaving two tensors.
    pairs = values.to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def signed(values: Tensor, bits: int) -> Tensor:
    """Returns int8 values for unsigned ones that are shifted by half their range."""
    return (values - (1 << bits - 1)).view(torch.int8)


def groups_of(width: int, size: int | None) -> Tensor | None:
    """Returns `Weight.group_of` for groups in order. It is needed only if the last one is shorter."""
    return torch.arange(width) // size if size and size < width and width % size else None


@dataclass(frozen=True)
class Integers:
    """A scheme with integer weights. Where no op rounds the inputs as it does, they are left unrounded."""

    bits: int
    inputs: Inputs = "float"
    is_symmetric: bool = True
    is_by_channel: bool = True

    @property
    def op(self) -> type[contracts.QuantisedLinear[Any]]:
        if self.bits == 4:
            is_w4a8 = self.is_symmetric and self.inputs == "dynamic"
            return contracts.W4A8Linear if is_w4a8 else contracts.W4A16Linear
        if self.inputs == "float" or not (self.is_symmetric and self.is_by_channel):
            return contracts.W8A16Linear
        return contracts.W8A8Linear if self.inputs == "dynamic" else contracts.StaticW8A8Linear

    def weight(
        self, stored: Stored, values: Tensor, scales: Tensor, zeros: Tensor | None = None, **others: Any
    ) -> Weight:
        """Takes int8 values that stand for (value - zero) * scale. Scales are by tensor, row or group."""
        op, out, half = self.op, len(values), 2 ** (self.bits - 1)
        if self.bits < 8 and not -half <= int(values.min()) <= int(values.max()) < half:
            stored.reject(f"its weight holds values that are no {self.bits}-bit integers")
        scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1).expand(out, -1)
        if op.rounds_inputs:
            if zeros is not None and zeros.any():
                stored.refuse("asymmetric weights together with int8 inputs")
            return Weight(op, values if self.bits == 8 else values.view(torch.uint8) + half, scales, **others)
        zeros = torch.zeros(1) if zeros is None else zeros.float()
        shifted = (zeros.reshape(len(zeros) if zeros.dim() else 1, -1) + half).expand_as(scales)
        if not torch.equal(shifted, shifted.round().clamp(0, 2 * half - 1)):
            stored.refuse(f"zero points that are no {self.bits}-bit integers")
        return Weight(op, values.view(torch.uint8) + half, scales, shifted.to(torch.uint8), **others)
