"""Routing, and experts as grouped GEMMs over the tokens sorted by expert."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_mlu_ops as tmo
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.kernels.contracts import Packed
from dlpatch.vendors.camb.kernels.library import ACTIVATIONS, takes, unsupported_activation
from dlpatch.vendors.camb.kernels.quantised import signed_pairs

__all__ = ["KERNELS"]


class MoeRouting(contracts.MoeRouting):
    @classmethod
    def unsupported(cls, spec: contracts.RoutingSpec) -> str | None:
        op = f"moe_{spec.scoring}_topk"
        if not hasattr(tmo, op):
            return f"this torch_mlu_ops has no {op}"
        if spec.biased and not takes(op, "score_bias"):
            return f"{op} takes no bias in this torch_mlu_ops"
        if spec.biased and spec.scoring == "softmax" and spec.top_groups < spec.groups:
            return f"with a bias, {op} ranks a group by its best expert, not by its two best"
        return None

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if not len(logits):
            return super().__call__(logits, bias)
        spec = self.spec
        groups = (spec.groups, spec.top_groups) if spec.top_groups < spec.groups else (-1, 0)
        arguments = logits.float().contiguous(), spec.top_k, spec.renormalize, *groups
        choose = tmo.moe_softmax_topk if spec.scoring == "softmax" else tmo.moe_sigmoid_topk
        weights, ids = choose(*arguments) if bias is None else choose(*arguments, score_bias=bias)
        return weights if spec.scale == 1 else weights * spec.scale, ids


#: Multiplies sorted rows by the weights, given each held expert's count of rows and the largest possible.
Multiply = Callable[[Tensor, Any, Tensor, int], Tensor]


def _run_experts(
    spec: contracts.ExpertsSpec, multiply: Multiply, x: Tensor, weights: Tensor, ids: Tensor, *matrices: Any
) -> Tensor:
    if not len(x):
        return x
    held, (gate_up, down) = spec.held, matrices
    by_expert, by_token, counts, starts = tmo.moe_gen_idx(ids.contiguous(), spec.experts)
    share, sizes = (starts, held.start, len(held)), (counts[held.start : held.stop], len(x))
    rows = multiply(tmo.moe_expand_input(x.contiguous(), by_expert, *share), gate_up, *sizes)
    mode, options = ACTIVATIONS[spec.activation]
    inner = tmo.moe_active(rows, mode, True, rows[:, : rows.shape[1] // 2], None, *share, **options)
    result: Tensor = tmo.moe_combine_result(
        multiply(inner, down, *sizes), weights.contiguous(), by_token, None, *share
    )
    return result


def _dense_product(rows: Tensor, matrices: Tensor, counts: Tensor, most: int) -> Tensor:
    product: Tensor = tmo.group_gemm(rows, matrices, counts, None, None, None, None, most)
    return product


def _int8_product(rows: Tensor, packed: Packed, counts: Tensor, most: int) -> Tensor:
    weight, scales = packed
    rounded, steps = tmo.scaled_quantize(
        rows.contiguous(), quant_type=torch.int8, quant_mode="dynamic_per_token"
    )
    product: Tensor = tmo.smooth_quant_group_gemm(
        rounded, weight, counts, None, None, None, None, steps, scales, rows.dtype, most
    )
    return product


class Experts(contracts.Experts):
    @classmethod
    def unsupported(cls, spec: contracts.ExpertsSpec) -> str | None:
        return unsupported_activation("moe_active", spec.activation)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return _run_experts(self.spec, _dense_product, x, weights, ids, gate_up, down)


class QuantisedExperts(contracts.QuantisedExperts):
    @classmethod
    def unsupported(cls, spec: contracts.QuantisedExpertsSpec) -> str | None:
        for op in ("scaled_quantize", "smooth_quant_group_gemm"):
            if not hasattr(tmo, op):
                return f"this torch_mlu_ops has no {op}"
        if spec.projection not in (contracts.W8A8Linear.name, contracts.W4A8Linear.name) or spec.group_size:
            return "smooth_quant_group_gemm is used for W8A8 and W4A8 with a scale by channel only"
        if spec.dtype == torch.float32:
            return "smooth_quant_group_gemm gives 16-bit results only"
        return unsupported_activation("moe_active", spec.activation)

    def prepare(self, *unpacked: Tensor) -> Packed:
        weight, scales = unpacked
        return weight if weight.dtype is torch.int8 else signed_pairs(weight), scales.flatten(1)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Packed, down: Packed) -> Tensor:
        return _run_experts(self.spec, _int8_product, x, weights, ids, gate_up, down)


KERNELS = (MoeRouting, Experts, QuantisedExperts)
