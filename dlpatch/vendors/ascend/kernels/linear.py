"""Dense and quantised linear layers."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.contracts import Linear, LinearSpec, Packed, W4A16Linear, W4A16Spec, W8A8Linear
from dlpatch.vendors.ascend.kernels.nz import in_nz
from dlpatch.vendors.ascend.kernels.support import unsupported

__all__ = ["NpuLinear", "NpuW4A16Linear", "NpuW8A8Linear"]

_MAX_AXIS = 65535
#: The op's 4-bit values are signed, and the contract's are not.
_INT4_SHIFT = 8


def _size_rule(spec: LinearSpec) -> tuple[bool, str]:
    return max(spec.in_features, spec.out_features) <= _MAX_AXIS, f"at most {_MAX_AXIS} inputs and outputs"


class NpuLinear(Linear):
    """torch_npu already runs torch's linear on CANN's matrix multiplication."""


class NpuW8A8Linear(W8A8Linear):
    @classmethod
    def unsupported(cls, spec: LinearSpec) -> str | None:
        return unsupported(spec, "npu_dynamic_quant") or unsupported(
            spec, "npu_quant_matmul", _size_rule(spec)
        )

    def prepare(self, weight: Tensor, scale: Tensor) -> Packed:
        return in_nz(weight.T.contiguous()), scale

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        shape = (*x.shape[:-1], self.spec.out_features)
        if not x.numel():
            return x.new_empty(shape)
        weight, scale = packed
        rounded, token_scale = torch_npu.npu_dynamic_quant(x.reshape(-1, x.shape[-1]))
        product: Tensor = torch_npu.npu_quant_matmul(
            rounded,
            # It is plain again after a worker has slept.
            in_nz(weight),
            scale,
            pertoken_scale=token_scale,
            bias=None if bias is None else bias.float(),
            output_dtype=self.spec.dtype,
        )
        return product.view(shape)


class NpuW4A16Linear(W4A16Linear):
    @classmethod
    def unsupported(cls, spec: W4A16Spec) -> str | None:
        return unsupported(spec, "npu_convert_weight_to_int4pack") or unsupported(
            spec,
            "npu_weight_quant_batchmatmul",
            _size_rule(spec),
            (spec.out_features % 8 == 0, f"a multiple of 8 outputs, not {spec.out_features}"),
            (spec.group_size % 32 == 0, f"groups that are a multiple of 32, not {spec.group_size}"),
        )

    def prepare(self, weight: Tensor, zeros: Tensor, scales: Tensor) -> Packed:
        """Packs for the op, which computes (weight + offset) * scale on [in, out]."""
        signed = (weight.T.int() - _INT4_SHIFT).contiguous()
        offsets = (_INT4_SHIFT - zeros.T.to(self.spec.dtype)).contiguous()
        return torch_npu.npu_convert_weight_to_int4pack(signed), offsets, scales.T.contiguous()

    def __call__(self, x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
        spec = self.spec
        shape = (*x.shape[:-1], spec.out_features)
        if not x.numel():
            return x.new_empty(shape)
        weight, offsets, scales = packed
        product: Tensor = torch_npu.npu_weight_quant_batchmatmul(
            x.reshape(-1, x.shape[-1]).contiguous(),
            weight,
            scales,
            antiquant_offset=offsets,
            bias=bias.float() if bias is not None and spec.dtype is torch.bfloat16 else bias,
            # The op takes 0 for a single group.
            antiquant_group_size=spec.group_size % spec.in_features,
        )
        return product.view(shape)
