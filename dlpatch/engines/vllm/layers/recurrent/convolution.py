"""The gated short convolution of LFM2, and the layers in which vLLM keeps any convolution's weight."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from dlpatch.engines.shared.layers.arguments import Constructor, refuse_unknown
from dlpatch.engines.shared.layers.binder import Binding, Layer, PlainTorch, exactly
from dlpatch.engines.shared.layers.recurrent import Convolution
from dlpatch.engines.vllm.layers.recurrent.states import chain
from dlpatch.engines.vllm.runner.step import batch_of
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import ConvSpec

__all__ = ["BINDINGS"]

_CONSTRUCTOR = Constructor(ShortConv, "config dim layer_idx model_config cache_config quant_config prefix")


def _bind_short_conv(layer: Layer) -> None:
    module: ShortConv = layer.module
    conv = module.conv
    channels, _, width = conv.weight.shape
    spec = ConvSpec(dtype=layer.dtype, chain=chain(), channels=channels, width=width, silu=False)
    convolve = Convolution(layer.context, spec, [channels])

    def forward(hidden_states: Tensor, output: Tensor, **others: Any) -> None:
        refuse_unknown(layer.name, others)
        before, after, x = module.in_proj(hidden_states)[0].chunk(3, -1)
        mixed = convolve(before * x, conv.weight, conv.bias, module.kv_cache[0], batch_of(module))
        output.copy_(module.out_proj(after * mixed)[0])

    module.forward = forward
    module.dlpatch_states = convolve.rows


def _holds_conv_weight(module: Any) -> bool:
    """vLLM shards a convolution's weight through a linear layer, which it never calls."""
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return isinstance(module, LinearBase) and weight is not None and weight.dim() == 3


def _check_conv_weight(layer: Layer) -> PlainTorch | None:
    if "dlpatch_states" in vars(layer.parent):
        return None
    return PlainTorch(fallbacks.LAYER, f"the convolution of {type(layer.parent).__name__} has no op")


BINDINGS = (
    Binding(exactly(ShortConv), _bind_short_conv, constructors=[_CONSTRUCTOR]),
    Binding(_holds_conv_weight, _check_conv_weight),
)
