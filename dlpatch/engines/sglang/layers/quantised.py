"""SGLang's side of a quantised checkpoint. It builds its float layers, and its own methods are not used."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.base_config import QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod, UnquantizedLinearMethod

from dlpatch.checkpoints.checkpoint import Checkpoint
from dlpatch.checkpoints.description import Description
from dlpatch.engines.sglang.checkpoints import description_of
from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.shared.quantised import places
from dlpatch.engines.shared.quantised.load import QuantisedLoad
from dlpatch.engines.shared.weights.biases import FUSED

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig

__all__ = ["CheckpointConfig", "begin_load"]

_FUSED_LATENT = "fused_qkv_a_proj_with_mqa"


class CheckpointConfig(places.AnyDevice, QuantizationConfig):
    """Gives each layer its float method, with no memory yet for the weights that may be quantised."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.format = description.format

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, FusedMoE):
            return places.for_experts(UnquantizedFusedMoEMethod())
        return places.for_linear(UnquantizedLinearMethod(), prefix) if isinstance(layer, LinearBase) else None

    def get_scaled_act_names(self) -> list[str]:
        return []


def begin_load(
    model: torch.nn.Module, model_config: ModelConfig, find_folder: Callable[[], str], context: Context
) -> QuantisedLoad | None:
    """Returns None for a float checkpoint."""
    from dlpatch.engines.sglang.layers.moe import expect_experts

    if (description := description_of(model_config)) is None:
        return None
    checkpoint = Checkpoint(description, Path(find_folder()))
    load = QuantisedLoad(checkpoint, context, model_config.dtype, torch.distributed.get_world_size())
    mapper = getattr(model, "hf_to_sglang_mapper", None)
    places.expect_layers(load, model, [mapper] if mapper else [], LinearBase, expect_experts)
    _show_fused_biases(model)
    return load


def _show_fused_biases(model: Any) -> None:
    """DeepSeek's loader drops a bias whose own name is no parameter, before it looks for a fused layer."""
    parameters = [it for it in model.named_parameters() if it[0].endswith(f"{_FUSED_LATENT}.bias")]
    aliases = [
        (name.replace(_FUSED_LATENT, part), bias)
        for name, bias in parameters
        for part in FUSED[_FUSED_LATENT]
    ]
    load_weights, named_parameters = model.load_weights, model.named_parameters

    def load(*args: Any, **kwargs: Any) -> Any:
        with overridden(model, "named_parameters", lambda: [*named_parameters(), *aliases]):
            return load_weights(*args, **kwargs)

    if aliases:
        model.load_weights = load
