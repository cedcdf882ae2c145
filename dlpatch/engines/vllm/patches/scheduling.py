"""Makes vLLM's scheduler keep the vendor's limits on a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.pack import pack

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


@pack.wrap(
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    enabled=lambda: active.context().limits.cached_prefill_runs_alone,
    reason="Some attention kernels cannot batch a prefill that reads the cache.",
    remove_when="No supported kernel has that limit.",
)
def isolate_cached_prefill(original: Callable[..., Any], self: Scheduler, *args: Any, **kwargs: Any) -> Any:
    from dlpatch.engines.vllm.isolation import isolating

    with isolating(self):
        return original(self, *args, **kwargs)
