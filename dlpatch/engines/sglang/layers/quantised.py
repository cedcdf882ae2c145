"""Quantised checkpoints on the W8A8 and W4A16 kernels. The weights stay quantised in memory."""

from __future__ import annotations

import re
from typing import Any, ClassVar

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import LinearMethodBase, QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor

from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.engines.shared.features import QUANTISED
from dlpatch.engines.shared.layers import quantised
from dlpatch.kernels import contracts as ops

# A checkpoint names a fused layer by its parts, which are all stored alike.
_FIRST_PARTS = {"qkv_proj": "q_proj", "gate_up_proj": "gate_proj", "fused_qkv_a_proj_with_mqa": "q_a_proj"}


class _Method(LinearMethodBase):
    """Holds the checkpoint's tensors until they are loaded, then only what the kernel made of them."""

    _kernel: ops.W8A8Linear | ops.W4A16Linear

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._stored: list[str] = []
        self._packed: ops.Packed = ()

    def _expect(self, layer: Any, name: str, data: Tensor, **attributes: Any) -> None:
        if data.is_floating_point():
            data.fill_(torch.nan)
        parameter = torch.nn.Parameter(data, requires_grad=False)
        vars(parameter).update(attributes)
        layer.register_parameter(name, parameter)
        self._stored.append(name)

    def _take(self, layer: Any) -> list[Tensor]:
        tensors = [getattr(layer, name).data for name in self._stored]
        for name, tensor in zip(self._stored, tensors, strict=True):
            if tensor.is_floating_point() and tensor.isnan().any():
                SUPPORT.refuse("this checkpoint", f"Its quantised layer {self._prefix} lacks {name}.")
            delattr(layer, name)
        # SGLang answers a request to update weights with this, before it writes any.
        layer._derived_weight_cache_error = SUPPORT.refusal("quantised_weight_updates")
        return tensors

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernel(x, self._packed, bias)


class _W8A8Method(_Method):
    _kernel: ops.W8A8Linear

    def __init__(self, prefix: str, stores_offsets: bool = False) -> None:
        super().__init__(prefix)
        self._stores_offsets = stores_offsets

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
        self._expect(layer, "weight", torch.empty(outputs, inputs, dtype=torch.int8), input_dim=1, **by_row)
        for name in ("weight_scale", "weight_offset")[: 1 + self._stores_offsets]:
            self._expect(layer, name, torch.empty(outputs, 1, dtype=torch.float32), **by_row)
        spec = ops.LinearSpec(dtype=params_dtype, in_features=inputs, out_features=outputs)
        self._kernel = active.context().build(ops.W8A8Linear, spec)

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scale, *offsets = self._take(layer)
        if any(offset.any() for offset in offsets):
            SUPPORT.refuse_op("linear with asymmetric int8 weights", self._prefix)
        self._packed = self._kernel.prepare(weight, scale.flatten())


class _AwqMethod(_Method):
    _kernel: ops.W4A16Linear

    def __init__(self, prefix: str, group_size: int) -> None:
        super().__init__(prefix)
        self._group_size = group_size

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
        group_size = self._group_size if self._group_size > 0 else input_size
        if inputs % group_size:
            SUPPORT.refuse(
                "this `--tp-size`", f"It splits a group of {group_size} weights in {self._prefix}."
            )
        axes = {"input_dim": 0, "output_dim": 1, **extra_weight_attrs}
        for name, rows in (("qweight", inputs), ("qzeros", inputs // group_size)):
            words = torch.empty(rows, outputs // 8, dtype=torch.int32)
            self._expect(layer, name, words, packed_dim=1, pack_factor=8, **axes)
        self._expect(layer, "scales", torch.empty(inputs // group_size, outputs, dtype=params_dtype), **axes)
        spec = ops.W4A16Spec(
            dtype=params_dtype, in_features=inputs, out_features=outputs, group_size=group_size
        )
        self._kernel = active.context().build(ops.W4A16Linear, spec)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._packed = self._kernel.prepare(*quantised.unpack_awq(*self._take(layer)))


class _Config(QuantizationConfig):
    name: ClassVar[str]

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        if op := self.lacks():
            SUPPORT.refuse_op(op)

    def lacks(self) -> str | None:
        """The op that the checkpoint needs and the kernels do not have."""
        raise NotImplementedError

    def method_for(self, name: str) -> _Method | None:
        """For the layer that the checkpoint calls `name`. None: it is not quantised."""
        raise NotImplementedError

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, FusedMoE) and self.method_for(f"{prefix}.0.down_proj"):
            SUPPORT.refuse_op("quantised experts", prefix)
        if not isinstance(layer, LinearBase):
            return None
        parent, _, leaf = prefix.rpartition(".")
        return self.method_for(f"{parent}.{_FIRST_PARTS.get(leaf, leaf)}") or UnquantizedLinearMethod()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> _Config:
        return cls(config)

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [getattr(torch, name) for name in active.context().limits.dtypes]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["quant_config.json", "quantize_config.json", "quant_model_description.json"]

    def get_scaled_act_names(self) -> list[str]:
        return []


class _Awq(_Config):
    name = "awq"

    def lacks(self) -> str | None:
        return quantised.awq_lacks(self.settings)

    def method_for(self, name: str) -> _Method | None:
        if any(part in name for part in self.settings.get("modules_to_not_convert") or ()):
            return None
        return _AwqMethod(name, self.get_from_keys(self.settings, ["group_size", "q_group_size"]))


class _CompressedTensors(_Config):
    name = "compressed_tensors"

    def _names(self, name: str, patterns: list[str]) -> bool:
        return any(re.match(p[3:], name) if p.startswith("re:") else p in (name, "Linear") for p in patterns)

    def lacks(self) -> str | None:
        tied = getattr(self.settings.get("hf_config"), "tie_word_embeddings", False)
        head = "a quantised output head" if self.method_for("lm_head") and not tied else None
        return quantised.compressed_tensors_lacks(self.settings) or head

    def method_for(self, name: str) -> _Method | None:
        groups = self.settings.get("config_groups", {}).values()
        targeted = any(self._names(name, group["targets"]) for group in groups)
        return (
            _W8A8Method(name)
            if targeted and not self._names(name, self.settings.get("ignore") or [])
            else None
        )


class _ModelSlim(_Config):
    name = "modelslim"

    def lacks(self) -> str | None:
        kinds = {kind for name, kind in self.settings.items() if name.endswith(".weight")}
        if others := kinds - {"FLOAT", "W8A8_DYNAMIC"}:
            return f"{', '.join(sorted(others))} linear"
        return "a quantised output head" if self.method_for("lm_head") else None

    def method_for(self, name: str) -> _Method | None:
        if self.settings.get(f"{name}.weight", "FLOAT") == "FLOAT":
            return None
        return _W8A8Method(name, stores_offsets=f"{name}.weight_offset" in self.settings)


def config_class(quantization: str) -> type[_Config]:
    formats = {config.name: config for config in (_Awq, _CompressedTensors, _ModelSlim)}
    name = quantization.replace("-", "_")
    if name in QUANTISED:
        SUPPORT.require(name)
    if name not in formats:
        SUPPORT.refuse(f"{quantization} quantisation", f"The formats that load are {', '.join(formats)}.")
    return formats[name]
