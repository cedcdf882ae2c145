"""The patches for vLLM. They are few, because the platform brings a worker and a model runner of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch import Pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.torchvision_schemas import declare_torchvision_schemas

pack = Pack("vllm", engine="vllm")

declare_torchvision_schemas(pack)


@pack.wrap(
    "vllm.platforms:resolve_current_platform_cls_qualname",
    reason="Selects dlpatch's platform. A plugin could not: vLLM swallows a plugin's errors, skips it under "
    "VLLM_PLUGINS, and stops if the vendor's own plugin is installed too.",
)
def platform(original: Callable[[], str]) -> str:
    return "dlpatch.engines.vllm.platform.DlpatchPlatform"


@pack.wrap(
    "vllm.engine.arg_utils:EngineArgs.__post_init__",
    reason="If vLLM was imported before dlpatch, hundreds of its modules already hold a platform object.",
)
def adopt_early_platform(original: Callable[..., None], self: Any) -> None:
    from dlpatch.engines.vllm.platform import adopt_current_platform

    adopt_current_platform()
    original(self)


@pack.wrap(
    "vllm.plugins:load_plugins_by_group",
    reason="The plugins of another layer for the same device would patch vLLM for their own worker.",
)
def skip_rival_plugins(original: Callable[[str], dict[str, Any]], group: str) -> dict[str, Any]:
    rivals = active.context().vendor.rivals.get("vllm", ())
    plugins = original(group).items()
    return {name: load for name, load in plugins if load.__module__.partition(".")[0] not in rivals}


@pack.wrap(
    "vllm.utils.import_utils:_has_module",
    reason="vLLM logs an error when its bundled Triton kernels do not load, and a traceback when it probes "
    "inside an absent package. Neither is needed here, and both look like a failed start.",
)
def quiet_optional_modules(original: Callable[[str], bool], module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if module_name.endswith("triton_kernels") or (package != module_name and not original(package)):
        return False
    return original(module_name)


@pack.wrap(
    "torch.accelerator:empty_cache",
    requires={"torch": ">=2.9"},
    reason="vLLM's loader and shutdown call it on any platform, and it raises without an accelerator.",
    remove_when="vLLM asks the platform.",
)
def empty_device_cache(original: Callable[[], None]) -> None:
    active.context().device.empty_cache()


@pack.wrap(
    "torch.accelerator:empty_host_cache",
    requires={"torch": ">=2.12"},
    reason="vLLM's shutdown calls it on every platform, and it raises where torch has no accelerator.",
    remove_when="vLLM asks the platform.",
)
def empty_pinned_cache(original: Callable[[], None]) -> None:
    """The platform pins no memory, so there is none to return."""


@pack.wrap(
    "vllm.model_executor.model_loader.utils:_get_model_architecture",
    versions=">=0.35",
    reason="vLLM runs Llama and Qwen2 through transformers' modules and leaves their rotary embedding "
    "to torch.compile. Its own layers for them reach the vendor's kernels.",
    remove_when="The transformers backend uses vLLM's rotary op.",
)
def native_dense_models(original: Callable[[Any], tuple[type, str]], model_config: Any) -> tuple[type, str]:
    from dlpatch.engines.vllm.models.dense import native_class

    chosen, architecture = original(model_config)
    return native_class(chosen, model_config) or chosen, architecture


@pack.wrap(
    "vllm.v1.attention.backends.mla.prefill.selector:get_mla_prefill_backend",
    reason="Every latent attention layer builds a prefill backend, and vLLM's all need CUDA libraries.",
)
def latent_prefill(original: Callable[[Any], type], vllm_config: Any) -> type:
    from dlpatch.engines.vllm.layers.attention import NoPrefillBackend

    return NoPrefillBackend


@pack.wrap(
    "vllm.config.vllm:VllmConfig._get_quantization_config",
    reason="vLLM's quantisation methods end in CUDA kernels, and it does not know ModelSlim's format.",
)
def quantised_checkpoints(original: Callable[[Any, Any], Any], model_config: Any, load_config: Any) -> Any:
    from dlpatch.engines.vllm.layers.quantised import read_config

    return read_config(model_config)


@pack.wrap(
    "vllm.model_executor.model_loader.utils:process_weights_after_loading",
    enabled=lambda: active.context().limits.vision_head_size is not None,
    reason="The vendor's vision attention takes one head size. Disable this to keep the checkpoint's shapes.",
    remove_when="The kernels take any head size.",
)
def pad_vision_heads(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    from dlpatch.engines.vllm.layers import vision

    vision.pad_vision_heads(model, active.context().limits.vision_head_size or 128)
    original(model, *args, **kwargs)


@pack.model_registry("vllm.model_executor.models.registry:ModelRegistry")
def register_model(registry: Any, architecture: str, implementation: str) -> Callable[[], None]:
    before = registry.models.get(architecture)
    registry.register_model(architecture, implementation)

    def undo() -> None:
        del registry.models[architecture]
        if before is not None:
            registry.models[architecture] = before

    return undo


pack.model(
    "PanguProMoEForCausalLM",
    "dlpatch.engines.vllm.models.pangu:PanguProMoEForCausalLM",
    versions=">=0.35",
    reason="Neither vLLM nor transformers has this architecture.",
)


@pack.wrap(
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    enabled=lambda: active.context().limits.cached_prefill_runs_alone,
    reason="Some attention kernels cannot batch a prefill that reads the cache.",
    remove_when="No supported kernel has that limit.",
)
def isolate_cached_prefill(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.vllm.isolation import isolating

    with isolating(self):
        return original(self, *args, **kwargs)
