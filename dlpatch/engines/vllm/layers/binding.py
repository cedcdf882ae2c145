"""Puts the layers of a loaded model on the vendor's kernels.

Binding instances, after loading, reaches subclasses (vLLM's `register_oot` matches exact names), sees the
shapes that each rank really holds, and leaves every weight where vLLM's loader put it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.layers.attention import bind_attention
from dlpatch.engines.vllm.layers.mla import bind_latent_attention
from dlpatch.engines.vllm.layers.moe import bind_mixture, is_mixture
from dlpatch.engines.vllm.layers.rotary import bind_rotary
from dlpatch.engines.vllm.layers.vision import bind_vision_attention, is_vision_attention
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import (
    ActivationSpec,
    AddRmsNorm,
    GatedActivation,
    Linear,
    LinearSpec,
    NormSpec,
    RmsNorm,
)
from dlpatch.kernels.ops.activation import Activation


def bind_kernels(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Raises if a layer needs an op that no contract covers. Layers in plain torch are left as they are."""
    for name, layer in model.named_modules():
        if type(layer) is Attention:
            bind_attention(layer, dtype)
        elif type(layer) is MLAAttention:
            bind_latent_attention(layer, dtype)
        elif isinstance(layer, AttentionLayerBase):
            SUPPORT.refuse_op(type(layer).__name__, name)
        elif is_mixture(layer):
            bind_mixture(layer, dtype)
        elif is_vision_attention(layer):
            bind_vision_attention(layer, dtype)
        for kind, bind in _BINDERS:
            if isinstance(layer, kind):
                bind(layer, dtype)


def _bind_linear(layer: Any, dtype: torch.dtype) -> None:
    if not isinstance(layer.quant_method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod):
        return
    outputs, inputs = layer.weight.shape
    spec = LinearSpec(dtype=layer.weight.dtype, in_features=inputs, out_features=outputs)
    linear = active.context().build(Linear, spec)

    def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, bias)

    layer.quant_method = copy.copy(layer.quant_method)
    layer.quant_method.apply = apply


def _bind_norm(layer: Any, dtype: torch.dtype) -> None:
    overridden = type(layer).forward_native is not RMSNorm.forward_native
    if overridden or layer.variance_size_override or not layer.has_weight or layer.weight.dtype != dtype:
        return
    spec = NormSpec(dtype=dtype, size=layer.hidden_size, eps=layer.variance_epsilon)
    norm, add_norm = active.context().build(RmsNorm, spec), active.context().build(AddRmsNorm, spec)

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dtype != dtype:
            return layer.forward_native(x, residual)
        return norm(x, layer.weight) if residual is None else add_norm(x, residual, layer.weight)

    # Not `forward`: a subclass may do more there.
    layer._forward_method = forward


def _bind_activation(layer: Any, dtype: torch.dtype) -> None:
    activation: Activation
    if type(layer) is SiluAndMul:
        activation = "silu"
    elif type(layer) is GeluAndMul:
        activation = "gelu_tanh" if layer.approximate == "tanh" else "gelu"
    else:
        return
    # vLLM's layer does not know its width, and may be shared between layers of different widths.
    by_width: dict[int, GatedActivation] = {}

    def forward(x: Tensor) -> Tensor:
        width = x.shape[-1] // 2
        if width not in by_width:
            spec = ActivationSpec(dtype=dtype, size=width, activation=activation)
            by_width[width] = active.context().build(GatedActivation, spec)
        return by_width[width](x)

    layer.forward = forward


_BINDERS: list[tuple[Any, Callable[[Any, torch.dtype], None]]] = [
    ((LinearBase, VocabParallelEmbedding), _bind_linear),
    (RMSNorm, _bind_norm),
    ((SiluAndMul, GeluAndMul), _bind_activation),
    (RotaryEmbeddingBase, bind_rotary),
]
