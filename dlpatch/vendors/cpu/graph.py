"""Graph mode: a decode step's launches are recorded once, and replayed without Python in between.

torch ops between kernels become launches too where moves.py has one. Any other is replayed as a torch call,
between two native segments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dlpatch.env import logger
from dlpatch.kernels.batch import Batch
from dlpatch.kernels.graph import CannotCapture, Graph
from dlpatch.vendors.cpu import launch
from dlpatch.vendors.cpu.moves import MOVES
from dlpatch.vendors.cpu.pool import Pool

__all__ = ["CpuGraph"]

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_RESIZES = {"resize_", "resize_as_"}
_REALLOCATIONS = {*_RESIZES, "set_"}
# These read a host tensor's values without passing the dispatcher.
_HOST_READS = {"tolist", "numpy", "__array__"}


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storages(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(tree)}


def _depends_on_values(op: Any, args: Sequence[Any]) -> bool:
    """Says whether the op gives Python a number or a shape that could differ in a replay."""
    if op.name() == "aten::index.Tensor":
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


@dataclass
class _TorchCall:
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    #: Where its results go. Empty for an op that writes to its arguments.
    outputs: list[Tensor]

    def __call__(self) -> None:
        result = self.op(*self.args, **self.kwargs)
        if self.outputs:
            values = [result] if isinstance(result, Tensor) else _tensors(result)
            for output, value in zip(self.outputs, values, strict=True):
                output.copy_(value)


class _Recorder(TorchDispatchMode):
    """Runs a step, and notes each launch and each torch op that computes something.

    After a refusal it only runs the rest, because the effects of the first part cannot be undone.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pool = Pool()
        self.steps: list[bytes | _TorchCall] = []
        self.kept: dict[int, torch.UntypedStorage] = {}
        self.refusal: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default imports torch's compiler, which takes seconds.
        return False

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def note_launch(self, data: bytes, operands: launch.Operands) -> None:
        self.steps.append(data)
        for storage in (operand.untyped_storage() for operand in operands.values() if operand is not None):
            if not self.pool.owns(storage):
                self.kept[storage.data_ptr()] = storage

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A profiler's range computes nothing.
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if not self.refusal:
            with self:
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        name = op.overloadpacket.__name__
        if op.namespace != "aten" or name in _REALLOCATIONS:
            self.refuse(f"the cpu graph cannot record {op.name()}")
        elif _depends_on_values(op, args):
            self.refuse(f"the model reads a tensor's values on the host, with {op.name()}")
        if name in _RESIZES and self.pool.owns(args[0].untyped_storage()):
            # The pool's memory cannot grow.
            args[0].set_(args[0].clone())
        result = op(*args, **kwargs)
        if self.refusal:
            return result
        if name in _ALLOCATIONS:
            return self.pool.lend(result)
        if torch.Tag.inplace_view in op.tags:
            return result
        if op._schema.is_mutable:
            if not _storages(result) <= _storages((args, kwargs)):
                self.refuse(f"the cpu graph cannot record {op.name()}")
            else:
                self._note_op(op, args, kwargs, result, [])
            return result
        # lift_fresh returns a new constant itself. The step gets a copy, in case it writes to it.
        if name != "lift_fresh" and _storages(result) <= _storages((args, kwargs)):
            return result
        result = tree_map_only(Tensor, lambda value: self.pool.lend(value).copy_(value), result)
        self._note_op(op, args, kwargs, result, _tensors(result))
        return result

    def _note_op(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, outputs: list[Tensor]
    ) -> None:
        move = MOVES.get(op.name())
        launches = move(result, *args, **kwargs) if move and _tensors(result)[0].numel() else None
        if launches is None:
            self.steps.append(
                _TorchCall(op, *tree_map_only(Tensor, self.pool.alias, (args, kwargs, outputs)))
            )
        for kernel, operands in launches or ():
            self.note_launch(kernel.checked(**operands), operands)


class _RefuseHostReads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__name__", "") in _HOST_READS:
            self._recorder.refuse(f"the model reads a tensor's values on the host, with {function.__name__}")
        return function(*args, **(kwargs or {}))


class CpuGraph(Graph):
    """A step as a list of native launches and torch calls, recorded while it runs."""

    runs_while_capturing = True

    def __init__(self) -> None:
        self._recorder = _Recorder()
        self._segments: list[Callable[[], None]] = []

    @property
    def torch_calls(self) -> list[str]:
        """Lists the ops for which a replay leaves native code."""
        return [step.op.name() for step in self._recorder.steps if isinstance(step, _TorchCall)]

    def capture(self, step: Callable[[], Tensor], batch: Batch) -> Tensor:
        recorder = self._recorder
        token = launch.recorder.set(recorder.note_launch)
        try:
            with _RefuseHostReads(recorder), recorder:
                output = step()
        finally:
            launch.recorder.reset(token)
        if recorder.refusal:
            raise CannotCapture(recorder.refusal)
        for native, group in groupby(recorder.steps, lambda step: isinstance(step, bytes)):
            steps: list[Any] = list(group)
            self._segments += [partial(launch.replay, b"".join(steps), len(steps))] if native else steps
        logger.debug("the graph has %d steps; through torch: %s", len(recorder.steps), self.torch_calls)
        return output

    def replay(self, batch: Batch) -> None:
        with torch.inference_mode():
            for segment in self._segments:
                segment()
