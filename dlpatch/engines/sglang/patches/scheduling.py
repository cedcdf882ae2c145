"""A prefill that reads the cache runs alone, for kernels that cannot batch one."""

from __future__ import annotations

from typing import Any

from dlpatch import env
from dlpatch.engines.sglang.compat import num_cached_tokens
from dlpatch.engines.sglang.pack import Original, pack
from dlpatch.engines.shared import active
from dlpatch.packs import switches

__all__ = ["isolation_is_on"]


def _vendor_needs_it() -> bool:
    return active.context().limits.cached_prefill_runs_alone


def isolation_is_on() -> bool:
    """Returns whether `isolate_cached_prefill` is selected in this process."""
    patch_id = "sglang.isolate_cached_prefill"
    is_wanted = switches.names(env.ENABLE, patch_id) or _vendor_needs_it()
    return is_wanted and not switches.names(env.DISABLE, patch_id)


@pack.wrap(
    "sglang.srt.managers.scheduler:PrefillAdder.add_one_req",
    enabled=_vendor_needs_it,
    reason="Some attention kernels cannot batch a prefill that reads the cache.",
)
def isolate_cached_prefill(original: Original, self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    # The prefix was matched just before, and a later chunk is already first in the list. The verdict ends
    # the batch, so a request that is turned away heads the next one.
    if self.can_run_list and (num_cached_tokens(req) or num_cached_tokens(self.can_run_list[0])):
        return type(self.budget_state()).OTHER
    return original(self, req, *args, **kwargs)
