"""Patches that let SGLang import, make it choose the adapter's platform, and refuse what cannot run."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

from _dlpatch_entry import sglang as plugin
from dlpatch.engines.sglang import options
from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.patches.scheduling import isolation_is_on
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared import active
from dlpatch.engines.shared.torchvision_schemas import declare_torchvision_schemas

_RESOLVE = "sglang.srt.platforms:_resolve_platform"
_WHY_OFFER = (
    "The plugin names a platform only when it is given one, and SGLang skips a plugin without an error."
)

declare_torchvision_schemas(pack)


def _resolve_to(class_name: str, resolve: Callable[[], Any]) -> Any:
    plugin.offered = offered = f"dlpatch.engines.sglang.platform:{class_name}"
    try:
        chosen = resolve()
    finally:
        plugin.offered = None
    if not isinstance(chosen, pkgutil.resolve_name(offered)):
        SUPPORT.refuse(
            f"the platform {type(chosen).__name__}",
            "SGLang did not load the plugin 'dlpatch'. Install dlpatch in SGLang's environment. Unset "
            "SGLANG_PLATFORM and SGLANG_PLUGINS, or name the plugin in them.",
        )
    return chosen


@pack.wrap(
    _RESOLVE,
    versions=">=0.5.22",
    reason=_WHY_OFFER,
    remove_when="SGLang has a call that sets the platform, and that fails if it cannot.",
)
def offer_platform(original: Callable[[], Any]) -> Any:
    return _resolve_to("KernelPlatform", original)


@pack.wrap(
    _RESOLVE,
    versions="<0.5.22",
    reason=_WHY_OFFER,
    remove_when="Releases before 0.5.22 leave the support window.",
)
def offer_early_platform(original: Callable[[], Any]) -> Any:
    return _resolve_to("PlatformWithNamedPools", original)


@pack.wrap(
    "sglang.srt.arg_groups.pipeline:run_resolution_pipeline",
    reason="An option that needs CUDA-only code would fail deep in a worker, or be ignored.",
    remove_when="A platform can check the options before SGLang resolves them.",
)
def refuse_options(original: Callable[..., None], server_args: Any) -> None:
    options.check_options(server_args, active.context(), isolates_cached_prefill=isolation_is_on())
    options.drop_unused(server_args)
    original(server_args)


@pack.wrap(
    "sglang.srt.arg_groups.platform_hook:handle_platform_defaults",
    reason="A model that needs an op which the kernels lack would fail in a worker, or give wrong tokens.",
    remove_when="A platform can check the model's config before the workers start.",
)
def refuse_models(original: Callable[..., None], server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.arg_groups.overrides import declare_resolution

    original(server_args)
    options.check_model(model_config_of(server_args))
    options.check_quantised(model_config_of(server_args), server_args.load_format)
    # The flag has been checked against the files. From here on, SGLang would choose its own kernels by it.
    declare_resolution(server_args, "dlpatch", quantization=None)
