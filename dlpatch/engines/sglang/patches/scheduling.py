"""Patches that fit the scheduler to the kernels' limits, and that allocate cache pages without Triton."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch import env
from dlpatch.engines.sglang.compat import num_cached_tokens
from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.conditions import WITHOUT_TRITON
from dlpatch.packs import switches

if TYPE_CHECKING:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler_components.prefill_admission import PrefillAdder

__all__ = ["isolation_is_on"]

_ALLOCATOR = "sglang.srt.mem_cache.allocator.paged"
_BEFORE_0_5_22 = "Releases before 0.5.22 leave the support window."


def _vendor_needs_isolation() -> bool:
    return active.context().limits.cached_prefill_runs_alone


def isolation_is_on() -> bool:
    """Returns whether `isolate_cached_prefill` is selected in this process."""
    patch_id = "sglang.isolate_cached_prefill"
    is_wanted = switches.is_named_in(env.ENABLE, patch_id) or _vendor_needs_isolation()
    return is_wanted and not switches.is_named_in(env.DISABLE, patch_id)


@pack.wrap(
    "sglang.srt.managers.scheduler:PrefillAdder.add_one_req",
    enabled=_vendor_needs_isolation,
    reason="Some attention kernels cannot batch a prefill that reads the cache.",
    remove_when="No vendor has the limit cached_prefill_runs_alone.",
)
def isolate_cached_prefill(
    original: Callable[..., Any], self: PrefillAdder, req: Req, *args: Any, **kwargs: Any
) -> Any:
    # SGLang has just matched the prefix, and a later chunk of a prompt is already first in the list.
    # The result OTHER ends the batch, so this request is the first of the next one.
    if self.can_run_list and (num_cached_tokens(req) or num_cached_tokens(self.can_run_list[0])):
        return type(self.budget_state()).OTHER
    return original(self, req, *args, **kwargs)


@pack.replace(
    "sglang.srt.utils.common:support_triton",
    versions="<0.5.22",
    requires=WITHOUT_TRITON,
    reason="These releases assume Triton for every attention backend but two of their own.",
    remove_when=_BEFORE_0_5_22,
)
def no_triton(backend: str) -> bool:
    return False


@pack.build(
    f"{_ALLOCATOR}:alloc_extend_kernel",
    requires=WITHOUT_TRITON,
    versions="<0.5.22",
    reason="It is a Triton kernel.",
    remove_when=_BEFORE_0_5_22,
)
def allocate_extend(original: Any) -> Any:
    from dlpatch.engines.sglang.runner import paging

    return paging.Launchable(paging.allocate_extend)


@pack.build(
    f"{_ALLOCATOR}:alloc_decode_kernel",
    requires=WITHOUT_TRITON,
    versions="<0.5.22",
    reason="It is a Triton kernel.",
    remove_when=_BEFORE_0_5_22,
)
def allocate_decode(original: Any) -> Any:
    from dlpatch.engines.sglang.runner import paging

    return paging.Launchable(paging.allocate_decode)
