"""The graph of a stream, for torch modules that mirror CUDA's."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.fallbacks import one_line
from dlpatch.kernels.graph import CannotCapture, Graph

__all__ = ["StreamGraph"]

#: torch has renamed this function, and each backend puts its own name before it.
_ENDS_POOL = ("endAllocateToPool", "endAllocateCurrentStreamToPool")


class StreamGraph(Graph):
    """A stream's graph. It freezes host numbers, so kernels must read `Batch.device_kv_lens`."""

    #: Graphs never run at once, so they share the memory of any that is still alive.
    _alive: ClassVar[WeakSet[StreamGraph]] = WeakSet()
    #: The allocators may still point at a graph whose capture failed.
    _failed: ClassVar[list[object]] = []
    #: More arguments of `api.graph`.
    _options: ClassVar[dict[str, Any]] = {}

    def __init__(self, api: Any, graph: Any) -> None:
        self._api = api
        self._graph = graph
        self._pool: object = next((other._pool for other in self._alive), None) or api.graph_pool_handle()

    def capture(self, step: Callable[[], Tensor], batch: Batch) -> Tensor:
        api, has_begun, reason = self._api, False, None
        try:
            # torch's context stays on its own stream if the capture fails to begin or to end.
            with (
                api.stream(api.current_stream()),
                # The engine's other threads go on using the device, which the global mode would forbid.
                api.graph(self._graph, pool=self._pool, capture_error_mode="thread_local", **self._options),
            ):
                has_begun = True
                try:
                    output = step()
                except Exception as error:
                    # The end of the capture may now fail too, with less to say.
                    reason = self._explain(error)
                    # Whoever keeps the error, such as a log, must not keep the step's tensors.
                    traceback.clear_frames(error.__traceback__)
                    raise
        except Exception as error:
            self._recover(has_begun)
            raise CannotCapture(reason or self._explain(error)) from error
        self._alive.add(self)
        return output

    def replay(self, batch: Batch) -> None:
        self._graph.replay()

    def _explain(self, error: BaseException) -> str:
        return one_line(error)

    def _native(self, name: str) -> Any:
        """Returns the allocator's function of that name, or None if this backend has none."""
        return getattr(torch._C, f"_cuda_{name}", None) if self._api is torch.cuda else None

    def _recover(self, has_begun: bool) -> None:
        """Undoes what torch sets up for a capture, and leaves in place if that fails."""
        api, graph = self._api, self._graph
        self._failed.append(graph)
        with suppress(RuntimeError):
            # It raises unless the capture has ended well, in which case torch can clean up.
            graph.pool()
            graph.reset()
            return
        holds_pool, device = has_begun, api.current_device()
        if end := next(filter(None, map(self._native, _ENDS_POOL)), None):
            # While the allocator takes a capture to be under way, it gives no memory back.
            with suppress(RuntimeError):
                end(device, self._pool)
                holds_pool = True
        if holds_pool and (release := self._native("releasePool")):
            with suppress(RuntimeError):
                release(device, self._pool)
        # A generator that takes a capture to be under way refuses to draw. A copy of its state does not.
        with suppress(RuntimeError, AttributeError):
            generator = api.default_generators[device]
            generator.graphsafe_set_state(generator.clone_state())
