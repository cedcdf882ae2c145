"""Choosing the platform, and refusing what it cannot run."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

from _dlpatch_entry import sglang as plugin
from dlpatch.engines.sglang import options
from dlpatch.engines.sglang.pack import Original, pack
from dlpatch.engines.sglang.patches.scheduling import isolation_is_on
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared import active

_RESOLVE = "sglang.srt.platforms:_resolve_platform"
_WHY_OFFER = "The plugin stays idle unless offered a platform, and SGLang carries on when it skips a plugin."


def _resolve_to(class_name: str, resolve: Original) -> Any:
    plugin.offered = offered = f"dlpatch.engines.sglang.platform:{class_name}"
    try:
        chosen = resolve()
    finally:
        plugin.offered = None
    if not isinstance(chosen, pkgutil.resolve_name(offered)):
        SUPPORT.refuse(
            f"the platform {type(chosen).__name__}",
            "SGLang did not load the plugin 'dlpatch'. Install dlpatch in SGLang's environment, and unset "
            "SGLANG_PLATFORM and SGLANG_PLUGINS or name it in them.",
        )
    return chosen


@pack.wrap(_RESOLVE, versions=">=0.5.22", reason=_WHY_OFFER)
def offer_platform(original: Original) -> Any:
    return _resolve_to("KernelPlatform", original)


@pack.wrap(_RESOLVE, versions="<0.5.22", reason=_WHY_OFFER)
def offer_early_platform(original: Original) -> Any:
    return _resolve_to("PlatformBeforeDefaultPools", original)


@pack.wrap(
    "sglang.srt.arg_groups.pipeline:run_resolution_pipeline",
    reason="An option that needs CUDA-only code would fail deep in a worker, or be ignored.",
)
def refuse_options(original: Original, server_args: Any) -> None:
    options.check_options(server_args, active.context(), isolates_cached_prefill=isolation_is_on())
    original(server_args)


@pack.wrap(
    "sglang.srt.arg_groups.platform_hook:handle_platform_defaults",
    reason="A model that needs an op which the kernels lack would fail in a worker, or give wrong tokens.",
)
def refuse_models(original: Original, server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of

    original(server_args)
    config = model_config_of(server_args)
    options.check_model(config)
    if config.quantization:
        from dlpatch.engines.sglang.layers.quantised import config_class

        config_class(config.quantization)


@pack.model_registry("sglang.srt.models.registry:ModelRegistry")
def register_model(registry: Any, architecture: str, implementation: str) -> Callable[[], None]:
    from dlpatch.engines.sglang.models import override

    return override(registry, architecture, implementation)
