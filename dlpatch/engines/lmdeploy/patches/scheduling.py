"""Fits lmdeploy's scheduling to the vendor's kernels and to a synchronous device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy import compat
from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active
from dlpatch.engines.shared.overrides import overridden

if TYPE_CHECKING:
    from lmdeploy.pytorch.messages import SchedulerSequence
    from lmdeploy.pytorch.paging.scheduler import Scheduler, SchedulerOutput

# To prevent starvation, a sequence that has been passed over this often runs next. Arrival order never needs
# this, but beside a long prompt the scheduler takes the shortest prompts first.
_MAX_TIMES_PASSED_OVER = 4


def _arrival(seq: SchedulerSequence) -> float:
    return float(seq.arrive_time)


class _Isolation:
    """Keeps a prefill that reads the cache out of any batch, around the scheduling of one scheduler.

    Whether a prefill reads the cache is known only after the prefix match, which may hit the blocks of an
    earlier member of the same batch. Next the scheduler asks whether the cache has room. The answer "no"
    ends the batch and leaves the sequence waiting, so the rule is applied there.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._oldest: Any = None
        self._times_passed_over = 0

    def schedule(self, schedule_prefill: Callable[[], Any]) -> Any:
        output: SchedulerOutput
        if self._times_passed_over >= _MAX_TIMES_PASSED_OVER and any(
            s is self._oldest for s in self._scheduler.waiting
        ):
            with self._hide_other_waiting(self._oldest):
                output = schedule_prefill()
            if output.running:
                self._times_passed_over = 0
                return output
        return self._schedule_isolated(schedule_prefill)

    def _schedule_isolated(self, schedule_prefill: Callable[[], Any]) -> Any:
        helper = self._scheduler.eviction_helper
        has_room = compat.CAPACITY_CHECK.read(helper)
        admitted: list[Any] = []
        ended_early = False

        def admit(seq: SchedulerSequence, *args: Any, **kwargs: Any) -> bool:
            nonlocal ended_early
            others = [other for other in admitted if other is not seq]
            if others and any(member.num_history_ids > 0 for member in (seq, *others)):
                ended_early = True
                return False
            fits = bool(has_room(seq, *args, **kwargs))
            if fits:
                admitted.append(seq)
            return fits

        with overridden(helper, compat.CAPACITY_CHECK.name, admit):
            output = schedule_prefill()
        if ended_early:
            self._count_passed_over()
        return output

    def _count_passed_over(self) -> None:
        oldest = min(self._scheduler.waiting, key=_arrival)
        self._times_passed_over = self._times_passed_over + 1 if oldest is self._oldest else 1
        self._oldest = oldest

    def _hide_other_waiting(self, seq: SchedulerSequence) -> AbstractContextManager[None]:
        manager = self._scheduler.seq_manager
        get_sequences, waiting = manager.get_sequences, seq.status

        def get_only_seq(status: Any) -> Any:
            found = get_sequences(status)
            return {key: s for key, s in found.items() if s is seq} if status == waiting else found

        return overridden(manager, "get_sequences", get_only_seq)


@pack.wrap(
    "lmdeploy.pytorch.paging.scheduler:Scheduler.schedule",
    enabled=lambda: active.context().limits.cached_prefill_runs_alone,
    reason="Some attention kernels cannot batch a prefill that reads the cache.",
    remove_when="lmdeploy lets a backend restrict which prefills share a batch.",
)
def isolate_cached_prefill(
    original: Callable[..., Any], self: Scheduler, is_prefill: bool, *args: Any, **kwargs: Any
) -> Any:
    if not is_prefill:
        return original(self, is_prefill, *args, **kwargs)
    if not hasattr(self, "_dlpatch_isolation"):
        self._dlpatch_isolation = _Isolation(self)
    return self._dlpatch_isolation.schedule(lambda: original(self, is_prefill, *args, **kwargs))


@pack.wrap(
    "lmdeploy.pytorch.engine.executor.uni_executor:UniExecutor.start",
    versions="<0.12",
    reason="Answers, cancellations and new requests wait until the model has run ahead of the scheduler. "
    "On a synchronous device it never does.",
    remove_when="lmdeploy 0.11 is no longer supported.",
)
def answer_between_steps(original: Callable[..., None], self: Any, forward_event: Any) -> None:
    # The other executors do not give their models the event either.
    original(self, None)
