"""vLLM's side of a quantised checkpoint. vLLM builds its float layers, and its own methods are not used."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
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
from dlpatch.engines.shared.quantised.load import QuantisedLoad
from dlpatch.engines.shared.quantised.matrix import fill_place, hold_place, holds_place
from dlpatch.engines.shared.weights.biases import add_biases
from dlpatch.engines.vllm.checkpoints import description_of

if TYPE_CHECKING:
    from vllm.config.model import ModelConfig
    from vllm.model_executor.models.utils import WeightsMapper

__all__ = ["CheckpointConfig", "PackedMethod", "begin_load"]


class CheckpointConfig(QuantizationConfig):
    """Keeps the layers that may be quantised from taking memory, until their weights show what they are."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self._format = description.format
        self.mappers: list[WeightsMapper] = []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if hasattr(layer, "moe_config"):
            from dlpatch.engines.vllm.layers.moe import float_method

            return _holding_places(float_method(layer), "w13_weight", "w2_weight")
        if not isinstance(layer, LinearBase):
            return None
        # Latent attention multiplies by this matrix head by head, so it is dequantised.
        names = () if prefix.endswith("kv_b_proj") else ("weight",)
        return _holding_places(UnquantizedLinearMethod(), *names)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.mappers.append(hf_to_vllm_mapper)

    def get_name(self) -> str:
        # Some models change their layers or their loader for a name that they know.
        return f"dlpatch {self._format}"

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
        raise NotImplementedError("It is made from the description of the whole checkpoint.")


class PackedMethod(LinearMethodBase):
    """Takes the place of the float method in a layer that has turned out to be quantised."""

    def __init__(self, project: Callable[..., Tensor]) -> None:
        self._project = project

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("The layer has its weights already.")

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._project(x, bias)


def _holding_places(method: Any, *names: str) -> Any:
    create_weights = method.create_weights

    def create(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        create_weights(layer, *args, **kwargs)
        for name in names:
            hold_place(getattr(layer, name))

    method.create_weights = create
    return method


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
    for mapper in (
        mapper for config in configs if isinstance(config, CheckpointConfig) for mapper in config.mappers
    ):
        checkpoint.add_aliases(partial(_renamed, mapper))
    add_biases(model, checkpoint)
    for name, module in model.named_modules():
        if isinstance(module, LinearBase) and holds_place(getattr(module, "weight", None)):
            load.expect_linear(name, module, module.weight)
        elif holds_place(getattr(module, "w2_weight", None)):
            from dlpatch.engines.vllm.layers.moe import expect_experts

            expect_experts(load, name, module)
    return load


def _renamed(mapper: WeightsMapper, module: str) -> list[str]:
    # The mapper is made for the names of tensors, so its prefixes end in a dot.
    return [name.removesuffix(".") for name in mapper.apply_list([f"{module}."])]
