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

from dlpatch.engines.shared import active
from dlpatch.engines.shared.checkpoints import AwqScheme, Int8Scheme
from dlpatch.engines.shared.layers.quantised import unpack_awq
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.kernels.contracts import LinearSpec, Packed, W4A16Linear, W4A16Spec, W8A8Linear


class _Method(LinearMethodBase):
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
        self.loaded = self.parameters(input_size, weight_loader=extra_weight_attrs["weight_loader"])
        for name, parameter in self.loaded.items():
            layer.register_parameter(name, parameter)

    def parameters(self, whole_inputs: int, **loader: Any) -> dict[str, Tensor]:
        raise NotImplementedError

    def pack(self, name: str, **loaded: Tensor) -> Packed:
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        self.packed = self.pack(layer.prefix, **{name: value.data for name, value in self.loaded.items()})
        for name in self.loaded:
            delattr(layer, name)
        self.loaded = {}
        for index, tensor in enumerate(self.packed):
            layer.register_buffer(f"packed_{index}", tensor, persistent=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.kernel(x, self.packed, bias)


# vLLM's list of such methods goes by class name, hence the prefix.
class DlpatchInt8Method(_Method):
    kernel: W8A8Linear

    def __init__(self, scheme: Int8Scheme) -> None:
        self._by_row = ("weight_scale", "weight_offset") if scheme.has_offset else ("weight_scale",)

    def parameters(self, whole_inputs: int, **loader: Any) -> dict[str, Tensor]:
        rows = self.spec.out_features
        weight = torch.empty(rows, self.spec.in_features, dtype=torch.int8)
        by_row = {name: torch.zeros(rows, 1, dtype=torch.float32) for name in self._by_row}
        return {
            "weight": ModelWeightParameter(data=weight, input_dim=1, output_dim=0, **loader),
            **{
                name: ChannelQuantScaleParameter(data=x, output_dim=0, **loader) for name, x in by_row.items()
            },
        }

    def pack(self, name: str, **loaded: Tensor) -> Packed:
        if "weight_offset" in loaded and loaded["weight_offset"].any():
            SUPPORT.refuse_op("linear with asymmetric int8 weights", name)
        _check_scales(loaded["weight_scale"], name)
        self.kernel = active.context().build(W8A8Linear, self.spec)
        return self.kernel.prepare(loaded["weight"], loaded["weight_scale"].flatten())


class DlpatchAwqMethod(_Method):
    def __init__(self, scheme: AwqScheme) -> None:
        self._scheme = scheme

    def parameters(self, whole_inputs: int, **loader: Any) -> dict[str, Tensor]:
        inputs, outputs = self.spec.in_features, self.spec.out_features
        self._group_size = self._scheme.group_size or whole_inputs
        groups, rest = divmod(inputs, self._group_size)
        if rest or outputs % 8:
            SUPPORT.refuse(
                f"AWQ groups of {self._group_size} in a {outputs} x {inputs} layer", "Use fewer ranks."
            )
        axes = {"input_dim": 0, "output_dim": 1, **loader}

        def words(rows: int) -> Any:
            data = torch.empty(rows, outputs // 8, dtype=torch.int32)
            return PackedvLLMParameter(data=data, packed_dim=1, packed_factor=8, **axes)

        scales = GroupQuantScaleParameter(data=torch.zeros(groups, outputs, dtype=self.spec.dtype), **axes)
        return {"qweight": words(inputs), "qzeros": words(groups), "scales": scales}

    def pack(self, name: str, **loaded: Tensor) -> Packed:
        _check_scales(loaded["scales"], name)
        self.kernel = kernel = active.context().build(
            W4A16Linear, W4A16Spec(group_size=self._group_size, **vars(self.spec))
        )
        return kernel.prepare(*unpack_awq(**loaded))


def _check_scales(scales: Tensor, name: str) -> None:
    # vLLM does not check that a quantised model's weights were all in the checkpoint.
    if not scales.any():
        SUPPORT.refuse(
            f"this checkpoint: its config has {name} quantised, but it holds no scales for that layer"
        )


register_weight_loader_v2_supported_method(DlpatchInt8Method)
register_weight_loader_v2_supported_method(DlpatchAwqMethod)
