"""Quantised experts, on mcoplib's two Triton kernels."""

from __future__ import annotations

from functools import partial

import torch
from mcoplib.triton_fused_moe import fused_moe_triton_kernel_gptq_awq
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.contracts import Packed
from dlpatch.kernels.ops.experts.quantised import PROJECTIONS
from dlpatch.vendors.maca.kernels.moe import TILE, Launch, multiply, run_experts, unsupported_experts
from dlpatch.vendors.maca.kernels.quantised import rounded_by_token

__all__ = ["KERNELS"]

_LEAST_TILE = 32


def _of_int8(launch: Launch, packed: Packed) -> Tensor:
    (weight, scales), (rounded, steps) = packed, rounded_by_token(launch.rows.contiguous())
    return multiply(
        launch._replace(rows=rounded),
        weight,
        a_scale_ptr=steps,
        b_scale_ptr=scales,
        stride_asm=steps.stride(0),
        stride_bse=scales.stride(0),
        stride_bsn=scales.stride(1),
        use_int8_w8a8=True,
        per_channel_quant=True,
    )


def _weight_only(launch: Launch, weight: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """The weights are unsigned. Without zero points, they are symmetric."""
    inputs = launch.rows.shape[1]
    strides = {
        f"stride_b{kind}{axis}": 0 if values is None else values.stride(index)
        for kind, values in (("s", scales), ("z", zeros))
        for index, axis in enumerate("enk")
    }
    return launch.run(
        fused_moe_triton_kernel_gptq_awq,
        weight,
        1,
        b_scale_ptr=scales,
        b_zp_ptr=zeros,
        has_zp=zeros is not None,
        group_size=inputs // scales.shape[2],
        use_int4_w4a16=weight.shape[2] < inputs,
        use_int8_w8a16=weight.shape[2] == inputs,
        BLOCK_SIZE_K=_LEAST_TILE if inputs % TILE else TILE,
        block_k_diviable=True,
        **strides,
    )


def _of_w4a8(launch: Launch, packed: Packed) -> Tensor:
    rounded, steps = rounded_by_token(launch.rows.contiguous())
    return _weight_only(launch._replace(rows=(rounded * steps).to(launch.dtype)), *packed)


def _in_fixed_steps(experts: Tensor, launch: Launch, packed: Packed) -> Tensor:
    """`experts` has each pair's index into those that are held."""
    step, zero = (values[experts] for values in packed[2:])
    rows = launch.rows[:, None].expand(-1, launch.uses, -1).flatten(0, 1)
    rounded = (((rows / step).round() + zero).clamp(-128, 127) - zero) * step
    return _weight_only(launch._replace(rows=rounded.to(launch.dtype), uses=1), *packed[:2])


def _pairs(values: Tensor) -> Tensor:
    return values[..., 0::2] + values[..., 1::2] * 16


class QuantisedExperts(contracts.QuantisedExperts):
    """Only dynamic W8A8 is multiplied in integers. The other rounded inputs are multiplied in 16 bits."""

    @classmethod
    def unsupported(cls, spec: contracts.QuantisedExpertsSpec) -> str | None:
        contract = PROJECTIONS[spec.projection]
        if contract in (contracts.Fp8Linear, contracts.Fp4Linear):
            return f"mcoplib has no weight-only kernel for {spec.projection}"
        is_ragged = spec.hidden_size % _LEAST_TILE or spec.intermediate_size % _LEAST_TILE
        if is_ragged and contract is not contracts.W8A8Linear:
            return f"the weight-only kernel reads past inputs that are no multiple of {_LEAST_TILE}"
        return unsupported_experts(spec)

    def prepare(self, *unpacked: Tensor) -> Packed:
        weight, *others = unpacked
        match self.spec.projection:
            case contracts.StaticW8A8Linear.name:
                return weight.view(torch.uint8) + 128, others[0][..., None], *others[1:]
            case contracts.W4A8Linear.name:
                return _pairs(weight), *others
            case contracts.W4A16Linear.name:
                return _pairs(weight), others[1], _pairs(others[0].mT).mT.contiguous()
            case contracts.W8A16Linear.name:
                return weight, others[1], others[0]
        return unpacked

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Packed, down: Packed) -> Tensor:
        run, held = partial(run_experts, self.spec), self.spec.held
        arguments = x, weights, ids, gate_up, down
        match self.spec.projection:
            case contracts.W8A8Linear.name:
                return run(_of_int8, *arguments)
            case contracts.W4A8Linear.name:
                return run(_of_w4a8, *arguments)
            case contracts.StaticW8A8Linear.name:
                experts = (ids.flatten() - held.start).clamp(0, len(held) - 1)
                return run(partial(_in_fixed_steps, experts), *arguments)
        return run(lambda launch, packed: _weight_only(launch, *packed), *arguments)


KERNELS = (QuantisedExperts,)
