"""RMS norms and gated activations on the kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.layers.elementwise import GatedActivation, Norm
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import NormSpec, RmsNorm
from dlpatch.kernels.ops.activation import Activation

__all__ = ["ACTIVATION_CONSTRUCTORS", "NORM_CONSTRUCTORS", "bind_activation", "bind_norm"]

NORM_CONSTRUCTORS = (
    Constructor(RMSNorm, "hidden_size eps var_hidden_size has_weight dtype"),
    Constructor(GemmaRMSNorm, "hidden_size eps"),
)
ACTIVATION_CONSTRUCTORS = (
    Constructor(SiluAndMul, "compile_native enforce_enable"),
    Constructor(GeluAndMul, "approximate"),
)


def bind_norm(layer: Layer) -> PlainTorch | None:
    module: RMSNorm | GemmaRMSNorm = layer.module
    dtype = layer.dtype
    name, is_gemma = type(module).__name__, isinstance(module, GemmaRMSNorm)
    if type(module).forward_native is not (GemmaRMSNorm if is_gemma else RMSNorm).forward_native:
        return PlainTorch(RmsNorm.name, f"{name} has a formula of its own")
    if not is_gemma and module.variance_size_override:
        return PlainTorch(RmsNorm.name, f"{name} takes the variance of only some of its inputs")
    has_weight = is_gemma or module.has_weight
    if has_weight and module.weight.dtype != dtype:
        return PlainTorch(RmsNorm.name, f"{name} has a {module.weight.dtype} weight in a {dtype} model")

    # A norm without a weight takes inputs of any size.
    @cache
    def norm_and_weight(size: int) -> tuple[Norm, Tensor]:
        norm = Norm(layer.context, NormSpec(dtype=dtype, size=size, eps=module.variance_epsilon))
        if not has_weight:
            return norm, torch.ones(size, dtype=dtype, device=layer.context.device.torch_device)
        return norm, module.weight

    # Gemma's checkpoints hold the weight's distance from one.
    @cache
    def whole_weight() -> Any:
        return module.weight.data + 1

    def forward(x: Tensor, residual: Tensor | None = None, **others: Any) -> Any:
        refuse_unknown(layer.name, others)
        if x.dtype != dtype or (residual is not None and residual.dtype != dtype):
            fallbacks.record_engine_code(RmsNorm.name, f"{name} got inputs that are not {dtype}")
            return module.forward_native(x, residual)
        norm, weight = norm_and_weight(x.shape[-1])
        return norm(x, whole_weight() if is_gemma else weight, residual)

    if has_weight:
        norm_and_weight(module.weight.shape[-1])
    if is_gemma:
        module.dlpatch_forget_weights = whole_weight.cache_clear
        _after_each_load(module.weight, lambda: whole_weight().copy_(module.weight.data + 1))
    # `forward` stays, because a subclass may do more there.
    module._forward_method = forward
    return None


def _after_each_load(weight: Any, refresh: Callable[[], object]) -> None:
    """A worker extension may call the model's `load_weights` itself, and the graphs then stay."""

    def load(parameter: Tensor, values: Tensor) -> None:
        default_weight_loader(parameter, values)
        with torch.inference_mode():
            refresh()

    weight.weight_loader = load


def bind_activation(layer: Layer) -> None:
    name: Activation = "silu"
    if isinstance(layer.module, GeluAndMul):
        name = "gelu_tanh" if layer.module.approximate == "tanh" else "gelu"
    activation = GatedActivation(layer.context, name)

    def forward(x: Tensor, **others: Any) -> Tensor:
        refuse_unknown(layer.name, others)
        return activation(x)

    layer.module.forward = forward
