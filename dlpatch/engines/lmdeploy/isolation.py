"""Keeping a prefill that reads the cache out of any batch, around lmdeploy's own scheduling.

Whether a prefill reads the cache is known only after the prefix match, which may hit blocks of an earlier
member of the same batch. The scheduler's next question is whether the cache has room, and a "no" ends the
batch and leaves the sequence waiting, so that is where the rule is applied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

__all__ = ["Isolation"]

# How many batches may end early before the oldest waiting sequence gets one of its own. Arrival order never
# needs this, but beside a long prompt the scheduler takes the shortest first.
_PATIENCE = 4


@contextmanager
def _shadowed(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


class Isolation:
    """The rule's state for one scheduler. `capacity_check` names the eviction helper's method."""

    def __init__(self, scheduler: Any, capacity_check: str) -> None:
        self._scheduler = scheduler
        self._capacity_check = capacity_check
        self._oldest: Any = None
        self._times_passed_over = 0

    def schedule(self, schedule_prefill: Callable[[], Any]) -> Any:
        if self._times_passed_over >= _PATIENCE and any(s is self._oldest for s in self._scheduler.waiting):
            with self._waiting_alone(self._oldest):
                output = schedule_prefill()
            if output.running:
                self._times_passed_over = 0
                return output
        return self._schedule_isolated(schedule_prefill)

    def _schedule_isolated(self, schedule_prefill: Callable[[], Any]) -> Any:
        helper = self._scheduler.eviction_helper
        has_room = getattr(helper, self._capacity_check)
        admitted: list[Any] = []
        ended_early = False

        def admit(seq: Any, *args: Any, **kwargs: Any) -> bool:
            nonlocal ended_early
            others = [other for other in admitted if other is not seq]
            if others and any(member.num_history_ids > 0 for member in (seq, *others)):
                ended_early = True
                return False
            fits = bool(has_room(seq, *args, **kwargs))
            if fits:
                admitted.append(seq)
            return fits

        with _shadowed(helper, self._capacity_check, admit):
            output = schedule_prefill()
        if ended_early:
            self._note_oldest()
        return output

    def _note_oldest(self) -> None:
        oldest = min(self._scheduler.waiting, key=lambda seq: seq.arrive_time)
        self._times_passed_over = self._times_passed_over + 1 if oldest is self._oldest else 1
        self._oldest = oldest

    def _waiting_alone(self, seq: Any) -> Any:
        manager = self._scheduler.seq_manager
        get_sequences, waiting = manager.get_sequences, seq.status

        def only(status: Any) -> Any:
            found = get_sequences(status)
            return {key: s for key, s in found.items() if s is seq} if status == waiting else found

        return _shadowed(manager, "get_sequences", only)
