"""The NPU's graphs."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import ClassVar
from weakref import WeakSet

import torch_npu
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import CannotCapture, Graph

__all__ = ["NpuGraph"]

#: Settings of torch_npu under which it cannot capture.
_SETTINGS_WITHOUT_GRAPHS = {"ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2"}


class NpuGraph(Graph):
    """A torch_npu graph. Attention takes its lengths from the host, so each replay first updates them."""

    #: Graphs never run at once, so they share the memory of any that is still alive.
    _alive: ClassVar[WeakSet[NpuGraph]] = WeakSet()

    def __init__(self) -> None:
        for name, value in _SETTINGS_WITHOUT_GRAPHS.items():
            if os.environ.get(name) == value:
                raise CannotCapture(f"torch_npu cannot capture with {name}={value}")
        self._graph = torch_npu.npu.NPUGraph()
        self._finished = torch_npu.npu.Event()

    def capture(self, step: Callable[[], Tensor], batch: Batch) -> Tensor:
        pool = next((other._graph.pool() for other in self._alive), None)
        # Engines copy results to the host on other threads, which the global mode would forbid meanwhile.
        with torch_npu.npu.graph(
            self._graph, pool=pool, auto_dispatch_capture=True, capture_error_mode="thread_local"
        ):
            output = step()
        self._alive.add(self)
        return output

    def replay(self, batch: Batch) -> None:
        # An update changes the graph in place, on a stream of its own, so it must follow the last replay.
        self._graph.graph_dispatch_mode.update_stream.wait_event(self._finished)
        self._graph.update(cpu_update_input=[{"actual_seq_lengths_kv": list(batch.kv_lens)}])
        self._graph.replay()
        self._finished.record()
