"""Linear layers and the output head on the kernels."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from dlpatch.engines.shared.layers.arguments import refuse_unknown
from dlpatch.engines.shared.layers.binder import Layer, PlainTorch
from dlpatch.engines.shared.quantised.load import packing_of
from dlpatch.engines.vllm import compat
from dlpatch.engines.vllm.layers.quantised import PackedMethod
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import Linear, LinearSpec

__all__ = ["bind_linear", "check_logits_processor", "report_torch_linear"]


def bind_linear(layer: Layer) -> PlainTorch | None:
    """Binds a linear layer, or an embedding, which a model with tied weights also uses as its head."""
    module, method = layer.module, layer.module.quant_method
    if packing := packing_of(module):
        # It chose its kernel while the model loaded, to pack the weights.
        module.quant_method = PackedMethod(packing.project)
        return None
    if type(method).apply not in (UnquantizedLinearMethod.apply, UnquantizedEmbeddingMethod.apply):
        return PlainTorch(Linear.name, f"{type(module).__name__} computes with {type(method).__name__}")
    outputs, inputs = module.weight.shape
    spec = LinearSpec(dtype=module.weight.dtype, in_features=inputs, out_features=outputs)
    kernel = layer.context.build(Linear, spec)

    # Some models load the bias of their head, and then do not pass it.
    name, head_bias = layer.name, module.bias if isinstance(module, ParallelLMHead) else None

    def apply(layer: Any, x: Tensor, bias: Tensor | None = None, **others: Any) -> Tensor:
        refuse_unknown(name, others)
        # Towers transpose the output of their convolutions, and kernels take a dense last axis.
        x = x if x.stride(-1) == 1 else x.contiguous()
        return kernel(x, layer.weight, head_bias if bias is None else bias)

    # Layers may share one method object.
    module.quant_method = copy.copy(method)
    module.quant_method.apply = apply
    return None


def report_torch_linear(layer: Layer) -> PlainTorch:
    return PlainTorch(fallbacks.LAYER, "torch.nn.Linear is not one of vLLM's linear layers")


def check_logits_processor(layer: Layer) -> PlainTorch | None:
    """Reports a logits processor that does not call the kernel of the output head."""
    head_dtype = compat.HEAD_DTYPE.read(layer.module)
    if head_dtype in (None, layer.dtype):
        return None
    return PlainTorch(
        Linear.name, f"the output head computes in {head_dtype}, which is not the model's dtype"
    )
