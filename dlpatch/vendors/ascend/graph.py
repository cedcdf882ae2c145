"""The NPU's graphs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import torch_npu
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import CannotCapture
from dlpatch.vendors.shared.stream_graph import StreamGraph

__all__ = ["NpuGraph", "lengths_become"]

_Change = Callable[[Sequence[int]], list[int]]

#: What the two versions of the fused attention op call the keys' lengths.
_LENGTHS = ("actual_seq_lengths_kv", "actual_seq_kvlen")
#: Settings of torch_npu under which it cannot capture.
_SETTINGS_WITHOUT_GRAPHS = {"ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2"}
_NO_STREAMS = (
    "the NPU has no stream left for a graph (error 207008). Each batch size takes some, so allow fewer "
    "sequences at once, or upgrade the driver to 25.5.1 and CANN to 8.5, which allow far more"
)
#: Words of CANN's errors, in lower case, and what each means.
_KNOWN_FAILURES = {
    "alloc sq cq fail": "the NPU's driver cannot give a graph its queues (Alloc sq cq fail). Upgrade the "
    "driver to 25.5.1 or later, with a CANN that fits it",
    "error code is 207008": _NO_STREAMS,
    "stream resources are insufficient": _NO_STREAMS,
}

_capturing: ContextVar[NpuGraph | None] = ContextVar("capturing", default=None)


@contextmanager
def lengths_become(change: _Change) -> Iterator[None]:
    """Tells a capture that the attention calls in the block take `change(batch.kv_lens)` as lengths."""
    graph = _capturing.get()
    first = len(graph.calls) if graph else 0
    yield
    if graph:
        graph.changes |= dict.fromkeys(range(first, len(graph.calls)), change)


class NpuGraph(StreamGraph):
    """A torch_npu graph. Attention takes its lengths from the host, so each replay updates those calls."""

    _options: ClassVar[dict[str, Any]] = {"auto_dispatch_capture": True}

    def __init__(self) -> None:
        for name, value in _SETTINGS_WITHOUT_GRAPHS.items():
            if os.environ.get(name) == value:
                raise CannotCapture(f"torch_npu cannot capture with {name}={value}")
        try:
            # The first graph makes a stream for the updates.
            super().__init__(torch_npu.npu, torch_npu.npu.NPUGraph())
        except RuntimeError as error:
            raise CannotCapture(self._explain(error)) from error
        self._finished = torch_npu.npu.Event()
        #: For the calls that do not take the batch's own lengths, by their place in `calls`.
        self.changes: dict[int, _Change] = {}

    @property
    def calls(self) -> Sequence[Any]:
        """Lists the recorded calls that take lengths from the host. Those of the sparse ops do not."""
        records: Sequence[Any] = self._graph.graph_dispatch_mode.graph_dispatch_records
        return records

    def capture(self, step: Callable[[], Tensor], batch: Batch) -> Tensor:
        token = _capturing.set(self)
        try:
            return super().capture(step, batch)
        finally:
            _capturing.reset(token)

    def replay(self, batch: Batch) -> None:
        stream, lengths = self._graph.graph_dispatch_mode.update_stream, list(batch.kv_lens)
        # An update changes the graph in place, on a stream of its own, so it must follow the last replay.
        stream.wait_event(self._finished)
        # Each attention call waits for its own update, so the device works while the host makes them.
        super().replay(batch)
        self._finished.record()
        try:
            updates = []
            for index, call in enumerate(self.calls):
                # torch_npu 2.8 and 2.9 pass on any name, even one that the op lacks.
                name = next((name for name in _LENGTHS if name in call.kwargs), _LENGTHS[0])
                updates.append({name: self.changes[index](lengths) if index in self.changes else lengths})
            self._graph.update(cpu_update_input=updates)
        except BaseException:
            # Otherwise the device would wait for ever, and the process could not even exit.
            for call in self.calls:
                call.event.record(stream)
            raise

    def _explain(self, error: BaseException) -> str:
        text = str(error).lower()
        known = next((meaning for words, meaning in _KNOWN_FAILURES.items() if words in text), None)
        return known or super()._explain(error)

    def _native(self, name: str) -> Any:
        return getattr(torch_npu._C, f"_npu_{name}", None)

    def _recover(self, has_begun: bool) -> None:
        mode = self._graph.graph_dispatch_mode
        if mode in _get_current_dispatch_mode_stack():
            mode.__exit__(None, None, None)
        super()._recover(has_begun)
