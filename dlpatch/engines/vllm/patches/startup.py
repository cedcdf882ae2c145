"""Makes vLLM choose dlpatch's platform, and start without other layers' plugins or false alarms."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared import active
from dlpatch.engines.shared.gguf import refuse_gguf
from dlpatch.engines.shared.torchvision_schemas import declare_torchvision_schemas
from dlpatch.engines.vllm import arguments
from dlpatch.engines.vllm.pack import OWN_RUNNER, pack
from dlpatch.engines.vllm.support import SUPPORT
from dlpatch.env import logger

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

declare_torchvision_schemas(pack)


@pack.replace(
    "vllm.platforms:resolve_current_platform_cls_qualname",
    independent="It only probes for devices and plugins.",
    reason="It selects dlpatch's platform. A plugin could not: vLLM swallows a plugin's errors, skips it "
    "under VLLM_PLUGINS, and stops if the vendor's own plugin is installed too.",
    remove_when="vLLM lets one platform plugin take priority over others, and reports its errors.",
)
def platform() -> str:
    return "dlpatch.engines.vllm.platform.DlpatchPlatform"


@pack.wrap(
    "vllm.engine.arg_utils:EngineArgs.__post_init__",
    reason="If vLLM was imported before dlpatch, hundreds of its modules already hold a platform object.",
    remove_when="vLLM's modules look the platform up when they use it.",
)
def adopt_early_platform(original: Callable[..., None], self: EngineArgs) -> None:
    from dlpatch.engines.vllm.platform import adopt_current_platform

    adopt_current_platform()
    original(self)


@pack.wrap(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    reason="A GGUF checkpoint fails in the loader of the model's config, with an error that hides the cause.",
    remove_when="dlpatch reads GGUF.",
)
def refuse_gguf_model(original: Callable[..., Any], self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
    refuse_gguf(SUPPORT, self.model)
    return original(self, *args, **kwargs)


@pack.wrap(
    "vllm.engine.arg_utils:EngineArgs.create_engine_config",
    versions=OWN_RUNNER,
    reason="Many arguments tune CUDA's kernels or vLLM's compiler, and would be dropped without a word.",
    remove_when="vLLM asks the platform which of its arguments apply.",
)
def report_unused_arguments(original: Callable[..., Any], self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
    found = list(arguments.notices(self))
    config = original(self, *args, **kwargs)
    for notice in found:
        logger.warning(notice)
    return config


@pack.wrap(
    "vllm.plugins:load_plugins_by_group",
    reason="The plugins of another layer for the same device would patch vLLM for their own worker.",
    remove_when="vLLM runs a platform's other plugins only when it has chosen that platform.",
)
def skip_rival_plugins(original: Callable[[str], dict[str, Any]], group: str) -> dict[str, Any]:
    rivals = active.context().vendor.rivals.get("vllm", ())
    plugins = original(group).items()
    return {name: load for name, load in plugins if load.__module__.partition(".")[0] not in rivals}


@pack.wrap(
    "vllm.utils.import_utils:_has_module",
    reason="vLLM logs an error when its bundled Triton kernels do not load, and a traceback when it probes "
    "inside an absent package. Neither is needed here, and both look like a failed start.",
    remove_when="vLLM's probes for optional modules log nothing when a module is absent.",
)
def quiet_optional_modules(original: Callable[[str], bool], module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if module_name.endswith("triton_kernels") or (package != module_name and not original(package)):
        return False
    return original(module_name)
