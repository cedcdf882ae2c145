"""torch_npu's fused ops. CANN's rules and the real wrapper check a call, and a model fills its results."""

from __future__ import annotations

import inspect
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dlpatch.errors import SimulatorError
from dlpatch.vendors.ascend.simulator.host_memory import on_host
from dlpatch.vendors.ascend.simulator.machine import Machine
from dlpatch.vendors.ascend.simulator.models import MODELS
from dlpatch.vendors.ascend.simulator.models.model import Model, OutsideLimits
from dlpatch.vendors.ascend.simulator.rules import refusal
from dlpatch.vendors.ascend.simulator.streams import Task

__all__ = ["install"]

_KEY = torch._C.DispatchKey
_BACKENDS = torch._C._dispatch_keyset_full_after(_KEY.BackendSelect)
#: The arguments of an `out` overload that a model does not take.
_OUT_ARGUMENTS = ("out", "workspace")


def install(machine: Machine, library: torch.library.Library) -> None:
    # BackendSelect comes just before the device's key in every call, so the real kernel stays in place.
    for model in MODELS:
        if hasattr(torch.ops.npu, model.name):
            for overload in model.overloads:
                name = f"{model.name}.{overload}" if overload else model.name
                library.impl(name, _Kernel(machine, model, overload), "BackendSelect", with_keyset=True)


class _Kernel:
    def __init__(self, machine: Machine, model: Model, overload: str) -> None:
        self._machine = machine
        self._model = model
        self._overload = overload or "default"

    @cached_property
    def _op(self) -> Any:
        return getattr(getattr(torch.ops.npu, self._model.name), self._overload)

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        """Reads the defaults, in order, from the installed schema, since they differ between releases."""
        return {argument.name: argument.default_value for argument in self._op._schema.arguments}

    @cached_property
    def _modelled(self) -> list[str]:
        return [name for name in inspect.signature(self._model.compute).parameters if name != "machine"]

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys &= _BACKENDS
        if not keys.has(_KEY.PrivateUse1):
            return self._op.redispatch(keys, *args, **kwargs)
        given = {**dict(zip(self._defaults, args, strict=False)), **kwargs}
        if reason := refusal(self._model.name, {**self._defaults, **given}, self._machine.card):
            raise SimulatorError(reason)
        device, arguments = self._host_arguments(given)
        if self._machine.chip not in self._model.chips:
            raise SimulatorError(f"{self._model.name}, which it has no model of on {self._machine.chip}")
        self._machine.runtime.model_follows(True)
        try:
            results = self._op.redispatch(keys, *args, **kwargs)
        finally:
            self._machine.runtime.model_follows(False)
        tensors = [results] if isinstance(results, Tensor) else results or ()
        views = [None if tensor is None else on_host(tensor) for tensor in tensors]
        self._machine.launch(device, self._task(views, arguments))
        return results

    def _task(self, views: list[Tensor | None], arguments: dict[str, Any]) -> Task:
        task = partial(self._fill, views, arguments)
        if (name := arguments.get("group_ep")) is None:
            return task
        if name not in self._machine.communicators:
            raise SimulatorError(f"{self._model.name} with {name!r}, which names no communicator")
        return self._machine.communicators[name].shared(task, is_op=True)

    def _host_arguments(self, given: dict[str, Any]) -> tuple[torch.device, dict[str, Any]]:
        name = self._model.name
        devices: dict[torch.device, str] = {}

        def convert(argument: str, value: Any) -> Any:
            if isinstance(value, list):
                return [convert(argument, item) for item in value]
            if isinstance(value, Tensor):
                devices.setdefault(value.device, argument)
                return on_host(value)
            return value

        for argument, value in given.items():
            if argument in self._modelled or argument in _OUT_ARGUMENTS:
                continue
            if isinstance(value, Tensor) or value != self._defaults[argument]:
                raise SimulatorError(f"{name} with the argument {argument}, which it has no model of")
        arguments = {key: convert(key, given.get(key, self._defaults.get(key))) for key in self._modelled}
        if len(devices) > 1:
            places = " and ".join(f"{argument} on {device}" for device, argument in devices.items())
            raise SimulatorError(f"{name} with {places}")
        return next(iter(devices)), arguments

    def _fill(self, views: list[Tensor | None], arguments: dict[str, Any]) -> None:
        name = self._model.name
        try:
            results = self._model.compute(self._machine, **arguments)
        except OutsideLimits as limit:
            raise SimulatorError(f"{name} on {self._machine.chip}: {limit}") from None
        self._machine.counts.add_op(name)
        # Results that a model leaves out are undefined on the device too.
        for view, values in zip(views, results, strict=False):
            if view is not None and values is not None:
                if view.shape != values.shape:
                    raise SimulatorError(f"{name}: torch_npu made a {view.shape} result, not {values.shape}")
                view.copy_(values)
