"""Routing and experts."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from dlpatch.errors import KernelError
from dlpatch.kernels import contracts
from dlpatch.vendors.cpu import launch
from dlpatch.vendors.cpu.kernels.dense import ACTIVATIONS, gate
from dlpatch.vendors.cpu.kernels.shapes import as_rows
from dlpatch.vendors.cpu.launch import Kernel, header

__all__ = ["KERNELS"]

_MIX_EXPERTS = header(Kernel.MIX_EXPERTS)


class MoeRouting(contracts.MoeRouting):
    @cached_property
    def _settings(self) -> bytes:
        spec = self.spec
        rules = spec.scoring == "sigmoid", spec.renormalize, spec.groups, spec.top_groups, spec.biased
        return header(Kernel.MOE_ROUTING, rules, [spec.scale])

    def __call__(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shape = logits.shape[0], self.spec.top_k
        weights, ids = (
            logits.new_empty(shape, dtype=torch.float32),
            logits.new_empty(shape, dtype=torch.int32),
        )
        launch.run(self._settings, logits, bias, weights, ids)
        return weights, ids


class Experts(contracts.Experts):
    @cached_property
    def _settings(self) -> tuple[bytes, bytes]:
        activation = ACTIVATIONS.index(self.spec.activation)
        project = header(Kernel.EXPERT_LINEAR, [self.spec.held.start])
        return project, header(Kernel.GATED_ACTIVATION, [activation])

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        held = len(self.spec.held)
        if not gate_up.shape[0] == down.shape[0] == held:
            raise KernelError(
                f"The experts kernel needs the weights of {held} experts, but gate_up has "
                f"{gate_up.shape[0]} and down has {down.shape[0]}."
            )
        project, activate = self._settings
        inner = x.new_empty((ids.numel(), gate_up.shape[1]))
        launch.run(project, x, inner, ids, gate_up)
        inner = gate(activate, inner)
        parts, output = x.new_empty((*ids.shape, down.shape[1])), x.new_empty(x.shape)
        launch.run(project, inner, as_rows(parts), ids, down)
        launch.run(_MIX_EXPERTS, parts, output, weights)
        return output


KERNELS = (MoeRouting, Experts)
