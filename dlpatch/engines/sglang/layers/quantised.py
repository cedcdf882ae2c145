"""Quantised checkpoints on the W8A8 and W4A16 kernels. The weights stay quantised in memory."""

from __future__ import annotations

from functools import cache
from typing import Any, ClassVar

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import LinearMethodBase, QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.checkpoints import MODELSLIM_FILE, AwqScheme, Int8Scheme, read_checkpoint
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.layers.quantised import unpack_awq
from dlpatch.kernels import contracts

__all__ = ["AwqMethod", "W8A8Method", "config_class"]

#: The names that a checkpoint has for the parts of a layer that SGLang fuses.
_FUSED_LAYERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class _Method(LinearMethodBase):
    """Holds the checkpoint's tensors until they are loaded, and then only the kernel's packed form."""

    _kernel: contracts.W8A8Linear | contracts.W4A16Linear

    def __init__(self, layer_name: str, context: Context) -> None:
        self._layer_name = layer_name
        self._context = context
        self._parameter_names: list[str] = []
        self._packed: contracts.Packed = ()

    def _add_parameter(self, layer: Any, name: str, data: Tensor, **attributes: Any) -> None:
        parameter = torch.nn.Parameter(data, requires_grad=False)
        vars(parameter).update(attributes)
        layer.register_parameter(name, parameter)
        self._parameter_names.append(name)

    def _take_parameters(self, layer: Any) -> list[Tensor]:
        """Removes the loaded tensors from the layer, and returns them."""
        tensors = [getattr(layer, name).data for name in self._parameter_names]
        for name in self._parameter_names:
            delattr(layer, name)
        # SGLang answers a request to update weights with this message, before it writes any.
        layer._derived_weight_cache_error = SUPPORT.refusal("quantised_weight_updates")
        return tensors

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernel(x, self._packed, bias)


class W8A8Method(_Method):
    """Loads and runs a linear layer with int8 weights."""

    _kernel: contracts.W8A8Linear

    def __init__(self, layer_name: str, context: Context, scheme: Int8Scheme) -> None:
        super().__init__(layer_name, context)
        self._scheme = scheme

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
        inputs, outputs = input_size_per_partition, sum(output_partition_sizes)
        by_row = {"output_dim": 0, **extra_weight_attrs}
        weight = torch.empty(outputs, inputs, dtype=torch.int8)
        self._add_parameter(layer, "weight", weight, input_dim=1, **by_row)
        self._add_parameter(layer, "weight_scale", torch.empty(outputs, 1, dtype=torch.float32), **by_row)
        if self._scheme.has_offset:
            self._add_parameter(
                layer, "weight_offset", torch.empty(outputs, 1, dtype=torch.float32), **by_row
            )
        spec = contracts.LinearSpec(dtype=params_dtype, in_features=inputs, out_features=outputs)
        self._kernel = self._context.build(contracts.W8A8Linear, spec)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scale, *offsets = self._take_parameters(layer)
        if any(offset.any() for offset in offsets):
            SUPPORT.refuse_op("asymmetric int8 weights", self._layer_name)
        self._packed = self._kernel.prepare(weight, scale.flatten())


class AwqMethod(_Method):
    """Loads and runs a linear layer with AWQ's 4-bit weights."""

    _kernel: contracts.W4A16Linear

    def __init__(self, layer_name: str, context: Context, scheme: AwqScheme) -> None:
        super().__init__(layer_name, context)
        self._scheme = scheme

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
        inputs, outputs = input_size_per_partition, sum(output_partition_sizes)
        group_size = self._scheme.group_size or input_size
        if inputs % group_size:
            SUPPORT.refuse(
                "this `--tp-size` for this checkpoint",
                f"It would split a group of {group_size} weights in {self._layer_name}. Use fewer ranks.",
            )
        axes = {"input_dim": 0, "output_dim": 1, **extra_weight_attrs}
        for name, rows in (("qweight", inputs), ("qzeros", inputs // group_size)):
            words = torch.empty(rows, outputs // 8, dtype=torch.int32)
            self._add_parameter(layer, name, words, packed_dim=1, pack_factor=8, **axes)
        scales = torch.empty(inputs // group_size, outputs, dtype=params_dtype)
        self._add_parameter(layer, "scales", scales, **axes)
        spec = contracts.W4A16Spec(
            dtype=params_dtype, in_features=inputs, out_features=outputs, group_size=group_size
        )
        self._kernel = self._context.build(contracts.W4A16Linear, spec)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._packed = self._kernel.prepare(*unpack_awq(*self._take_parameters(layer)))


class _Config(QuantizationConfig):
    """Gives each layer its method. SGLang creates it from the settings alone, so the class holds the rest."""

    method: ClassVar[str]
    context: ClassVar[Context]

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.checkpoint = read_checkpoint(self.method, settings, SUPPORT)
        if not getattr(settings.get("hf_config"), "tie_word_embeddings", False):
            self.checkpoint.check_output_head()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, FusedMoE):
            self.checkpoint.check_experts(prefix)
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        scheme = self.checkpoint.scheme_for([parent + dot + part for part in _FUSED_LAYERS.get(leaf, [leaf])])
        if isinstance(scheme, Int8Scheme):
            return W8A8Method(prefix, self.context, scheme)
        if isinstance(scheme, AwqScheme):
            return AwqMethod(prefix, self.context, scheme)
        return UnquantizedLinearMethod()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> _Config:
        return cls(config)

    def get_name(self) -> str:
        return self.method.replace("-", "_")

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, name) for name in self.context.limits.dtypes]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["quant_config.json", "quantize_config.json", MODELSLIM_FILE]

    def get_scaled_act_names(self) -> list[str]:
        return []


@cache
def config_class(method: str, context: Context) -> type:
    """Returns the `QuantizationConfig` class for a value of `--quantization`."""
    return type("KernelQuantizationConfig", (_Config,), {"method": method, "context": context})
