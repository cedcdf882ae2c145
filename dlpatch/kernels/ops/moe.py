"""Mixture of experts: choosing them, and running them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.op import Op, Spec
from dlpatch.kernels.ops.activation import Activation, gate


@dataclass(frozen=True, kw_only=True)
class RoutingSpec(Spec):
    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    #: The chosen weights are divided by their sum, before `scale` multiplies them.
    renormalize: bool = False
    scale: float = 1.0
    #: Only experts of the best `top_groups` out of `groups` equal groups can be chosen.
    groups: int = 1
    top_groups: int = 1
    #: A bias is added to the scores for choosing alone. A group then counts its two best, else its best.
    biased: bool = False


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(Spec):
    #: Experts of the whole model.
    experts: int
    hidden_size: int
    intermediate_size: int
    activation: Activation = "silu"
    #: Under expert parallelism, the first expert held here and the one after the last.
    local: tuple[int, int] | None = None

    @property
    def held(self) -> range:
        return range(*self.local) if self.local else range(self.experts)


class MoeRouting(Op[RoutingSpec]):
    """Returns float32 weights and int32 expert ids, both [tokens, top_k], in any order.

    logits are [tokens, experts], in float32 or the spec's dtype. bias is float32 [experts].
    """

    name = "moe_routing"

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        spec = self.spec
        scores = logits.float().softmax(-1) if spec.scoring == "softmax" else logits.float().sigmoid()
        merit = scores if bias is None else scores + bias
        if spec.top_groups < spec.groups:
            groups = merit.unflatten(-1, (spec.groups, spec.experts // spec.groups))
            group_merit = groups.topk(min(2 if spec.biased else 1, groups.shape[-1])).values.sum(-1)
            best = group_merit.topk(spec.top_groups).indices
            barred = torch.full_like(group_merit, -torch.inf).scatter(-1, best, 0.0)
            merit = (groups + barred[..., None]).flatten(-2)
        ids = merit.topk(spec.top_k).indices
        weights = scores.gather(-1, ids)
        if spec.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * spec.scale, ids.int()

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        # Experts are known by their logits, because kernels may break a tie either way.
        weights, ids = result
        chosen, order = arguments["logits"].float().gather(-1, ids.long()).sort(-1)
        return [weights.gather(-1, order), chosen]


class Experts(Op[ExpertsSpec]):
    """The weighted sum of each token's gated MLPs, [tokens, hidden]. Experts held elsewhere add nothing.

    weights and ids are `MoeRouting`'s. gate_up is [held, 2 * intermediate, hidden], the gate first, and
    down is [held, hidden, intermediate].
    """

    name = "experts"

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        refuse_capture("experts run the reference, which reads the routing on the host")
        total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
        held, host_ids = self.spec.held, ids.cpu()
        for expert in filter(held.__contains__, host_ids.unique().tolist()):
            tokens, choice = (index.to(x.device) for index in torch.where(host_ids == expert))
            inner = gate(functional.linear(x[tokens], gate_up[expert - held.start]), self.spec.activation)
            output = functional.linear(inner, down[expert - held.start])
            total.index_add_(0, tokens, output.float() * weights[tokens, choice, None])
        return total.to(x.dtype)
