"""Quantised checkpoints: which layers are quantised, and how. vLLM's own configs end in CUDA kernels."""

from __future__ import annotations

import re
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from dlpatch.engines.shared.layers.quantised import awq_lacks, compressed_tensors_lacks
from dlpatch.engines.vllm.layers.quantised_linear import DlpatchAwqMethod, DlpatchInt8Method
from dlpatch.engines.vllm.support import refuse, refuse_op

_MODELSLIM_FILE = "quant_model_description.json"


def read_config(model_config: Any) -> Checkpoint | None:
    """Raises for a format or scheme that no op contract covers."""
    described = model_config.model_arch_config.quantization_config
    if described is None:
        if model_config.quantization:
            refuse(f"quantising to {model_config.quantization} at load", "Use a quantised checkpoint.")
        kinds = get_hf_file_to_dict(_MODELSLIM_FILE, model_config.model, model_config.revision)
        return ModelSlim(kinds) if kinds else None
    method = described["quant_method"]
    if method == "awq":
        return Awq(described)
    if method == "compressed-tensors":
        return CompressedTensors(described)
    refuse(f"{method.upper()} checkpoints, which need an op for {method} linear")


class Checkpoint(QuantizationConfig):
    name: str

    def __init__(self, names: list[str], missing_op: str | None = None) -> None:
        super().__init__()
        if missing_op:
            refuse_op(missing_op, f"its {self.name} checkpoint")
        #: The layers that the format lists. What that means is the subclass's business.
        self.names = names

    def quantises(self, layer_name: str) -> bool:
        raise NotImplementedError

    def linear_method(self) -> Any:
        raise NotImplementedError

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if hasattr(layer, "moe_config") and self.quantises(f"{prefix}.0.down_proj"):
            refuse_op("quantised experts", prefix)
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        fused = self.packed_modules_mapping.get(leaf, [leaf])
        verdicts = {self.quantises(parent + dot + part) for part in fused}
        if len(verdicts) > 1:
            refuse_op("a fused projection that is only partly quantised", prefix)
        return self.linear_method() if verdicts.pop() else UnquantizedLinearMethod()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        # Some mappers also fold q_proj and its like into one name, so both spellings are kept.
        self.names += [
            name.rstrip(".") for name in hf_to_vllm_mapper.apply_list([f"{n}." for n in self.names])
        ]

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Checkpoint:
        raise NotImplementedError("read_config makes these")


class Awq(Checkpoint):
    name = "awq"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(list(config.get("modules_to_not_convert") or ()), awq_lacks(config))
        self.group_size = config.get("group_size", config.get("q_group_size", -1))

    def quantises(self, layer_name: str) -> bool:
        return not any(f".{skipped}." in f".{layer_name}." for skipped in self.names)

    def linear_method(self) -> Any:
        return DlpatchAwqMethod(self.group_size)


class CompressedTensors(Checkpoint):
    name = "compressed-tensors"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(list(config.get("ignore") or ()), compressed_tensors_lacks(config))
        self.targets = [
            name for group in config.get("config_groups", {}).values() for name in group["targets"]
        ]

    def quantises(self, layer_name: str) -> bool:
        def matches(pattern: str) -> bool:
            if pattern.startswith("re:"):
                return bool(re.match(pattern.removeprefix("re:"), layer_name))
            return pattern in (layer_name, "Linear")

        return any(map(matches, self.targets)) and not any(map(matches, self.names))

    def linear_method(self) -> Any:
        return DlpatchInt8Method(has_offset=False)


class ModelSlim(Checkpoint):
    name = "modelslim"

    def __init__(self, kinds: dict[str, Any]) -> None:
        weights = {name: kind for name, kind in kinds.items() if name.endswith(".weight") and kind != "FLOAT"}
        others = sorted(set(weights.values()) - {"W8A8_DYNAMIC"})
        others += [kinds[key] for key in ("kv_cache_type", "fa_quant_type") if kinds.get(key)]
        super().__init__([name.removesuffix(".weight") for name in weights], " and ".join(others))

    def quantises(self, layer_name: str) -> bool:
        return layer_name in self.names

    def linear_method(self) -> Any:
        return DlpatchInt8Method(has_offset=True)
