"""Patches for pipeline parallelism."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.ranks.settings import RELEASES
from dlpatch.engines.sglang.support import SUPPORT
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator


@pack.wrap(
    "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator._profile_available_bytes",
    versions=RELEASES,
    order=-1,
    reason="Each stage has other layers, and all must come to the same context and the same pools.",
    remove_when="A platform can size the cache.",
)
def size_for_the_widest_stage(
    original: Callable[..., int], self: KVCacheConfigurator, *args: Any, **kwargs: Any
) -> int:
    from sglang.srt.runtime_context import get_parallel

    from dlpatch.engines.sglang.layers.caches import FULL, WINDOW, caches_of
    from dlpatch.engines.shared.resources.ranks import gather

    if get_parallel().pp_size == 1:
        return original(self, *args, **kwargs)
    caches = caches_of(self.model_config)
    own = caches.token_bytes(FULL), caches.token_bytes(WINDOW), caches.slot_bytes()
    full, window, slot = zip(*gather(own), strict=True)
    if any(slot) and not (all(slot) and all(full) == any(full)):
        SUPPORT.refuse(
            "a pipeline in which only some stages have recurrent layers, or only some have attention",
            "Use fewer stages, or divide the layers in another way with SGLANG_PP_LAYER_PARTITION.",
        )
    with (
        overridden(caches, "token_bytes", {FULL: max(full), WINDOW: max(window)}.get),
        overridden(caches, "slot_bytes", lambda: max(slot)),
    ):
        return original(self, *args, **kwargs)
