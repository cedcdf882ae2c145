"""Makes vLLM load all of a checkpoint, or refuse it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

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

    check = WeightCheck(
        model,
        model_config.hf_config,
        generates=model_config.runner_type != "pooling",
        is_drafter=model_config.runner_type == "draft",
        rank_in_stage=get_tp_group().rank_in_group if get_pp_group().world_size > 1 else None,
    )
    with check.in_load_weights():
        original(self, model, model_config)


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
    reason="A direct reload writes into the checkpoint's parameters, of which only packed ones are kept.",
    remove_when="A quantisation method can ask for the reload that goes layer by layer.",
)
def reload_packed_layers_one_by_one(original: Callable[[], bool]) -> bool:
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    return not (config and config.quant_config) and original()


@pack.wrap(
    f"{_LOADERS}.utils:initialize_model",
    reason="ModelSlim's smoothing gives biases to norms and projections that vLLM builds without.",
    remove_when="A quantisation config can add parameters to any layer.",
)
def smoothing_biases(original: Callable[..., Any], vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.shared.weights.biases import add_biases

    model = original(vllm_config, *args, **kwargs)
    if checkpoint := getattr(vllm_config.quant_config, "checkpoint", None):
        add_biases(model, checkpoint)
    return model
