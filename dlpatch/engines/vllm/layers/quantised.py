"""vLLM's side of a quantised checkpoint. vLLM builds its float layers, and its own methods are not used."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_world_group
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.checkpoints.description import Description
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.quantised import places
from dlpatch.engines.shared.quantised.load import QuantisedLoad
from dlpatch.engines.shared.quantised.matrix import fill_place, holds_place
from dlpatch.engines.vllm.layers.description import description_of

if TYPE_CHECKING:
    from vllm.config.model import ModelConfig
    from vllm.model_executor.models.utils import WeightsMapper

__all__ = ["CheckpointConfig", "PackedMethod", "begin_load"]


class CheckpointConfig(places.AnyDevice, QuantizationConfig):
    """Keeps the layers that may be quantised from taking memory, until their weights show what they are."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.format = description.format
        self.mappers: list[WeightsMapper] = []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if hasattr(layer, "moe_config"):
            from dlpatch.engines.vllm.layers.moe import float_method

            return places.for_experts(float_method(layer))
        if not isinstance(layer, LinearBase):
            return None
        method = UnquantizedLinearMethod()
        # vLLM joins these two into one float matrix, so they are dequantised.
        is_joined = prefix.endswith((".indexer.wk", ".indexer.weights_proj"))
        return method if is_joined else places.for_linear(method, prefix)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.mappers.append(hf_to_vllm_mapper)


class PackedMethod(LinearMethodBase):
    """Takes the place of the float method in a layer that has turned out to be quantised."""

    def __init__(self, project: Callable[..., Tensor]) -> None:
        self._project = project

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("The layer has its weights already.")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._project(x, bias)


def begin_load(
    model: torch.nn.Module, model_config: ModelConfig, find_folder: Callable[[], str], context: Context
) -> QuantisedLoad | None:
    """Returns None for a float checkpoint, such as that of a quantised model's drafter."""
    if (description := description_of(model_config)) is None:
        for parameter in filter(holds_place, model.parameters()):
            fill_place(parameter)
        return None
    checkpoint = Checkpoint(description, Path(find_folder()))
    load = QuantisedLoad(checkpoint, context, model_config.dtype, get_world_group().world_size)
    configs = {getattr(module, "quant_config", None) for module in model.modules()}
    mappers = [it for config in configs if isinstance(config, CheckpointConfig) for it in config.mappers]
    places.expect_layers(load, model, mappers, LinearBase, _expect_experts)
    return load


def _expect_experts(load: QuantisedLoad, name: str, experts: Any) -> None:
    from dlpatch.engines.vllm.layers.moe import expect_experts

    expect_experts(load, name, experts)
