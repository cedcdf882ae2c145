"""SGLang's norms and gated activations on the kernels."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.activation import GeluAndMul
from sglang.srt.layers.layernorm import Gemma4RMSNorm, GemmaRMSNorm, RMSNorm
from torch import Tensor

from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.layers.elementwise import GatedActivation, Norm
from dlpatch.kernels import contracts
from dlpatch.kernels.ops.activation import Activation

__all__ = ["bind_activation", "bind_norm"]

#: Options of SGLang's `RMSNorm` that the norm ops do not take.
_NORM_VARIANTS = ("variance_size_override", "fp32_residual", "override_orig_dtype")


def _weight_offset(norm: RMSNorm | GemmaRMSNorm) -> float:
    """Returns what the norm adds to its weight. One without a learned weight holds ones, or a fused scale."""
    if isinstance(norm, Gemma4RMSNorm):
        return norm.scale_shift if norm.with_scale else 0.0
    return 0.0 if isinstance(norm, RMSNorm) else 1.0


def bind_norm(layer: Layer) -> PlainTorch | None:
    module = layer.module
    variants = [name for name in _NORM_VARIANTS if isinstance(module, RMSNorm) and getattr(module, name)]
    if module.weight.dtype != layer.dtype:
        variants.append(f"a weight in {module.weight.dtype}")
    if variants:
        return PlainTorch(contracts.RmsNorm.name, f"an RMSNorm has {' and '.join(variants)}")
    eps = module.variance_epsilon if isinstance(module, (RMSNorm, GemmaRMSNorm)) else module.eps
    norm = Norm(layer.context, contracts.NormSpec(dtype=layer.dtype, size=len(module.weight), eps=eps))
    offset = _weight_offset(module)

    def forward(
        x: Tensor,
        residual: Tensor | None = None,
        post_residual_addition: Tensor | None = None,
        # The next layer, in case SGLang's kernel can quantise for it.
        quant_linear: Any = None,
        **unknown: Any,
    ) -> Any:
        if unknown:
            refuse_unknown(layer.name, unknown)
        if residual is not None and post_residual_addition is not None:
            residual = residual + post_residual_addition
        # The sum is not kept, because the weight may be updated.
        return norm(x, module.weight + offset if offset else module.weight, residual)

    module.forward = forward
    return None


def bind_activation(layer: Layer) -> None:
    activation: Activation = "silu"
    if isinstance(layer.module, GeluAndMul):
        activation = "gelu_tanh" if layer.module.approximate == "tanh" else "gelu"
    gated = GatedActivation(layer.context, activation)

    def forward(x: Tensor, **unknown: Any) -> Tensor:
        if unknown:
            refuse_unknown(layer.name, unknown)
        return gated(x)

    layer.module.forward = forward
