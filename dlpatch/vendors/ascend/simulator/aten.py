"""torch's own ops on the simulated device: the CPU kernel, run on views of the device's memory."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator import rules
from dlpatch.vendors.ascend.simulator.host_memory import CPU, is_nz, on_host
from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.rules.torch_ops import runs_on_ai_cpu

__all__ = ["install"]

#: Ops that only allocate, describe or move memory. torch_npu's own code runs them on the stand-in runtime.
_LEFT_TO_TORCH_NPU = frozenset(
    [
        "empty",
        "empty_like",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
        "resize_",
        "resize_as_",
        "set_",
        "is_set_to",
        "view",
        "_reshape_alias",
        "_unsafe_view",
        "as_strided",
        "as_strided_",
        "unfold",
        "squeeze",
        "unsqueeze",
        "view_as_real",
        "view_as_complex",
        "contiguous",
        "to",
        "_to_copy",
        "_copy_from",
        "_copy_from_and_resize",
        "record_stream",
        "is_pinned",
        "pin_memory",
        "_pin_memory",
        "_has_compatible_shallow_copy_type",
        "_fused_sdp_choice",
    ]
)
_INDEXING = frozenset(["index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"])
#: Ops that read device values on the host, beyond those that torch tags so.
_WAITING = frozenset(["multinomial", "one_hot", "unique_dim", "_unique", "_unique2", "histc"])
_ATTENTION = "scaled_dot_product_attention"
_MASK_DTYPES = (torch.bool, torch.uint8)
_MOST_SIGNATURES = 1024


def install(machine: Machine, library: torch.library.Library) -> None:
    """Replaces every aten kernel that torch_npu has. The rest reach these through torch's own fallbacks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and name.partition(".")[0] not in _LEFT_TO_TORCH_NPU:
                kernel = _Copy(machine) if name == "copy_" else _Kernel(machine, name)
                library.impl(name, kernel, "PrivateUse1")
        # Outside inference mode, torch_npu calls CANN for these before the device's key is reached.
        for name in (_ATTENTION, "one_hot"):
            library.impl(name, _Kernel(machine, name), "AutogradPrivateUse1")


class _Copy:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def __call__(self, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        if not isinstance(source, Tensor):
            return target.fill_(source)
        if not target.numel():
            return target
        # torch_npu converts the values for a whole tensor only.
        if is_nz(target) and target.nbytes != target.untyped_storage().nbytes():
            raise SimulatorError("a write to a part of a tensor in NZ")
        host = source if source.is_cpu else target if target.is_cpu else None
        device = source.device if target.is_cpu else target.device
        into = on_host(target)
        values = on_host(source).expand(into.shape)
        if host is None or (non_blocking and self._is_direct(host, target, source)):
            # torch_npu keeps pinned memory from being handed out again until its copy is over.
            self._machine.launch(device, lambda: self._run(into, values, host))
        else:
            self._machine.synchronise(device, "a copy that is blocking, or whose host side is not pinned")
            into.copy_(values)
        return target

    def _run(self, into: Tensor, values: Tensor, held: Tensor | None) -> None:
        into.copy_(values)
        self._machine.counts.trace("copy_")

    def _is_direct(self, host: Tensor, target: Tensor, source: Tensor) -> bool:
        """Says whether torch_npu copies without a buffer in ordinary memory, for which it would wait."""
        is_alike = target.dtype == source.dtype and target.shape == source.shape
        return is_alike and host.is_contiguous() and self._machine.runtime.is_pinned(host.data_ptr())


class _Call:
    """One call's arguments, moved to the host."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.device: torch.device | None = None
        self.host_tensors: list[Tensor] = []
        self.has_bfloat16 = False
        self.default_dtype = torch.get_default_dtype()
        #: All that decides the shapes and dtypes of the results.
        self.signature: list[Any] = [self.default_dtype, *kwargs]
        self.args = [self._convert(value) for value in args]
        self.kwargs = {name: self._convert(value) for name, value in kwargs.items()}

    def _convert(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.signature += value.shape, value.dtype
            if value.is_cpu:
                if value.dim():
                    self.host_tensors.append(value)
                    return value
                # A scalar travels inside the launch, so the task keeps this value.
                return value.clone()
            self._note(value.device)
            self.has_bfloat16 |= value.dtype is torch.bfloat16
            return on_host(value)
        if isinstance(value, (list, tuple)):
            self.signature.append(len(value))
            return [self._convert(item) for item in value]
        if isinstance(value, torch.device):
            self.device = self.device or value
            return CPU
        if not isinstance(value, torch.Generator):
            self.signature += type(value), value
        return value

    def _note(self, device: torch.device) -> None:
        if self.device is not None and self.device != device:
            raise SimulatorError(f"an op with tensors on both {self.device} and {device}")
        self.device = device


class _Kernel:
    def __init__(self, machine: Machine, name: str) -> None:
        self._machine = machine
        self._name, _, self._overload = name.partition(".")
        #: The results of each signature, as tensors without values.
        self._shapes: dict[tuple[Any, ...], Any] = {}

    @cached_property
    def _op(self) -> Any:
        return getattr(getattr(torch.ops.aten, self._name), self._overload or "default")

    @cached_property
    def _outs(self) -> list[str]:
        return [argument.name for argument in self._op._schema.arguments if argument.is_out]

    @cached_property
    def _in_place(self) -> bool:
        first = self._op._schema.arguments[0]
        return bool(first.alias_info and first.alias_info.is_write and not first.is_out)

    @cached_property
    def _may_wait(self) -> bool:
        tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
        return self._name in _WAITING | _INDEXING or not tags.isdisjoint(self._op.tags)

    @cached_property
    def _is_random(self) -> bool:
        return any(
            argument.name == "generator" and argument.kwarg_only for argument in self._op._schema.arguments
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._ask_rules(args, kwargs)
        call = _Call(args, kwargs)
        may_matter = call.host_tensors or self._may_wait or call.has_bfloat16
        waits = self._check(call, args, kwargs) if may_matter else None
        if waits:
            self._machine.synchronise(call.device, waits)
        # A launch takes its random numbers at once, and a graph takes new ones at each replay.
        is_seeded = self._is_random and not self._machine.tasks.are_recorded
        generator = _host_generator(call.kwargs.get("generator"), call.device) if is_seeded else None
        if waits:
            values = self._compute(call, generator)
            results, views = self._place(call, values, args, kwargs)
            _fill(views, values)
        else:
            results, views = self._place(
                call, None if self._in_place else self._shapes_of(call), args, kwargs
            )
            self._machine.launch(call.device, lambda: _fill(views, self._compute(call, generator)))
        return results

    def _ask_rules(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, card = f"aten.{self._name}", self._machine.card
        if name in rules.all_rules() and (
            reason := rules.refusal(name, rules.named_arguments(self._op, args, kwargs), card)
        ):
            raise SimulatorError(reason)
        if runs_on_ai_cpu(self._name, args, kwargs, card.chip):
            self._machine.count_ai_cpu(self._name)

    def _check(self, call: _Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Refuses what torch_npu refuses. Returns the reason if the host has to wait for this call."""
        name = self._name
        if call.has_bfloat16 and self._machine.chip == "310P":
            raise SimulatorError(f"aten::{name} in bfloat16, which 310P does not have")
        indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
        if any(all(tensor is not index for index in indices) for tensor in call.host_tensors):
            raise SimulatorError(f"aten::{name} with a tensor on the host and others on {call.device}")
        if name not in _INDEXING:
            return f"aten::{name}" if self._may_wait and kwargs.get("output_size") is None else None
        if args[0].is_cpu:
            raise SimulatorError(f"indexing a tensor on the host with one on {call.device}")
        if call.host_tensors or any(index.dtype in _MASK_DTYPES for index in indices):
            return "indexing by a mask or by indices on the host"
        return None

    def _compute(self, call: _Call, generator: torch.Generator | None) -> Any:
        self._machine.counts.trace(self._name)
        if self._is_random and generator is None:
            generator = _host_generator(call.kwargs.get("generator"), call.device)
        # The default may have changed since the launch. Engines set it while they build a model.
        if (default := torch.get_default_dtype()) is call.default_dtype:
            return self._run(call.args, call.kwargs, generator)
        torch.set_default_dtype(call.default_dtype)
        try:
            return self._run(call.args, call.kwargs, generator)
        finally:
            torch.set_default_dtype(default)

    def _run(self, args: list[Any], kwargs: dict[str, Any], generator: torch.Generator | None) -> Any:
        if self._outs or self._is_random:
            kwargs = dict(kwargs)
            # The CPU kernel may resize what it writes to, which a view cannot be.
            for name in self._outs:
                kwargs[name] = tree_map_only(Tensor, lambda out: out.new_empty(0), kwargs[name])
            if self._is_random:
                kwargs["generator"] = generator
        return self._op(*args, **kwargs)

    def _shapes_of(self, call: _Call) -> Any:
        """Learns the results' shapes from a run on whatever the memory holds now.

        torch's meta kernels come second, because many of them import its compiler, which takes seconds.
        """
        signature = tuple(call.signature)
        shapes = self._shapes.get(signature)
        if shapes is None:
            generator = torch.Generator() if self._is_random else None
            try:
                results = self._run(call.args, call.kwargs, generator)
            except (RuntimeError, IndexError):  # What the memory holds may be invalid as indices.
                args, kwargs = tree_map_only(Tensor, _without_values, (call.args, call.kwargs))
                results = self._run(args, kwargs, generator)
            if len(self._shapes) >= _MOST_SIGNATURES:
                self._shapes.clear()
            shapes = self._shapes[signature] = tree_map_only(Tensor, _without_values, results)
        return shapes

    def _place(
        self, call: _Call, like: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, list[Tensor]]:
        """Returns the op's results on the device, not yet written, and the host's view of each."""
        if self._in_place:
            return args[0] if self._op._schema.returns else None, []
        if not self._outs:
            views: list[Tensor] = []
            return _allocate(like, call.device, views), views
        if like is None:
            raise SimulatorError(f"aten::{self._name}.{self._overload}, an op that it has no model of")
        outs = [kwargs[name] for name in self._outs]
        for out, values in zip(outs, _tensors(like), strict=True):
            if out.shape != values.shape:
                out.resize_(values.shape)
        return tuple(outs) if len(outs) > 1 else outs[0], [on_host(out) for out in outs]


def _allocate(like: Any, device: torch.device | None, views: list[Tensor]) -> Any:
    if isinstance(like, Tensor):
        tensor = torch.empty(like.shape, dtype=like.dtype, device=device)
        views.append(on_host(tensor))
        return tensor
    if isinstance(like, (list, tuple)):
        results = [_allocate(item, device, views) for item in like]
        return results if isinstance(like, list) else tuple(results)
    return like


def _tensors(results: Any) -> list[Tensor]:
    return (
        [results]
        if isinstance(results, Tensor)
        else [x for x in tree_leaves(results) if isinstance(x, Tensor)]
    )


def _fill(views: list[Tensor], results: Any) -> None:
    if views:
        for view, values in zip(views, _tensors(results), strict=True):
            view.copy_(values)


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _host_generator(generator: torch.Generator | None, device: torch.device | None) -> torch.Generator:
    """Returns a CPU generator for one draw, seeded from the device generator's seed and offset."""
    if generator is None:
        npu = torch.get_device_module("npu")
        index = device.index if device is not None and device.index is not None else npu.current_device()
        generator = npu.default_generators[index]
    if generator.device.type != "npu":
        raise SimulatorError(f"a random op on {device} with a generator on {generator.device}")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)))
