"""Choosing experts, and running them."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch_npu
from packaging.version import Version
from torch import Tensor

from dlpatch.kernels.ops.activation import gate
from dlpatch.kernels.ops.experts.clamped import ClampedExperts, ClampedExpertsSpec, clamped_swiglu
from dlpatch.kernels.ops.experts.exchange import TakesGroups
from dlpatch.kernels.ops.experts.plain import Experts, ExpertsSpec, MoeRouting, RoutingSpec
from dlpatch.vendors.ascend.installation import chip, torch_npu_version
from dlpatch.vendors.ascend.kernels.nz import in_nz
from dlpatch.vendors.ascend.kernels.support import limits, unsupported

__all__ = [
    "BY_ROWS",
    "COUNTS",
    "ONE_RESULT",
    "NpuClampedExperts",
    "NpuExperts",
    "NpuMoeRouting",
    "NpuSoftmaxRouting",
    "Sorted",
    "gated",
    "too_old_for_310p",
    "unsupported_experts",
    "with_bias",
]

_MAX_ROUTED = 2048
_MAX_TOP_K = 512
_MAX_GROUPS = 1024
_MAX_AXIS = 65535
_SMALL_GATING_ROWS = 1024
_CUMULATIVE, COUNTS = 0, 1
_UNQUANTISED, _DYNAMIC = -1, 1
ONE_RESULT = 2
BY_ROWS = 0
#: The first release of each line of torch_npu that has 310P's ops for experts. Later lines all have them.
_SORTS_ON_310P = {(2, 8): Version("2.8.0.post4"), (2, 9): Version("2.9.0.post2")}


def _groups(spec: RoutingSpec) -> tuple[int, int]:
    """Returns how many groups there are and how many are kept. Keeping all is the same as having one."""
    return (spec.groups, spec.top_groups) if spec.top_groups < spec.groups else (1, 1)


def _is_plain(spec: RoutingSpec) -> bool:
    return spec.scoring == "softmax" and not spec.biased and _groups(spec) == (1, 1)


def _nothing_routed(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    return logits.new_empty(0, top_k, dtype=torch.float32), logits.new_empty(0, top_k, dtype=torch.int32)


class NpuSoftmaxRouting(MoeRouting):
    """Serves a softmax without groups or a bias."""

    @classmethod
    def unsupported(cls, spec: RoutingSpec) -> str | None:
        is_small = spec.experts % 16 == 0 and spec.experts <= 256
        return unsupported(
            spec,
            "npu_moe_gating_top_k_softmax",
            (_is_plain(spec), "a softmax without groups or a bias"),
            (spec.top_k <= _MAX_TOP_K, f"at most {_MAX_TOP_K} experts a token"),
            (is_small or not limits().small_gating, "a multiple of 16 experts, up to 256"),
        )

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        spec = self.spec
        if bias is not None:
            self.fall_back("a bias came with a spec that has none")
            return super().__call__(logits, bias)
        if not len(logits):
            return _nothing_routed(logits, spec.top_k)
        if limits().small_gating:
            parts = [self._choose(part) for part in logits.to(spec.dtype).split(_SMALL_GATING_ROWS)]
            weights, ids = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        else:
            weights, ids = self._choose(logits)
        # The division widens the weights too.
        weights = (
            weights / weights.sum(-1, True, dtype=torch.float32) if spec.renormalize else weights.float()
        )
        return weights if spec.scale == 1 else weights * spec.scale, ids

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        weights, ids, _ = torch_npu.npu_moe_gating_top_k_softmax(logits.contiguous(), None, self.spec.top_k)
        return weights, ids


class NpuMoeRouting(MoeRouting):
    @classmethod
    def unsupported(cls, spec: RoutingSpec) -> str | None:
        groups, kept = _groups(spec)
        size = spec.experts // groups
        padded = -(-size // 32) * 32 * groups
        return unsupported(
            spec,
            "npu_moe_gating_top_k",
            (size > 2, f"more than 2 experts in a group, not {size}"),
            (padded <= _MAX_ROUTED, f"at most {_MAX_ROUTED} experts, in groups padded to 32"),
            (spec.top_k <= size * kept, "no more experts a token than its groups hold"),
        )

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        spec, logits = self.spec, logits.float().contiguous()
        if not len(logits):
            return _nothing_routed(logits, spec.top_k)
        sigmoid, (groups, kept) = spec.scoring == "sigmoid", _groups(spec)
        # The op always renormalises a sigmoid, and never a softmax.
        is_final = sigmoid == spec.renormalize
        weights, ids, _ = torch_npu.npu_moe_gating_top_k(
            logits,
            spec.top_k,
            bias=bias,
            group_count=groups,
            k_group=kept,
            group_select_mode=int(spec.biased),
            norm_type=int(sigmoid),
            routed_scaling_factor=spec.scale if is_final else 1.0,
        )
        if is_final:
            return weights, ids
        if sigmoid:
            weights = logits.gather(-1, ids.long()).sigmoid()
        else:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights if spec.scale == 1 else weights * spec.scale, ids


def _grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None and rows.dtype is torch.bfloat16:
        bias = bias.float()
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [rows],
        [(in_nz(weight) if limits().experts_in_nz else weight).transpose(1, 2)],
        bias=None if bias is None else [bias],
        group_list=counts,
        split_item=ONE_RESULT,
        group_type=BY_ROWS,
        group_list_type=_CUMULATIVE if limits().counts_cumulatively else COUNTS,
    )
    return products[0]


def too_old_for_310p() -> str | None:
    if chip().name != "310P":
        return None
    installed = torch_npu_version()
    needed = _SORTS_ON_310P.get((installed.major, installed.minor), installed)
    return f"the ops for experts need torch_npu {needed} on 310P" if installed < needed else None


def unsupported_experts(spec: ExpertsSpec) -> str | None:
    hidden, inner, alignment = spec.hidden_size, spec.intermediate_size, limits().expert_alignment
    return (
        unsupported(
            spec,
            "npu_grouped_matmul",
            (len(spec.held) <= _MAX_GROUPS, f"at most {_MAX_GROUPS} experts on a device"),
            (max(hidden, 2 * inner) <= _MAX_AXIS, f"widths up to {_MAX_AXIS}"),
            (hidden % alignment == 2 * inner % alignment == 0, f"widths that are a multiple of {alignment}"),
        )
        or too_old_for_310p()
    )


class Sorted(NamedTuple):
    """A row for each token and each of its experts, in the order of the experts that are held here."""

    rows: Tensor
    #: The step of each row, if they are rounded to int8.
    steps: Tensor | None
    #: How many rows each expert has. On 310P, where they end.
    counts: Tensor
    places: Tensor
    #: The tokens' weights, and their indices into the experts that are held.
    weights: Tensor
    ids: Tensor

    @classmethod
    def by_expert(
        cls, spec: ExpertsSpec, x: Tensor, weights: Tensor, ids: Tensor, *, rounded: bool = False
    ) -> Sorted:
        held = spec.held
        if len(held) < spec.experts:
            # The groups must account for every row, so a row for another rank runs here with no weight.
            nearest = ids.clamp(held.start, held.stop - 1)
            weights, ids = weights * (nearest == ids), nearest - held.start
        rows, places, counts, steps = torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            ids.contiguous(),
            active_num=ids.numel(),
            expert_num=len(held),
            expert_tokens_num_type=COUNTS,
            expert_tokens_num_flag=True,
            quant_mode=_DYNAMIC if rounded else _UNQUANTISED,
            active_expert_range=[0, len(held)],
        )
        return cls(rows, steps if rounded else None, counts.long(), places, weights, ids)

    def experts(self) -> Tensor:
        """Returns each row's expert."""
        # Integers would be sorted on the AI CPU.
        return self.ids.flatten().float().sort().values.int()

    def summed(self, outputs: Tensor) -> Tensor:
        """Returns the weighted sum of each token's rows."""
        total: Tensor = torch_npu.npu_moe_token_unpermute(outputs, self.places, self.weights.contiguous())
        return total


def _clamped(spec: ClampedExpertsSpec, both: Tensor) -> Tensor:
    if unsupported(spec, "npu_clipped_swiglu"):
        gates, values = both.float().chunk(2, -1)
        return clamped_swiglu(gates, values, spec.limit, spec.alpha, spec.beta).to(both.dtype)
    inner: Tensor = torch_npu.npu_clipped_swiglu(
        both, dim=-1, alpha=spec.alpha, limit=spec.limit, bias=spec.beta, interleaved=False
    )
    return inner


def with_bias(rows: Tensor, biases: Tensor | None, experts: Tensor | None) -> Tensor:
    """Adds to each row the bias of its expert, in place."""
    return rows if biases is None or experts is None else rows.add_(biases.index_select(0, experts))


def gated(spec: ExpertsSpec, both: Tensor) -> Tensor:
    if isinstance(spec, ClampedExpertsSpec):
        return _clamped(spec, both)
    if spec.activation != "silu" or spec.intermediate_size % limits().gate_alignment:
        return gate(both, spec.activation)
    inner: Tensor = torch_npu.npu_swiglu(both, -1)
    return inner


class NpuExperts(Experts, TakesGroups):
    @classmethod
    def unsupported(cls, spec: ExpertsSpec) -> str | None:
        return unsupported_experts(spec)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        if not len(x) or not self.spec.held:
            return torch.zeros_like(x)
        tokens = Sorted.by_expert(self.spec, x, weights, ids)
        return tokens.summed(self.of_groups(tokens.rows, tokens.counts, gate_up, down))

    def of_groups(self, rows: Tensor, counts: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return _grouped_linear(gated(self.spec, _grouped_linear(rows, gate_up, counts)), down, counts)


class NpuClampedExperts(ClampedExperts):
    @classmethod
    def unsupported(cls, spec: ClampedExpertsSpec) -> str | None:
        return unsupported_experts(spec)

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        if not len(x) or not self.spec.held:
            return torch.zeros_like(x)
        tokens = Sorted.by_expert(self.spec, x, weights, ids)
        experts = None if down_bias is None or limits().groups_with_bias else tokens.experts()

        def product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            if experts is None:
                return _grouped_linear(rows, weight, tokens.counts, bias)
            return with_bias(_grouped_linear(rows, weight, tokens.counts), bias, experts)

        inner = gated(self.spec, product(tokens.rows, gate_up, gate_up_bias))
        return tokens.summed(product(inner, down, down_bias))
