"""torch's own ops on the simulated device: the CPU kernel, run on views of the device's memory."""

from __future__ import annotations

import warnings
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.host_memory import CPU, on_host
from dlpatch.vendors.ascend.simulator.machine import Machine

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


def install(machine: Machine, library: torch.library.Library) -> None:
    """Replaces every aten kernel that torch_npu has. The rest reach these through torch's own fallbacks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and name.partition(".")[0] not in _LEFT_TO_TORCH_NPU:
                kernel = _Copy(machine) if name == "copy_" else _Kernel(machine, name)
                library.impl(name, kernel, "PrivateUse1")
        # torch_npu picks a fused kernel for this one before the device's key is reached.
        library.impl(_ATTENTION, _Kernel(machine, _ATTENTION), "AutogradPrivateUse1")


class _Copy:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def __call__(self, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
        if not isinstance(source, Tensor):
            return target.fill_(source)
        if not target.numel():
            return target
        host = source if source.is_cpu else target if target.is_cpu else None
        # torch_npu waits for the stream unless the host side is pinned and the caller asked it not to.
        if host is not None and not (non_blocking and self._machine.runtime.is_pinned(host.data_ptr())):
            self._machine.synchronise("a copy that is blocking, or whose host side is not pinned")
        into, values = on_host(target), on_host(source)
        self._machine.tasks.launch(lambda: into.copy_(values))
        return target


class _Arguments:
    """One call's arguments, moved to the host."""

    def __init__(self) -> None:
        self.device: torch.device | None = None
        self.host_tensors: list[Tensor] = []
        self.has_bfloat16 = False

    def convert(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu:
                if value.dim():
                    self.host_tensors.append(value)
                    return value
                # A scalar travels inside the launch, so a graph keeps this value.
                return value.clone()
            self._note(value.device)
            self.has_bfloat16 |= value.dtype is torch.bfloat16
            return on_host(value)
        if isinstance(value, (list, tuple)):
            return [self.convert(item) for item in value]
        if isinstance(value, torch.device):
            self.device = self.device or value
            return CPU
        return value

    def _note(self, device: torch.device) -> None:
        if self.device is not None and self.device != device:
            raise SimulatorError(f"an op with tensors on both {self.device} and {device}")
        self.device = device

    def to_device(self, result: Any, pairs: list[tuple[Tensor, Tensor]]) -> Any:
        """Allocates the results, and lists in `pairs` each one's view with its values."""
        if isinstance(result, Tensor):
            tensor = torch.empty(result.shape, dtype=result.dtype, device=self.device)
            pairs.append((on_host(tensor), result))
            return tensor
        if isinstance(result, (list, tuple)):
            results = [self.to_device(item, pairs) for item in result]
            return results if isinstance(result, list) else tuple(results)
        return result


class _Kernel:
    def __init__(self, machine: Machine, name: str) -> None:
        self._machine = machine
        self._name, _, self._overload = name.partition(".")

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
        call = _Arguments()
        host_args = [call.convert(value) for value in args]
        host_kwargs = {name: call.convert(value) for name, value in kwargs.items()}
        if call.host_tensors or self._may_wait or call.has_bfloat16:
            self._check(call, args, kwargs)
        if self._in_place:
            self._machine.tasks.launch(lambda: self._compute(call, host_args, host_kwargs))
            return args[0] if self._op._schema.returns else None
        if self._machine.tasks.are_recorded:
            return self._record(call, host_args, host_kwargs, kwargs)
        pairs: list[tuple[Tensor, Tensor]] = []
        results = self._place(call, self._compute(call, host_args, host_kwargs), kwargs, pairs)
        for view, values in pairs:
            view.copy_(values)
        return results

    def _check(self, call: _Arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = self._name
        if call.has_bfloat16 and self._machine.chip == "310P":
            raise SimulatorError(f"aten::{name} in bfloat16, which 310P does not have")
        indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
        if any(all(tensor is not index for index in indices) for tensor in call.host_tensors):
            raise SimulatorError(f"aten::{name} with a tensor on the host and others on {call.device}")
        if name in _INDEXING:
            if args[0].is_cpu:
                raise SimulatorError(f"indexing a tensor on the host with one on {call.device}")
            if call.host_tensors or any(index.dtype in _MASK_DTYPES for index in indices):
                self._machine.synchronise("indexing by a mask or by indices on the host")
        elif self._may_wait and kwargs.get("output_size") is None:
            self._machine.synchronise(f"aten::{name}")

    def _compute(self, call: _Arguments, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self._outs or self._is_random:
            kwargs = dict(kwargs)
            # The CPU kernel may resize what it writes to, which a view cannot be.
            for name in self._outs:
                kwargs[name] = tree_map_only(Tensor, lambda out: out.new_empty(0), kwargs[name])
            if self._is_random:
                kwargs["generator"] = _host_generator(kwargs.get("generator"), call.device)
        return self._op(*args, **kwargs)

    def _place(
        self, call: _Arguments, result: Any, kwargs: dict[str, Any], pairs: list[tuple[Tensor, Tensor]]
    ) -> Any:
        if not self._outs:
            return call.to_device(result, pairs)
        if result is None:
            raise SimulatorError(f"aten::{self._name}.{self._overload}, an op that it has no model of")
        outs = [kwargs[name] for name in self._outs]
        for out, values in zip(outs, result if len(outs) > 1 else [result], strict=True):
            pairs.append((on_host(out if out.shape == values.shape else out.resize_(values.shape)), values))
        return tuple(outs) if len(outs) > 1 else outs[0]

    def _record(
        self, call: _Arguments, args: list[Any], kwargs: dict[str, Any], given: dict[str, Any]
    ) -> Any:
        """Records the op for a graph. As on a device, nothing is written until the replay."""
        try:
            shapes = self._compute(call, args, kwargs)
        except (RuntimeError, IndexError):  # Inputs hold no values yet, and may be invalid as indices.
            shapes = self._compute(call, *tree_map_only(Tensor, _without_values, (args, kwargs)))
        pairs: list[tuple[Tensor, Tensor]] = []
        results = self._place(call, shapes, given, pairs)
        views = [view for view, _ in pairs]

        def replay() -> None:
            result = self._compute(call, args, kwargs)
            values = [result] if isinstance(result, Tensor) else [x for x in result if isinstance(x, Tensor)]
            for view, value in zip(views, values, strict=True):
                view.copy_(value)

        self._machine.tasks.launch(replay)
        return results


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")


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
