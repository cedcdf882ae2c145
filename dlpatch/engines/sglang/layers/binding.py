"""Gives each layer of a loaded model its kernels. Layers of other kinds keep SGLang's plain-torch forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.activation import GeluAndMul, SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.moe.topk import TopK
from sglang.srt.layers.quantization.unquant import (
    UnquantizedEmbeddingMethod,
    UnquantizedFusedMoEMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.rope_variant import DeepseekScalingRotaryEmbedding
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from dlpatch.engines.sglang.layers import moe
from dlpatch.engines.shared import active
from dlpatch.kernels import contracts as ops
from dlpatch.kernels.ops.activation import Activation

Forward = Callable[..., Any]


class _KernelProduct:
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        spec = ops.LinearSpec(dtype=weight.dtype, in_features=inputs, out_features=outputs)
        self._linear = active.context().build(ops.Linear, spec)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._linear(x, layer.weight, bias)


class KernelLinearMethod(_KernelProduct, UnquantizedLinearMethod):
    pass


class KernelHeadMethod(_KernelProduct, UnquantizedEmbeddingMethod):
    """The output head, which may also be the embedding."""


def _norm(layer: Any, dtype: torch.dtype) -> Forward | None:
    unusual = layer.variance_size_override or layer.fp32_residual or layer.override_orig_dtype
    if unusual or not layer.has_weight or layer.weight.dtype != dtype:
        return None
    spec = ops.NormSpec(dtype=dtype, size=layer.hidden_size, eps=layer.variance_epsilon)
    norm, add_norm = active.context().build(ops.RmsNorm, spec), active.context().build(ops.AddRmsNorm, spec)

    def forward(
        x: Tensor, residual: Tensor | None = None, post_residual_addition: Tensor | None = None, **_: Any
    ) -> Any:
        if residual is None:
            return norm(x, layer.weight)
        if post_residual_addition is not None:
            residual = residual + post_residual_addition
        return add_norm(x, residual, layer.weight)

    return forward


def _rotary(layer: Any, dtype: torch.dtype) -> Forward | None:
    # Subclasses that only compute other angles fit the contract.
    known = (RotaryEmbedding.forward_native, DeepseekScalingRotaryEmbedding.forward_native)
    if type(layer).forward_native not in known:
        return None
    spec = ops.RotarySpec(
        dtype=dtype,
        head_dim=layer.head_size,
        rotary_dim=layer.rotary_dim,
        interleaved=not layer.is_neox_style,
    )
    rotate = active.context().build(ops.Rotary, spec)

    def forward(
        positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None, **_: Any
    ) -> Any:
        if offsets is not None:
            positions = positions + offsets
        # All layers share this module, so one lookup serves the step.
        memo = get_attn_backend().batch.memo
        looked_up, cos, sin = memo.get(layer, (None, None, None))
        if looked_up is not positions:
            cos, sin = layer.cos_sin_cache.index_select(0, positions.flatten()).chunk(2, -1)
            memo[layer] = positions, cos, sin
        heads = (cos.shape[0], -1, spec.head_dim)
        turned_query, turned_key = rotate(query.view(heads), key.view(heads), cos, sin)
        return turned_query.reshape(query.shape), turned_key.reshape(key.shape)

    return forward


def _activation(layer: Any, parent: Any, dtype: torch.dtype) -> Forward | None:
    size = getattr(getattr(parent, "down_proj", None), "input_size_per_partition", None)
    if size is None:
        return None
    kind: Activation = "silu"
    if isinstance(layer, GeluAndMul):
        kind = "gelu_tanh" if layer.approximate == "tanh" else "gelu"
    return active.context().build(
        ops.GatedActivation, ops.ActivationSpec(dtype=dtype, size=size, activation=kind)
    )


def _kernel_forward(layer: Any, parent: Any, dtype: torch.dtype, experts: int | None) -> Forward | None:
    if type(layer) is RMSNorm:
        return _norm(layer, dtype)
    if isinstance(layer, RotaryEmbedding):
        return _rotary(layer, dtype)
    if type(layer) in (SiluAndMul, GeluAndMul):
        return _activation(layer, parent, dtype)
    if isinstance(layer, TopK):
        return moe.routing(layer.topk_config, dtype, experts)
    if isinstance(layer, UnquantizedFusedMoEMethod):
        return moe.experts(parent, dtype)
    return None


def bind_kernels(model: Any, dtype: torch.dtype) -> None:
    for parent in model.modules():
        if type(getattr(parent, "quant_method", None)) is UnquantizedLinearMethod:
            parent.quant_method = KernelLinearMethod(parent.weight)
        head = getattr(parent, "lm_head", None)
        if type(getattr(head, "quant_method", None)) is UnquantizedEmbeddingMethod:
            head.quant_method = KernelHeadMethod(head.weight)  # type: ignore[union-attr]
        experts = getattr(getattr(parent, "experts", None), "num_experts", None)
        for layer in parent.children():
            if forward := _kernel_forward(layer, parent, dtype, experts):
                # Not `register_oot_forward`: that goes by class, and a kernel is chosen by layer.
                layer.forward = forward
