"""RMS norms and gated activations on the kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNorm

from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.layers.elementwise import GatedActivation, Norm
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import NormSpec, RmsNorm

__all__ = ["bind_gelu", "bind_norm", "bind_silu"]


def bind_norm(layer: Layer) -> PlainTorch | None:
    module, dtype = layer.module, layer.dtype
    name = type(module).__name__
    if type(module).forward_native is not RMSNorm.forward_native:
        return PlainTorch(RmsNorm.name, f"{name} has a formula of its own")
    if module.variance_size_override:
        return PlainTorch(RmsNorm.name, f"{name} takes the variance of only some of its inputs")
    if not module.has_weight:
        return PlainTorch(RmsNorm.name, f"{name} has no weight")
    if module.weight.dtype != dtype:
        return PlainTorch(RmsNorm.name, f"{name} has a {module.weight.dtype} weight in a {dtype} model")
    norm = Norm(layer.context, NormSpec(dtype=dtype, size=module.hidden_size, eps=module.variance_epsilon))

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dtype != dtype:
            fallbacks.record_engine_code(RmsNorm.name, f"{name} got {x.dtype} inputs in a {dtype} model")
            return module.forward_native(x, residual)
        return norm(x, module.weight, residual)

    # `forward` stays, because a subclass may do more there.
    module._forward_method = forward
    return None


def bind_silu(layer: Layer) -> None:
    layer.module.forward = GatedActivation(layer.context, "silu")


def bind_gelu(layer: Layer) -> None:
    is_approximate = layer.module.approximate == "tanh"
    layer.module.forward = GatedActivation(layer.context, "gelu_tanh" if is_approximate else "gelu")
