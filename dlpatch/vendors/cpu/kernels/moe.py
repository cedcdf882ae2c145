"""Routing and experts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from dlpatch.errors import KernelError
from dlpatch.kernels import contracts
from dlpatch.vendors.cpu.kernels.dense import gate
from dlpatch.vendors.cpu.kernels.shapes import as_rows
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS", "run_experts"]

_MIX_EXPERTS = Kernel("mix_experts")


class MoeRouting(contracts.MoeRouting):
    @cached_property
    def _kernel(self) -> Kernel:
        spec = self.spec
        return Kernel(
            "moe_routing",
            sigmoid=spec.scoring == "sigmoid",
            renormalize=spec.renormalize,
            groups=spec.groups,
            top_groups=spec.top_groups,
            biased=spec.biased,
            scale=spec.scale,
        )

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shape = logits.shape[0], self.spec.top_k
        weights, ids = (
            logits.new_empty(shape, dtype=torch.float32),
            logits.new_empty(shape, dtype=torch.int32),
        )
        self._kernel.run(logits=logits, bias=bias, weights=weights, ids=ids)
        return weights, ids


@cache
def _activation(spec: contracts.ExpertsSpec) -> Kernel:
    if isinstance(spec, contracts.ClampedExpertsSpec):
        return Kernel("clamped_swiglu", limit=spec.limit, alpha=spec.alpha, beta=spec.beta)
    return Kernel("gated_activation", activation=spec.activation)


def run_experts(
    spec: contracts.ExpertsSpec,
    kernels: Sequence[Kernel],
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: dict[str, Tensor],
    down: dict[str, Tensor],
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    """Runs the two projections, which each have a kernel and the operands that hold their weights."""
    held, counts = len(spec.held), (gate_up["weight"].shape[0], down["weight"].shape[0])
    if counts != (held, held):
        raise KernelError(
            f"The experts kernel needs the weights of {held} experts, but gate_up has "
            f"{counts[0]} and down has {counts[1]}."
        )
    inner = x.new_empty((ids.numel(), 2 * spec.intermediate_size))
    kernels[0].run(x=x, output=inner, ids=ids, bias=biases[0], **gate_up)
    inner = gate(_activation(spec), inner)
    parts, output = x.new_empty((*ids.shape, spec.hidden_size)), x.new_empty(x.shape)
    kernels[1].run(x=inner, output=as_rows(parts), ids=ids, bias=biases[1], **down)
    _MIX_EXPERTS.run(parts=parts, output=output, weights=weights)
    return output


class Experts(contracts.Experts):
    @cached_property
    def _kernels(self) -> list[Kernel]:
        return [Kernel("expert_linear", first_held=self.spec.held.start)] * 2

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return run_experts(self.spec, self._kernels, x, weights, ids, {"weight": gate_up}, {"weight": down})


class ClampedExperts(contracts.ClampedExperts):
    @cached_property
    def _kernels(self) -> list[Kernel]:
        return [Kernel("expert_linear", first_held=self.spec.held.start)] * 2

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
        stacks = {"weight": gate_up}, {"weight": down}
        return run_experts(self.spec, self._kernels, x, weights, ids, *stacks, (gate_up_bias, down_bias))


KERNELS = (MoeRouting, Experts, ClampedExperts)
