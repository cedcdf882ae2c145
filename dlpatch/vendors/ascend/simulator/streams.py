"""One queue of tasks for each stream. A task runs only when something waits for it, as late as a card may."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch

from dlpatch.errors import SimulatorError

__all__ = ["Queue", "Streams", "Task", "Tracked"]

Task = Callable[[], object]

#: A launch into a full queue waits for room, so a host that never waits cannot fill its memory with tasks.
_DEPTH = 1 << 16
#: How long a graph waits for another thread to record its external event. A card would wait for ever.
_SECONDS_TO_A_SIGNAL = 2.0


class Tracked:
    """A task that needs to know its place, each time that it enters a queue."""

    def __call__(self) -> None:
        raise NotImplementedError

    def entered(self, queue: Queue, position: int) -> None:
        raise NotImplementedError


class _Head(ctypes.Structure):
    """The start of `Stream` in cann.h, from which the C side answers questions about events."""

    _fields_ = (
        ("launched", ctypes.c_uint64),
        ("finished", ctypes.c_uint64),
        ("graph", ctypes.c_ssize_t),
        ("device", ctypes.c_int),
    )


class Queue:
    """The tasks of one stream. A position is a count of tasks. Any thread that waits may run them."""

    def __init__(self, stream: int, failed: Callable[[Exception], None]) -> None:
        self._head = _Head.from_address(stream)
        self._failed = failed
        self._tasks: deque[Task] = deque()
        self._changed = threading.Condition()
        self._runner: int | None = None
        self.device: int = self._head.device

    @property
    def end(self) -> int:
        return int(self._head.launched)

    def has_reached(self, position: int) -> bool:
        return bool(self._head.finished >= position)

    def add(self, tasks: Iterable[Task]) -> None:
        with self._changed:
            for task in tasks:
                self._tasks.append(task)
                self._head.launched += 1
                if isinstance(task, Tracked):
                    task.entered(self, self.end)
        if len(self._tasks) > _DEPTH:
            self.run_to(self.end - _DEPTH // 2)

    def run_to(self, position: int) -> None:
        # The thread that waits may be inside any of torch's modes, which must not see the device's work.
        with torch.inference_mode(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            while task := self._take(position):
                try:
                    task()
                except Exception as error:
                    self._failed(error)
                finally:
                    with self._changed:
                        self._head.finished += 1
                        self._runner = None
                        self._changed.notify_all()

    def run_until_blocked(self) -> None:
        """Runs the tasks before the first that would have to wait for another stream."""
        while True:
            with self._changed:
                if self._runner or not self._tasks or _is_blocked(self._tasks[0]):
                    return
                position = self._head.finished + 1
            self.run_to(position)

    def _take(self, position: int) -> Task | None:
        with self._changed:
            while not self.has_reached(position):
                if self._runner is None:
                    self._runner = threading.get_ident()
                    return self._tasks.popleft()
                if self._runner == threading.get_ident():
                    raise SimulatorError("streams that wait for each other, on which a card would hang")
                self._changed.wait()
        return None


@dataclass
class _AwaitStream:
    queue: Queue
    position: int

    def __call__(self) -> None:
        self.queue.run_to(self.position)


@dataclass
class _Signal(Tracked):
    """An external event, which can be awaited before it is recorded. As a task, it is one record."""

    word: ctypes.c_uint64
    #: The places of the records that have not run yet.
    records: deque[tuple[Queue, int]] = field(default_factory=deque)
    recorded: threading.Condition = field(default_factory=threading.Condition)

    @property
    def is_set(self) -> bool:
        return self.word.value == 1

    def entered(self, queue: Queue, position: int) -> None:
        with self.recorded:
            self.records.append((queue, position))
            self.recorded.notify_all()

    def __call__(self) -> None:
        with self.recorded:
            self.word.value = 1
            self.records.popleft()

    def clear(self) -> None:
        self.word.value = 0


@dataclass
class _AwaitSignal:
    signal: _Signal

    def __call__(self) -> None:
        signal = self.signal
        with signal.recorded:
            if not signal.recorded.wait_for(lambda: signal.is_set or signal.records, _SECONDS_TO_A_SIGNAL):
                raise SimulatorError(
                    "a wait for an external event that nothing records, on which a card would hang. "
                    "Each replay of a graph with attention needs an update of its own"
                )
            if signal.is_set:
                return
            queue, position = signal.records[0]
        queue.run_to(position)
        # On a card nothing would have held that stream back, so a later update may overtake this replay.
        queue.run_until_blocked()


def _is_blocked(task: Task) -> bool:
    if isinstance(task, _AwaitStream):
        return not task.queue.has_reached(task.position)
    return isinstance(task, _AwaitSignal) and not task.signal.is_set


class Streams:
    """The queues of a process, by the address of their stream, and the tasks that order them."""

    def __init__(self) -> None:
        self._queues: dict[int, Queue] = {}
        self._signals: dict[int, _Signal] = {}
        self._failure: Exception | None = None

    def __getitem__(self, stream: int) -> Queue:
        return self._queues.get(stream) or self._queues.setdefault(stream, Queue(stream, self._failed))

    def finish(self, device: int | None = None) -> None:
        for queue in list(self._queues.values()):
            if device in (None, queue.device):
                queue.run_to(queue.end)

    def raise_failure(self) -> None:
        """Raises the first error of a task, once. As on a card, a later call learns of it."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def await_stream(self, stream: int, position: int) -> Task:
        return _AwaitStream(self[stream], position)

    def await_signal(self, signal: int) -> Task:
        return _AwaitSignal(self._signal_at(signal))

    def set_signal(self, signal: int) -> Task:
        return self._signal_at(signal)

    def clear_signal(self, signal: int) -> Task:
        return self._signal_at(signal).clear

    def _signal_at(self, address: int) -> _Signal:
        if address not in self._signals:
            self._signals[address] = _Signal(ctypes.c_uint64.from_address(address))
        return self._signals[address]

    def _failed(self, error: Exception) -> None:
        self._failure = self._failure or error
