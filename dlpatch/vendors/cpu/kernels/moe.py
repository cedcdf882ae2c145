"""Routing and experts."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from dlpatch.errors import KernelError
from dlpatch.kernels import contracts
from dlpatch.vendors.cpu.kernels.dense import gate
from dlpatch.vendors.cpu.kernels.shapes import as_rows
from dlpatch.vendors.cpu.launch import Kernel

__all__ = ["KERNELS"]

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


class Experts(contracts.Experts):
    @cached_property
    def _kernels(self) -> tuple[Kernel, Kernel]:
        project = Kernel("expert_linear", first_held=self.spec.held.start)
        return project, Kernel("gated_activation", activation=self.spec.activation)

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        held = len(self.spec.held)
        if not gate_up.shape[0] == down.shape[0] == held:
            raise KernelError(
                f"The experts kernel needs the weights of {held} experts, but gate_up has "
                f"{gate_up.shape[0]} and down has {down.shape[0]}."
            )
        project, activate = self._kernels
        inner = x.new_empty((ids.numel(), gate_up.shape[1]))
        project.run(x=x, output=inner, ids=ids, weight=gate_up)
        inner = gate(activate, inner)
        parts, output = x.new_empty((*ids.shape, down.shape[1])), x.new_empty(x.shape)
        project.run(x=inner, output=as_rows(parts), ids=ids, weight=down)
        _MIX_EXPERTS.run(parts=parts, output=output, weights=weights)
        return output


KERNELS = (MoeRouting, Experts)
