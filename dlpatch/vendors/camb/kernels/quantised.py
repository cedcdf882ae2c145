"""W8A8 and W4A16 linear layers. Newer torch_mlu_ops has `scaled_matmul` in place of older ops."""

from __future__ import annotations

import torch
import torch_mlu_ops as tmo
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.contracts import Packed
from dlpatch.vendors.camb.kernels.library import takes
from dlpatch.vendors.shared.cuda_like import as_rows

__all__ = ["KERNELS"]

_GROUP_SIZES = (64, 128, 256, 512)
_MIDDLE = 8


def _unsupported(spec: contracts.LinearSpec, op: str) -> str | None:
    if not hasattr(tmo, op):
        return f"this torch_mlu_ops has no {op}"
    return f"{op} gives 16-bit results only" if spec.dtype == torch.float32 else None


class W8A8Linear(contracts.W8A8Linear):
    @classmethod
    def unsupported(cls, spec: contracts.LinearSpec) -> str | None:
        return _unsupported(spec, "scaled_matmul")

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        shape = *x.shape[:-1], self.spec.out_features
        return self._multiply(as_rows(x), packed, bias).view(shape) if x.numel() else x.new_empty(shape)

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scale = packed
        rounded, token_scale = tmo.scaled_quantize(
            rows, quant_type=torch.int8, quant_mode="dynamic_per_token"
        )
        # Where the op has this parameter, its default stands for 16-bit inputs.
        bits = {"a_quant_bit_size": 8} if takes("scaled_matmul", "a_quant_bit_size") else {}
        result: Tensor = tmo.scaled_matmul(rounded, weight, token_scale, scale, rows.dtype, bias, **bits)
        return result


class SmoothW8A8Linear(W8A8Linear):
    @classmethod
    def unsupported(cls, spec: contracts.LinearSpec) -> str | None:
        return _unsupported(spec, "smooth_quant_matmul")

    def prepare(self, weight: Tensor, scale: Tensor) -> Packed:
        """Adds smoothing factors of 1: the op needs them, and checkpoints have theirs folded in."""
        return weight, scale, scale.new_ones(self.spec.in_features)

    def _multiply(self, rows: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
        weight, scale, ones = packed
        rounded, token_scale = tmo.per_token_smooth_quantize(rows, smooth=ones)
        result: Tensor = tmo.smooth_quant_matmul(rounded, token_scale, weight, scale, rows.dtype, bias)
        return result


class W4A16Linear(contracts.W4A16Linear):
    """Adds the zero points, which the library's 4-bit weights lack, by a small product of group sums."""

    @classmethod
    def unsupported(cls, spec: contracts.W4A16Spec) -> str | None:
        if spec.group_size not in _GROUP_SIZES:
            return f"scaled_matmul takes groups of {', '.join(map(str, _GROUP_SIZES))}"
        return _unsupported(spec, "scaled_matmul")

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        signed = (weight + _MIDDLE) % 16  # weight - 8, in two's complement
        pairs = (signed[:, 0::2] + signed[:, 1::2] * 16).view(torch.int8)
        return pairs, scales, (_MIDDLE - zeros.float()) * scales.float()

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        (pairs, scales, offsets), rows = packed, as_rows(x)
        shape = *x.shape[:-1], len(pairs)
        if not len(rows):
            return x.new_empty(shape)
        product: Tensor = tmo.scaled_matmul(rows, pairs, None, scales, x.dtype, bias, quant_bit_size=4)
        group_sums = rows.unflatten(1, (-1, self.spec.group_size)).sum(-1, dtype=torch.float32)
        return torch.addmm(product.float(), group_sums, offsets.t()).to(x.dtype).view(shape)


KERNELS = (W8A8Linear, SmoothW8A8Linear, W4A16Linear)
