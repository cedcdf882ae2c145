"""Linear layers that load a checkpoint's quantised tensors, and keep only what their kernel packs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.parameter import (
    ChannelQuantScaleParameter,
    GroupQuantScaleParameter,
    ModelWeightParameter,
    PackedvLLMParameter,
)

from dlpatch.engines.shared.checkpoints import AwqScheme, Int8Scheme
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.quantised import unpack_awq
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import LinearSpec, Packed, W4A16Linear, W4A16Spec, W8A8Linear

__all__ = ["DlpatchAwqMethod", "DlpatchInt8Method", "QuantisedMethod"]

# vLLM's LoRA layers find a quantised layer's device by this name.
_PACKED = "weight_packed"


class QuantisedMethod(LinearMethodBase):
    """Holds a layer's tensors until they are loaded, and then only what its kernel made of them."""

    kernel: W8A8Linear | W4A16Linear

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        outputs = sum(output_partition_sizes)
        self.spec = LinearSpec(dtype=params_dtype, in_features=input_size_per_partition, out_features=outputs)
        parameters = self.parameters(input_size, weight_loader=extra_weight_attrs["weight_loader"])
        self.names = list(parameters)
        for name, parameter in parameters.items():
            layer.register_parameter(name, parameter)

    def parameters(self, unsplit_inputs: int, **loader: Any) -> dict[str, Tensor]:
        """Returns the empty parameters that vLLM's loader fills, by their names in the checkpoint."""
        raise NotImplementedError

    def pack(self, layer_name: str, **loaded: Tensor) -> Packed:
        """Chooses the kernel, and returns the loaded tensors in its layout."""
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        packed = self.pack(layer.prefix, **{name: getattr(layer, name).data for name in self.names})
        for name in self.names:
            delattr(layer, name)
        # As parameters, they follow when vLLM reloads the weights, or discards them to sleep.
        self.packed_names = [_PACKED, *(f"{_PACKED}_{index}" for index in range(1, len(packed)))]
        for name, tensor in zip(self.packed_names, packed, strict=True):
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.kernel(x, tuple(getattr(layer, name) for name in self.packed_names), bias)


# vLLM registers such methods by class name, so the names have a prefix.
class DlpatchInt8Method(QuantisedMethod):
    kernel: W8A8Linear

    def __init__(self, scheme: Int8Scheme, context: Context) -> None:
        self._scheme, self._context = scheme, context

    def parameters(self, unsplit_inputs: int, **loader: Any) -> dict[str, Tensor]:
        outputs = self.spec.out_features

        def per_output() -> Any:
            data = torch.zeros(outputs, 1, dtype=torch.float32)
            return ChannelQuantScaleParameter(data=data, output_dim=0, **loader)

        weight = torch.empty(outputs, self.spec.in_features, dtype=torch.int8)
        parameters = {
            "weight": ModelWeightParameter(data=weight, input_dim=1, output_dim=0, **loader),
            "weight_scale": per_output(),
        }
        if self._scheme.has_offset:
            parameters["weight_offset"] = per_output()
        return parameters

    def pack(self, layer_name: str, **loaded: Tensor) -> Packed:
        if self._scheme.has_offset and loaded["weight_offset"].any():
            SUPPORT.refuse_op("linear layers with asymmetric int8 weights", layer_name)
        self.kernel = self._context.build(W8A8Linear, self.spec)
        return self.kernel.prepare(loaded["weight"], loaded["weight_scale"].flatten())


class DlpatchAwqMethod(QuantisedMethod):
    def __init__(self, scheme: AwqScheme, context: Context) -> None:
        self._scheme, self._context = scheme, context

    def parameters(self, unsplit_inputs: int, **loader: Any) -> dict[str, Tensor]:
        inputs, outputs = self.spec.in_features, self.spec.out_features
        self._group_size = self._scheme.group_size or unsplit_inputs
        groups, rest = divmod(inputs, self._group_size)
        if rest or outputs % 8:
            SUPPORT.refuse(
                f"AWQ groups of {self._group_size} in a layer of {outputs} x {inputs} weights",
                "Use fewer ranks, so that no group is split.",
            )
        axes = {"input_dim": 0, "output_dim": 1, **loader}

        def packed(rows: int) -> Any:
            data = torch.empty(rows, outputs // 8, dtype=torch.int32)
            return PackedvLLMParameter(data=data, packed_dim=1, packed_factor=8, **axes)

        scales = GroupQuantScaleParameter(data=torch.zeros(groups, outputs, dtype=self.spec.dtype), **axes)
        return {"qweight": packed(inputs), "qzeros": packed(groups), "scales": scales}

    def pack(self, layer_name: str, **loaded: Tensor) -> Packed:
        spec = W4A16Spec(group_size=self._group_size, **vars(self.spec))
        self.kernel = kernel = self._context.build(W4A16Linear, spec)
        return kernel.prepare(*unpack_awq(**loaded))


register_weight_loader_v2_supported_method(DlpatchInt8Method)
register_weight_loader_v2_supported_method(DlpatchAwqMethod)
