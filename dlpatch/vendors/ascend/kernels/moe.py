"""Choosing experts, and running them."""

from __future__ import annotations

import torch
import torch_npu
from torch import Tensor

from dlpatch.kernels.ops.activation import gate
from dlpatch.kernels.ops.moe import Experts, ExpertsSpec, MoeRouting, RoutingSpec
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = ["NpuExperts", "NpuMoeRouting"]

_MAX_ROUTED = 2048
_MAX_TOP_K = 1024
_MAX_GROUPS = 1024
_MAX_AXIS = 65535
_CUMULATIVE = 0
_UNQUANTISED = -1
_ONE_RESULT = 2
_BY_ROWS = 0
_PLACES_BY_TOKEN = 2


def _groups(spec: RoutingSpec) -> tuple[int, int]:
    """Returns how many groups there are and how many are kept. Keeping all is the same as having one."""
    return (spec.groups, spec.top_groups) if spec.top_groups < spec.groups else (1, 1)


def _is_plain(spec: RoutingSpec) -> bool:
    return spec.scoring == "softmax" and not spec.biased and _groups(spec) == (1, 1)


class NpuMoeRouting(MoeRouting):
    @classmethod
    def unsupported(cls, spec: RoutingSpec) -> str | None:
        if _is_plain(spec):
            rule = spec.top_k <= _MAX_TOP_K, f"at most {_MAX_TOP_K} experts a token"
            return unsupported(spec, "npu_moe_gating_top_k_softmax", rule)
        groups, kept = _groups(spec)
        size = spec.experts // groups
        return unsupported(
            spec,
            "npu_moe_gating_top_k",
            (size > 2, f"more than 2 experts in a group, not {size}"),
            (
                -(-size // 32) * 32 * groups <= _MAX_ROUTED,
                f"at most {_MAX_ROUTED} experts, in groups padded to 32",
            ),
            (spec.top_k <= size * kept, "no more experts a token than its groups hold"),
        )

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        spec, logits = self.spec, logits.float().contiguous()
        if not len(logits):
            return logits.new_empty(0, spec.top_k), logits.new_empty(0, spec.top_k, dtype=torch.int32)
        sigmoid = spec.scoring == "sigmoid"
        if bias is None and _is_plain(spec):
            weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits, None, spec.top_k)
        else:
            groups, kept = _groups(spec)
            weights, ids, _ = torch_npu.npu_moe_gating_top_k(
                logits,
                spec.top_k,
                bias=bias,
                group_count=groups,
                k_group=kept,
                group_select_mode=int(spec.biased),
                norm_type=int(sigmoid),
            )
        # The op always renormalises a sigmoid, and never a softmax.
        if sigmoid and not spec.renormalize:
            weights = logits.gather(-1, ids.long()).sigmoid()
        elif not sigmoid and spec.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights if spec.scale == 1 else weights * spec.scale, ids


def _grouped_linear(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [rows],
        [weight.transpose(1, 2)],
        group_list=ends,
        split_item=_ONE_RESULT,
        group_type=_BY_ROWS,
        group_list_type=_CUMULATIVE,
    )
    return products[0]


class NpuExperts(Experts):
    @classmethod
    def unsupported(cls, spec: ExpertsSpec) -> str | None:
        widths, alignment = (spec.hidden_size, 2 * spec.intermediate_size), limits().expert_alignment
        return unsupported(
            spec,
            "npu_grouped_matmul",
            (len(spec.held) <= _MAX_GROUPS, f"at most {_MAX_GROUPS} experts on a device"),
            (max(widths) <= _MAX_AXIS, f"widths up to {_MAX_AXIS}"),
            (all(width % alignment == 0 for width in widths), f"widths that are a multiple of {alignment}"),
        )

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        held = self.spec.held
        if not len(x) or not held:
            return torch.zeros_like(x)
        if len(held) < self.spec.experts:
            # The groups must account for every row, so a row for another rank runs here with no weight.
            nearest = ids.clamp(held.start, held.stop - 1)
            weights, ids = weights * (nearest == ids), nearest - held.start
        rows, places, ends, _ = torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            ids.contiguous(),
            active_num=ids.numel(),
            expert_num=len(held),
            expert_tokens_num_type=_CUMULATIVE,
            expert_tokens_num_flag=True,
            quant_mode=_UNQUANTISED,
            active_expert_range=[0, len(held)],
        )
        ends = ends.long()
        outputs = _grouped_linear(self._gate(_grouped_linear(rows, gate_up, ends)), down, ends)
        if "npu_moe_finalize_routing" not in limits().ops:
            by_token: Tensor = outputs.index_select(0, places).unflatten(0, ids.shape)
            return (by_token.float() * weights[..., None]).sum(1).to(x.dtype)
        total: Tensor = torch_npu.npu_moe_finalize_routing(
            outputs, None, None, None, weights.to(x.dtype), places, None, drop_pad_mode=_PLACES_BY_TOKEN
        )
        return total

    def _gate(self, x: Tensor) -> Tensor:
        if self.spec.activation != "silu" or "npu_swiglu" not in limits().ops:
            return gate(x, self.spec.activation)
        gated: Tensor = torch_npu.npu_swiglu(x, -1)
        return gated
