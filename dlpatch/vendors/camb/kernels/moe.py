"""Routing, and experts as grouped GEMMs over the tokens sorted by expert."""

from __future__ import annotations

import torch_mlu_ops as tmo
from torch import Tensor

from dlpatch.kernels import contracts
from dlpatch.vendors.camb.kernels.library import ACTIVATIONS, takes, unsupported_activation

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


class Experts(contracts.Experts):
    @classmethod
    def unsupported(cls, spec: contracts.ExpertsSpec) -> str | None:
        return unsupported_activation("moe_active", spec.activation)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        if not len(x):
            return x
        held = self.spec.held
        by_expert, by_token, counts, starts = tmo.moe_gen_idx(ids.contiguous(), self.spec.experts)
        share = starts, held.start, len(held)

        def multiply(rows: Tensor, matrices: Tensor) -> Tensor:
            product: Tensor = tmo.group_gemm(
                rows, matrices, counts[held.start : held.stop], None, None, None, None, len(x)
            )
            return product

        rows = multiply(tmo.moe_expand_input(x.contiguous(), by_expert, *share), gate_up)
        mode, options = ACTIVATIONS[self.spec.activation]
        inner = tmo.moe_active(rows, mode, True, rows[:, : down.shape[-1]], None, *share, **options)
        result: Tensor = tmo.moe_combine_result(
            multiply(inner, down), weights.contiguous(), by_token, None, *share
        )
        return result


KERNELS = (MoeRouting, Experts)
