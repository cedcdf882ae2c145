"""SGLang's norms, rotary embeddings and gated activations on the kernels."""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.activation import GeluAndMul
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import DeepseekScalingRotaryEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.layers.elementwise import GatedActivation, Norm, rotate, step_angles
from dlpatch.kernels import contracts
from dlpatch.kernels.ops.activation import Activation

__all__ = ["bind_activation", "bind_norm", "bind_rotary"]

#: Options of SGLang's `RMSNorm` that the norm ops do not take.
_NORM_VARIANTS = ("variance_size_override", "fp32_residual", "override_orig_dtype")


def bind_norm(layer: Layer) -> PlainTorch | None:
    module = layer.module
    variants = [name for name in _NORM_VARIANTS if getattr(module, name)]
    if not module.has_weight:
        variants.append("no weight")
    elif module.weight.dtype != layer.dtype:
        variants.append(f"a weight in {module.weight.dtype}")
    if variants:
        return PlainTorch(contracts.RmsNorm.name, f"an RMSNorm has {' and '.join(variants)}")
    spec = contracts.NormSpec(dtype=layer.dtype, size=module.hidden_size, eps=module.variance_epsilon)
    norm = Norm(layer.context, spec)

    def forward(
        x: Tensor, residual: Tensor | None = None, post_residual_addition: Tensor | None = None, **_: Any
    ) -> Any:
        if residual is not None and post_residual_addition is not None:
            residual = residual + post_residual_addition
        return norm(x, module.weight, residual)

    module.forward = forward
    return None


def bind_rotary(layer: Layer) -> PlainTorch | None:
    module = layer.module
    # A subclass fits the op if it only computes other angles.
    known = (RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native)
    if type(module).forward_native not in known:
        return PlainTorch(contracts.Rotary.name, f"{type(module).__name__} has a rotation of its own")
    spec = contracts.RotarySpec(
        dtype=layer.dtype,
        head_dim=module.head_size,
        rotary_dim=module.rotary_dim,
        interleaved=not module.is_neox_style,
    )
    kernel = layer.context.build(contracts.Rotary, spec)

    def forward(
        positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None, **_: Any
    ) -> Any:
        if offsets is not None:
            positions = positions + offsets
        angles = step_angles(module, positions.flatten(), get_attn_backend().batch.memo)
        return rotate(kernel, query, key, *angles)

    module.forward = forward
    return None


def bind_activation(layer: Layer) -> None:
    activation: Activation = "silu"
    if isinstance(layer.module, GeluAndMul):
        activation = "gelu_tanh" if layer.module.approximate == "tanh" else "gelu"
    layer.module.forward = GatedActivation(layer.context, activation)
