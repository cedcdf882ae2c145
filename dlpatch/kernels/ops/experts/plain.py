"""Mixture of experts: choosing them, and running them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.inputs import TRIAL_TOKENS, Inputs
from dlpatch.kernels.op import Cases, Op, Spec
from dlpatch.kernels.ops.activation import Activation, gate

__all__ = [
    "Experts",
    "ExpertsSpec",
    "MoeRouting",
    "RoutingSpec",
    "routed_tokens",
    "sum_experts",
    "trial_of_experts",
]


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

    def on_any_rank(self) -> Spec:
        return replace(self, local=None)


SpecT = TypeVar("SpecT", bound=ExpertsSpec)


class MoeRouting(Op[RoutingSpec]):
    """Returns float32 weights and int32 expert ids, both [tokens, top_k], in any order.

    logits are [tokens, experts], in float32 or the spec's dtype. bias is float32 [experts].
    """

    name = "moe_routing"

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        spec = self.spec
        scores = logits.float().softmax(-1) if spec.scoring == "softmax" else logits.float().sigmoid()
        choice_scores = scores if bias is None else scores + bias
        if spec.top_groups < spec.groups:
            groups = choice_scores.unflatten(-1, (spec.groups, spec.experts // spec.groups))
            group_scores = groups.topk(min(2 if spec.biased else 1, groups.shape[-1])).values.sum(-1)
            best = group_scores.topk(spec.top_groups).indices
            group_mask = torch.full_like(group_scores, -torch.inf).scatter(-1, best, 0.0)
            choice_scores = (groups + group_mask[..., None]).flatten(-2)
        ids = choice_scores.topk(spec.top_k).indices
        weights = scores.gather(-1, ids)
        if spec.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * spec.scale, ids.int()

    def comparable(self, result: Any, arguments: Mapping[str, Any]) -> list[Tensor]:
        # Experts are compared by their logits, because kernels may break a tie either way.
        weights, ids = result
        chosen, order = arguments["logits"].float().gather(-1, ids.long()).sort(-1)
        return [weights.gather(-1, order), chosen]

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 2 * super().tolerance(dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = RoutingSpec(dtype=make.dtype, experts=64, top_k=6)
        grouped = replace(plain, groups=8, top_groups=3, scale=2.5)
        biased = replace(grouped, scoring="sigmoid", biased=True, renormalize=True)
        specs = [plain, replace(plain, experts=7, top_k=2, renormalize=True), grouped, biased]
        specs += [replace(biased, renormalize=False), replace(biased, groups=1, top_groups=1)]
        for spec, (tokens, dtype) in product(specs, [(16, make.dtype), (1, torch.float32), (0, make.dtype)]):
            # The logits differ in every dtype, so that there is one right choice.
            logits = (make.shuffled(tokens, spec.experts) / 16 - 2).to(dtype)
            bias = make.normal(spec.experts, scale=0.3, dtype=torch.float32) if spec.biased else None
            yield spec, {"logits": logits, "bias": bias}, f"{tokens} tokens"

    @classmethod
    def trial(cls, make: Inputs, spec: RoutingSpec) -> Cases:
        # Each token's experts lie in groups that it may choose, and lead by more than any bias or rounding.
        order = make.shuffled(TRIAL_TOKENS, spec.experts)
        if spec.top_groups < spec.groups:
            is_barred = make.shuffled(TRIAL_TOKENS, spec.groups) >= spec.top_groups
            order += is_barred.repeat_interleave(spec.experts // spec.groups, 1) * spec.experts
        chosen = order.topk(spec.top_k, largest=False).indices
        logits = make.normal(TRIAL_TOKENS, spec.experts, scale=2, dtype=torch.float32).sigmoid() * 2 - 5
        logits.scatter_(1, chosen, logits.gather(1, chosen) + 5.5)
        bias = make.normal(spec.experts, dtype=torch.float32).tanh() / (50 * spec.top_k)
        arguments = {"logits": logits.to(make.dtype), "bias": bias if spec.biased else None}
        yield spec, arguments, f"{TRIAL_TOKENS} tokens"


def sum_experts(
    x: Tensor, weights: Tensor, ids: Tensor, held: range, mlp: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Returns the weighted sum of each token's experts. `mlp` gets tokens and an index into `held`."""
    refuse_capture("experts run the reference, which reads the routing on the host")
    total = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    host_ids = ids.cpu()
    for expert in filter(held.__contains__, host_ids.unique().tolist()):
        tokens, choice = (index.to(x.device) for index in torch.where(host_ids == expert))
        output = mlp(x[tokens], expert - held.start)
        total.index_add_(0, tokens, output.float() * weights[tokens, choice, None])
    return total.to(x.dtype)


class Experts(Op[ExpertsSpec]):
    """Returns the weighted sum of each token's gated MLPs, [tokens, hidden]. Other ranks' experts add 0.

    weights and ids are `MoeRouting`'s. gate_up is [held, 2 * intermediate, hidden], the gate first, and
    down is [held, hidden, intermediate].
    """

    name = "experts"

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        def mlp(tokens: Tensor, index: int) -> Tensor:
            inner = gate(functional.linear(tokens, gate_up[index]), self.spec.activation)
            return functional.linear(inner, down[index])

        return sum_experts(x, weights, ids, self.spec.held, mlp)

    @classmethod
    def tolerance(cls, dtype: torch.dtype) -> float:
        return 2 * super().tolerance(dtype)

    @classmethod
    def cases(cls, make: Inputs) -> Cases:
        plain = ExpertsSpec(dtype=make.dtype, experts=8, hidden_size=128, intermediate_size=96)
        odd = replace(plain, hidden_size=36, intermediate_size=21, activation="gelu_tanh")
        for spec, tokens in product([plain, replace(plain, local=(2, 5)), odd], (16, 1, 67, 0)):
            yield spec, routed_tokens(make, spec, tokens) | cls.example(make, spec), f"{tokens} tokens"

    @classmethod
    def trial(cls, make: Inputs, spec: ExpertsSpec) -> Cases:
        return trial_of_experts(make, spec, cls.example)

    @classmethod
    def example(cls, make: Inputs, spec: ExpertsSpec) -> dict[str, Any]:
        held, hidden, inner = len(spec.held), spec.hidden_size, spec.intermediate_size
        return {"gate_up": make.weights(held, 2 * inner, hidden), "down": make.weights(held, hidden, inner)}


def routed_tokens(make: Inputs, spec: ExpertsSpec, tokens: int) -> dict[str, Any]:
    """Returns the first three arguments of a conformance case for experts."""
    return {
        "x": make.normal(tokens, spec.hidden_size),
        "weights": make.normal(tokens, 3, dtype=torch.float32).sigmoid(),
        "ids": make.shuffled(tokens, spec.experts)[:, :3].int(),
    }


def trial_of_experts(
    make: Inputs, spec: SpecT, weights: Callable[[Inputs, SpecT], dict[str, Any]], step: int = 128
) -> Cases:
    """Yields a trial's calls. `weights` makes gate_up and down. Sizes shrink to multiples of `step`."""
    # An expert has three matrices.
    sizes = len(spec.held), spec.hidden_size, 3 * spec.intermediate_size
    for held, hidden, tripled in make.affordable(sizes, (2, step, 3 * step)) if spec.held else ():
        inner, first = tripled // 3, spec.held.start
        tried = replace(spec, hidden_size=hidden, intermediate_size=inner)
        tried = replace(tried, local=(first, first + held)) if spec.local else replace(tried, experts=held)
        # One choice in a few belongs to another rank, if there is one.
        choices = min(held + max(1, held // 4), tried.experts)
        ids = (make.shuffled(TRIAL_TOKENS, choices)[:, :4] + first) % tried.experts
        arguments = {
            "x": make.normal(TRIAL_TOKENS, hidden),
            "weights": make.normal(*ids.shape, dtype=torch.float32).sigmoid(),
            "ids": ids.int(),
        }
        yield tried, arguments | weights(make, tried), f"{held} experts of {hidden} by {inner}"
