"""What is scheduled with what, and when."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.lmdeploy.isolation import Isolation
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active

# The eviction helper's method, newest name first. They are one patch, so that one id switches it on.
_CAPACITY_CHECKS = ("try_make_capacity_for", "evict_for_seq")


@pack.wrap(
    "lmdeploy.pytorch.paging.scheduler:Scheduler.schedule",
    enabled=lambda: active.context().limits.cached_prefill_runs_alone,
    reason="Some attention kernels cannot batch a prefill that reads the cache.",
    remove_when="lmdeploy lets a backend restrict which prefills share a batch.",
)
def isolate_cached_prefill(
    original: Callable[..., Any], self: Any, is_prefill: bool, *args: Any, **kwargs: Any
) -> Any:
    if not is_prefill:
        return original(self, is_prefill, *args, **kwargs)
    if not hasattr(self, "_dlpatch_isolation"):
        check = next((name for name in _CAPACITY_CHECKS if hasattr(self.eviction_helper, name)), None)
        self._dlpatch_isolation = Isolation(self, check or _CAPACITY_CHECKS[0])
    return self._dlpatch_isolation.schedule(lambda: original(self, is_prefill, *args, **kwargs))


@pack.wrap(
    "lmdeploy.pytorch.engine.executor.uni_executor:UniExecutor.start",
    versions="<0.12",
    reason="Answers, cancellations and new requests wait until the model has run ahead of the scheduler. "
    "On a synchronous device it never does.",
    remove_when="lmdeploy 0.11 is no longer supported.",
)
def answer_between_steps(original: Callable[..., None], self: Any, forward_event: Any) -> None:
    # As under the other executors, whose models do not hold the event either.
    original(self, None)


@pack.wrap(
    "lmdeploy.pytorch.paging.block_manager.window_block_manager:_num_blocks_to_drop",
    reason="For each block reserved ahead of a sequence, one that is still inside its sliding window is "
    "dropped, and the tokens go wrong.",
    remove_when="It counts the blocks before the window.",
)
def keep_window_blocks(original: Callable[[Any, int], int], seq: Any, window_size: int) -> int:
    before_window = (seq.num_history_ids - window_size - seq.num_ignored_history) // seq.block_size
    return max(0, min(original(seq, window_size), int(before_window)))
