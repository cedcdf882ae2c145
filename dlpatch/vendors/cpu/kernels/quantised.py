"""W8A8 and W4A16 linear layers."""

from __future__ import annotations

import torch
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.cpu.kernels.dense import project
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS"]

_NIBBLE_UNIT = 32
_W8A8, _W4A16 = Kernel("w8a8_linear"), Kernel("w4a16_linear")


class W8A8Linear(contracts.W8A8Linear):
    def prepare(self, weight: Tensor, scale: Tensor) -> contracts.Packed:
        return weight.contiguous(), scale.contiguous()

    def __call__(self, x: Tensor, packed: contracts.Packed, bias: Tensor | None = None) -> Tensor:
        return project(_W8A8, x, bias, packed[0], scales=packed[1])


class W4A16Linear(contracts.W4A16Linear):
    @classmethod
    def unsupported(cls, spec: contracts.W4A16Spec) -> str | None:
        if spec.group_size % _NIBBLE_UNIT:
            return f"the group size {spec.group_size} is not a multiple of {_NIBBLE_UNIT}"
        return None

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> contracts.Packed:
        # The order of native/nibbles.h: [unit, word, byte of the word, nibble of the byte].
        low, high = weight.unflatten(1, (-1, 2, 2, 8)).permute(0, 1, 4, 2, 3).unbind(-1)
        groups = torch.stack((scales.float(), -scales.float() * zeros), -1)
        return (low + high * 16).flatten(1).contiguous(), groups.contiguous()

    def __call__(self, x: Tensor, packed: contracts.Packed, bias: Tensor | None = None) -> Tensor:
        return project(_W4A16, x, bias, packed[0], scales=packed[1])


KERNELS = (W8A8Linear, W4A16Linear)
