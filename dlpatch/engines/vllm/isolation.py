"""Makes vLLM's scheduler run a prefill that reads the cache alone.

The scheduler keeps every limit itself, and this module only tells it which requests to skip. A running
request is held back by the step at which it is next eligible. A waiting request shows its prefix hit only
when it asks for cache blocks, so it is deferred there, as if the cache were full. Steps for one such prefill
alternate with shared steps, so that neither kind starves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

__all__ = ["isolating"]

# The schedulers whose last step was shared and deferred a cached prefill, which therefore runs next.
_prefill_runs_next: WeakSet[Any] = WeakSet()


@dataclass
class _AllocationFilter:
    """Takes the place of `KVCacheManager.allocate_slots` during one step."""

    allocate: Callable[..., Any]
    running: set[Any]
    has_requests: bool = False
    has_cached_prefill: bool = False
    has_deferred: bool = False

    def __call__(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if request in self.running:
            is_cached_prefill = _is_mid_prefill(request)
        else:
            num_cached_tokens = request.num_computed_tokens + num_new_computed_tokens
            is_cached_prefill = num_cached_tokens > 0 and num_new_tokens > 1
            if self.has_cached_prefill or (is_cached_prefill and self.has_requests):
                self.has_deferred = True
                return None
        blocks = self.allocate(request, num_new_tokens, num_new_computed_tokens, *args, **kwargs)
        if blocks is not None:
            self.has_requests = True
            self.has_cached_prefill |= is_cached_prefill
        return blocks


def _is_mid_prefill(request: Request) -> bool:
    # Drafts do not count, because the runner verifies them as rows of one token each.
    return bool(request.num_tokens - request.num_computed_tokens > 1)


@contextmanager
def isolating(scheduler: Scheduler) -> Iterator[None]:
    """Keeps the rule for the step that is scheduled inside the block."""
    prefills = [request for request in scheduler.running if _is_mid_prefill(request)]
    is_prefill_step = scheduler in _prefill_runs_next or 0 < len(prefills) == len(scheduler.running)
    held_back = set(scheduler.running).difference(prefills[:1]) if is_prefill_step else prefills
    for request in held_back:
        # `schedule` first counts the step, so this skips exactly one.
        request.next_decode_eligible_step = scheduler.current_step + 2
    manager = scheduler.kv_cache_manager
    step = manager.allocate_slots = _AllocationFilter(manager.allocate_slots, set(scheduler.running))
    try:
        yield
    finally:
        del manager.allocate_slots
    if not is_prefill_step and (prefills or step.has_deferred) and not step.has_cached_prefill:
        _prefill_runs_next.add(scheduler)
    else:
        _prefill_runs_next.discard(scheduler)
