"""The forms in which the ops take quantised weights and their scales. Leading axes are kept."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.kernels.op import Packed

__all__ = ["as_int64", "in_19_bits", "int4_by_input", "weight_only", "zero_correction"]

#: The matrix unit ignores these last bits of a float32 scale.
_IGNORED = 1 << 13


def in_19_bits(scales: Tensor) -> Tensor:
    """Rounds float32 scales to what the matrix unit reads of them, since it would truncate them."""
    bits = scales.contiguous().view(torch.int32)
    return ((bits + _IGNORED // 2) & -_IGNORED).view(torch.float32)


def as_int64(scales: Tensor) -> Tensor:
    """Returns the bits of each float32 scale as the low half of an int64."""
    bits = scales.contiguous().view(torch.int32)
    return torch.stack((bits, torch.zeros_like(bits)), -1).view(torch.int64).squeeze(-1)


def int4_by_input(weight: Tensor) -> Tensor:
    """Packs [out, in], from 0 to 15, into int32 [in, out / 8]. The values become signed, 8 lower."""
    nibbles = weight.mT.int() ^ 8
    return (nibbles[..., 0::2] + nibbles[..., 1::2] * 16).to(torch.uint8).contiguous().view(torch.int32)


def weight_only(weight: Tensor, zeros: Tensor, scales: Tensor, bits: int) -> Packed:
    """Returns signed weights [in, out], and the scales and offsets, [groups, out], that restore them."""
    middle = 1 << bits - 1
    signed = int4_by_input(weight) if bits == 4 else (weight.mT.int() - middle).to(torch.int8).contiguous()
    return signed, scales.mT.contiguous(), (middle - zeros.mT.to(scales.dtype)).contiguous()


def zero_correction(weight: Tensor, input_zero: Tensor) -> Tensor:
    """Returns the int32 bias that takes the inputs' zero point out of a product with int8 [out, in]."""
    return weight.int().sum(-1, dtype=torch.int32) * -input_zero.int()
