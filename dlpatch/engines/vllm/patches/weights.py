"""Makes vLLM load all of a checkpoint, or refuse it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.shared import active
from dlpatch.engines.shared.overrides import overridden
from dlpatch.engines.vllm.pack import OWN_RUNNER, pack

if TYPE_CHECKING:
    from vllm.config.model import ModelConfig
    from vllm.config.vllm import VllmConfig
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.runai_streamer_loader import RunaiModelStreamerLoader

_LOADERS = "vllm.model_executor.model_loader"
_UNCHECKED = "vLLM drops some tensors that it has no place for, and leaves some parameters unset."
_WHEN_CHECKED = "vLLM accounts for every tensor, and for every part of a parameter."


@pack.wrap(
    f"{_LOADERS}.default_loader:DefaultModelLoader.load_weights", reason=_UNCHECKED, remove_when=_WHEN_CHECKED
)
@pack.wrap(
    f"{_LOADERS}.runai_streamer_loader:RunaiModelStreamerLoader.load_weights",
    reason=_UNCHECKED,
    remove_when=_WHEN_CHECKED,
)
def check_weights(
    original: Callable[..., None],
    self: RunaiModelStreamerLoader | DefaultModelLoader,
    model: Any,
    model_config: ModelConfig,
) -> None:
    from vllm.distributed.parallel_state import get_pp_group, get_tp_group

    from dlpatch.engines.shared.weights.check import WeightCheck
    from dlpatch.engines.vllm.layers.quantised import begin_load
    from dlpatch.engines.vllm.worker.rotation import fit_drafter

    def find_folder(config: ModelConfig = model_config) -> Any:
        if os.path.isdir(config.model) or not hasattr(self, "get_all_weights"):
            return config.model
        loader = cast("DefaultModelLoader", self)
        return loader._prepare_weights(config.model, None, config.revision, True, None)[0]

    quantised = begin_load(model, model_config, find_folder, active.context())
    check = WeightCheck(
        model,
        model_config.hf_config,
        generates=model_config.runner_type != "pooling",
        is_drafter=model_config.runner_type == "draft",
        rank_in_stage=get_tp_group().rank_in_group if get_pp_group().world_size > 1 else None,
        quantised=quantised,
    )
    with check.in_load_weights(), fit_drafter(model, model_config, quantised, find_folder):
        original(self, model, model_config)
    if quantised:
        quantised.serve_updates(model)


@pack.wrap(
    f"{_LOADERS}.default_loader:DefaultModelLoader.load_model",
    reason="With a tied config, vLLM drops a head that differs from the embedding. Newer releases see such "
    "a head, but only in safetensors.",
    remove_when="vLLM compares the two in any file format.",
)
def untie_own_head(
    original: Callable[..., Any],
    self: DefaultModelLoader,
    vllm_config: VllmConfig,
    model_config: ModelConfig,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from dlpatch.engines.shared.weights import heads

    def list_files() -> Any:
        return self._prepare_weights(model_config.model, None, model_config.revision, True, None)[1]

    heads.untie_own_head(model_config.hf_config, list_files)
    return original(self, vllm_config, model_config, *args, **kwargs)


@pack.wrap(
    f"{_LOADERS}.reload.direct:direct_reload_enabled",
    versions=OWN_RUNNER,
    reason="A direct reload does not see the parameters of a quantised layer, so it would not miss any.",
    remove_when="A quantisation method can ask for the reload that goes layer by layer.",
)
def reload_packed_layers_one_by_one(original: Callable[[], bool]) -> bool:
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return not (config and config.quant_config) and original()


@pack.wrap(
    f"{_LOADERS}.reload.layerwise:initialize_layerwise_reload",
    versions=OWN_RUNNER,
    reason="A reload puts each layer back as it was built. Quantised layers pack new weights themselves, and "
    "a layer may have got a bias from the checkpoint.",
    remove_when="A quantisation method can take over the reload of its layer in every release.",
)
def keep_packed_layers(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.shared.quantised.load import packing_of
    from dlpatch.engines.shared.quantised.packing import Packing

    def stays(layer: Any) -> bool:
        return bool(packing_of(layer)) or isinstance(layer, Packing) or hasattr(layer, "has_added_bias")

    others = [layer for layer in model.modules() if not stays(layer)]
    with overridden(model, "modules", lambda: others):
        original(model, *args, **kwargs)


@pack.wrap(
    f"{_LOADERS}.reload.layerwise:finalize_layerwise_processing",
    versions=OWN_RUNNER,
    reason="A quantised layer waits for all of its tensors, so it would silently ignore a part of them.",
    remove_when="vLLM tells a quantisation method that a reload has ended.",
)
def refuse_partial_layers(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if load := vars(model).get("dlpatch_quantised_load"):
        load.end_update()
