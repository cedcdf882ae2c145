"""The quantisation config that vLLM gets for a quantised checkpoint. vLLM's own end in CUDA kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from dlpatch.engines.shared.checkpoints import MODELSLIM_FILE, AwqScheme, Checkpoint, read_checkpoint
from dlpatch.engines.shared.context import Context
from dlpatch.engines.vllm.layers.quantised_linear import DlpatchAwqMethod, DlpatchInt8Method
from dlpatch.engines.vllm.support import SUPPORT

if TYPE_CHECKING:
    from vllm.config.model import ModelConfig
    from vllm.model_executor.models.utils import WeightsMapper

__all__ = ["read_config"]


def read_config(model_config: ModelConfig, get_context: Callable[[], Context]) -> CheckpointConfig | None:
    """Returns None for a float checkpoint. Raises `UnsupportedError` if no op can run its format."""
    if (settings := model_config.model_arch_config.quantization_config) is not None:
        method = settings["quant_method"]
    else:
        if model_config.quantization:
            SUPPORT.require("quantising_at_load")
        method = "modelslim"
        settings = get_hf_file_to_dict(MODELSLIM_FILE, model_config.model, model_config.revision)
        if not settings:
            return None
    configs = (model_config.hf_config, model_config.hf_text_config)
    has_own_head = not any(getattr(config, "tie_word_embeddings", False) for config in configs)
    return CheckpointConfig(read_checkpoint(method, settings, SUPPORT), has_own_head, get_context)


class CheckpointConfig(QuantizationConfig):
    """Gives each linear layer the method that loads its tensors.

    vLLM makes it in the front end and pickles it for the workers, so it holds a function that returns the
    context of the process in which the layers are built.
    """

    def __init__(
        self, checkpoint: Checkpoint, has_own_head: bool, get_context: Callable[[], Context]
    ) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self._has_own_head = has_own_head
        self._get_context = get_context

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if hasattr(layer, "moe_config"):
            self.checkpoint.check_experts(prefix)
        if isinstance(layer, ParallelLMHead) and self._has_own_head and prefix:
            self.checkpoint.check_output_head(prefix)
        if not isinstance(layer, LinearBase):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        fused = self.packed_modules_mapping.get(leaf, [leaf])
        scheme = self.checkpoint.scheme_for([parent + dot + name for name in fused])
        if scheme is None:
            return UnquantizedLinearMethod()
        if isinstance(scheme, AwqScheme):
            return DlpatchAwqMethod(scheme, self._get_context())
        return DlpatchInt8Method(scheme, self._get_context())

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        def rename(layer_name: str) -> list[str]:
            # The mapper is made for the names of tensors, so its prefixes end in a dot.
            return [name.removesuffix(".") for name in hf_to_vllm_mapper.apply_list([f"{layer_name}."])]

        self.checkpoint.add_aliases(rename)

    def get_name(self) -> str:
        return self.checkpoint.method

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CheckpointConfig:
        raise NotImplementedError("Call read_config, which has the whole model config.")
