"""LoRA in a mixture of experts.

An adapter changes what an expert's activation gets, so the `experts` op cannot apply it. The tokens of such
adapters run in plain torch. All other tokens stay on the kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch
from torch import Tensor
from vllm.lora.layers.fused_moe import FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl

from dlpatch.engines.shared.layers.experts import ExpertsCall
from dlpatch.engines.shared.lora.products import of_expert
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import Experts

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

__all__ = ["AdaptedExperts", "adapt_experts", "allow_adapters"]


class _Adapters(Protocol):
    """The part of `worker.adapters.Adapters` that says which adapters a step has."""

    slots_in_step: list[int]

    def of_tokens(self, count: int) -> Tensor: ...


class _ModularKernel(LoRAExpertsMixin):
    """vLLM wraps only experts that have a kernel of this form. It is never run."""

    def __init__(self, experts: RoutedExperts) -> None:
        self.moe_config = experts.moe_config
        self.impl = object.__new__(FusedMoEKernelModularImpl)
        self.fused_experts, self.prepare_finalize = self, None


def allow_adapters(runner: MoERunner, experts: RoutedExperts, in_torch: Callable[..., ExpertsCall]) -> None:
    """Lets vLLM's LoRA layer wrap bound experts. `in_torch(changes=...)` makes them in plain torch."""
    method: Any = experts.quant_method

    def keep_method(modular_method: object) -> None:
        method.moe_kernel = None

    method.moe_kernel, method.in_torch = _ModularKernel(experts), in_torch
    runner._replace_quant_method = keep_method


def adapt_experts(model: torch.nn.Module) -> list[AdaptedExperts]:
    """Makes the experts that vLLM has wrapped apply their adapters, and returns them."""
    return [AdaptedExperts(module) for module in model.modules() if isinstance(module, FusedMoEWithLoRA)]


class AdaptedExperts:
    """Takes the place of the kernel of one layer's experts."""

    def __init__(self, layer: FusedMoEWithLoRA) -> None:
        method = layer.quant_method
        self._layer, self._kernel, self._in_torch = layer, method.kernel, method.in_torch
        self._adapters = cast(_Adapters, layer.punica_wrapper)
        method.kernel = self
        # vLLM notes here which slots have weights for these experts. Only the host needs to know.
        layer.adapter_enabled = layer.adapter_enabled.cpu()
        self._has_weights = layer.adapter_enabled.numpy()
        #: The adapters of the current step that change these experts. Without any, a graph is right.
        self.slots: list[int] = []

    def begin_step(self, has_requests: bool) -> None:
        # The steps at start have adapters of zeros, which must not keep graphs from being captured.
        used = self._adapters.slots_in_step if has_requests else []
        self.slots = [slot for slot in used if self._has_weights[slot]]

    def __call__(self, x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        result: Tensor = self._kernel(x, weights, ids, gate_up, down)
        layer = self._layer
        for slot in self.slots:
            fallbacks.record(Experts.name, "an adapter changes the experts, so its steps also run eagerly")
            changes = (
                partial(of_expert, slot, layer.w13_lora_a_stacked, layer.w13_lora_b_stacked),
                partial(of_expert, slot, layer.w2_lora_a_stacked, layer.w2_lora_b_stacked),
            )
            rows = (self._adapters.of_tokens(len(x)).cpu() == slot).nonzero()[:, 0].to(x.device)
            result[rows] = self._in_torch(changes=changes)(x[rows], weights[rows], ids[rows], gate_up, down)
        return result
