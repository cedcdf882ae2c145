"""Makes vLLM's scheduler run a prefill that reads the cache alone.

The scheduler keeps every limit itself; this only tells it whom to pass over. Running requests are held back
by the step at which they are next eligible. A waiting request shows its prefix hit only when it asks for
cache blocks, so it is turned away there, as if the cache were full. Steps given to one such prefill
alternate with shared steps, so that neither kind starves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

# Schedulers whose last step was shared, and kept a cached prefill out.
_owing: WeakSet[Any] = WeakSet()


@dataclass
class _Admission:
    """Stands in for `KVCacheManager.allocate_slots` during one step."""

    allocate: Callable[..., Any]
    running: set[Any]
    admitted: bool = False
    exclusive: bool = False
    turned_away: bool = False

    def __call__(
        self, request: Any, num_new_tokens: int, num_new_computed_tokens: int = 0, *args: Any, **kwargs: Any
    ) -> Any:
        reads_cache = request.num_computed_tokens + num_new_computed_tokens > 0
        if request in self.running:
            alone = _is_mid_prefill(request)
        else:
            alone = reads_cache and num_new_tokens > 1
            if self.exclusive or (alone and self.admitted):
                self.turned_away = True
                return None
        blocks = self.allocate(request, num_new_tokens, num_new_computed_tokens, *args, **kwargs)
        if blocks is not None:
            self.admitted = True
            self.exclusive |= alone
        return blocks


def _is_mid_prefill(request: Any) -> bool:
    # Drafts do not count: the runner verifies them as rows of one token each.
    return bool(request.num_tokens - request.num_computed_tokens > 1)


@contextmanager
def isolating(scheduler: Any) -> Iterator[None]:
    """Keeps the rule for the step that is scheduled inside the block."""
    chunks = [request for request in scheduler.running if _is_mid_prefill(request)]
    prefill_turn = scheduler in _owing or 0 < len(chunks) == len(scheduler.running)
    held = set(scheduler.running).difference(chunks[:1]) if prefill_turn else chunks
    for request in held:
        request.next_decode_eligible_step = scheduler.current_step + 2
    manager = scheduler.kv_cache_manager
    admission = manager.allocate_slots = _Admission(manager.allocate_slots, set(scheduler.running))
    try:
        yield
    finally:
        del manager.allocate_slots
    if not prefill_turn and (chunks or admission.turned_away) and not admission.exclusive:
        _owing.add(scheduler)
    else:
        _owing.discard(scheduler)
