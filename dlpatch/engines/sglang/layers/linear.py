"""Linear layers and output heads on the kernels.

Only the product is replaced. The layer's own code still acts on all its arguments.
"""

from __future__ import annotations

from typing import Any

from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from torch import Tensor

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.binder import Layer
from dlpatch.engines.shared.quantised.load import packing_of
from dlpatch.engines.shared.quantised.packing import PackedLinear
from dlpatch.kernels import contracts

__all__ = ["bind_embedding", "bind_linear"]


class _KernelProduct:
    """The `apply` of a quantisation method, on the linear kernel."""

    def __init__(self, weight: Tensor, context: Context) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        spec = contracts.LinearSpec(dtype=weight.dtype, in_features=inputs, out_features=outputs)
        self._linear = context.build(contracts.Linear, spec)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._linear(x, layer.weight, bias)


class _KernelLinearMethod(_KernelProduct, UnquantizedLinearMethod):
    pass


class _KernelEmbeddingMethod(_KernelProduct, UnquantizedEmbeddingMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # SGLang loads the bias of a head, and then does not pass it.
        return super().apply(layer, x, getattr(layer, "bias", None) if bias is None else bias)


class _PackedMethod(LinearMethodBase):
    """It is no `UnquantizedLinearMethod`, since SGLang may multiply by the weight of such a layer itself."""

    def __init__(self, packing: PackedLinear) -> None:
        self._project = packing.project

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._project(x, bias)


def bind_linear(layer: Layer) -> None:
    module, packing = layer.module, packing_of(layer.module)
    # A quantised layer chose its kernel while the model loaded, to pack the weights.
    module.quant_method = (
        _PackedMethod(packing) if packing else _KernelLinearMethod(module.weight, layer.context)
    )


def bind_embedding(layer: Layer) -> None:
    """Binds the product of an output head. A model may use its embedding as the head; the lookup stays."""
    layer.module.quant_method = _KernelEmbeddingMethod(layer.module.weight, layer.context)
