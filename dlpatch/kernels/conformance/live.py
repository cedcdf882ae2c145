"""DLPATCH_COMPARE: runs each kernel beside the reference, and reports the first that differs from it."""

from __future__ import annotations

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from dlpatch.env import logger
from dlpatch.errors import ConfigurationError
from dlpatch.kernels.conformance import saved
from dlpatch.kernels.conformance.call import Call, copy_to, difference
from dlpatch.kernels.contracts import CONTRACTS
from dlpatch.kernels.graph import refuse_capture
from dlpatch.kernels.op import Op

__all__ = ["ComparedKernel"]


class ComparedKernel:
    """Wraps a kernel and compares each call with the reference. It returns the kernel's own results."""

    #: Errors spread, so only a process's first is worth reporting.
    reported: ClassVar[bool] = False

    def __init__(self, kernel: Op[Any], folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigurationError(
                f"DLPATCH_COMPARE names {folder}, which cannot be made ({error}). Name a writable folder."
            ) from None
        self._kernel: Any = kernel
        self._reference: Any = CONTRACTS[kernel.name](kernel.spec, kernel.limits)
        self._signature = inspect.signature(cast(Any, self._reference))
        self._folder = folder
        self._num_weights = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def prepare(self, *weights: Tensor) -> tuple[Tensor, ...]:
        """Returns the checkpoint's tensors, which the reference needs, followed by the kernel's own."""
        self._num_weights = len(weights)
        return *(part.clone() for part in weights), *self._kernel.prepare(*weights)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_capture("DLPATCH_COMPARE checks every call")
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments, kept = dict(bound.arguments), dict(bound.arguments)
        for name in self._kernel.packs:
            packed = tuple(arguments[name])
            kept[name], arguments[name] = packed[: self._num_weights], packed[self._num_weights :]
        if ComparedKernel.reported:
            return self._kernel(*arguments.values())

        caches = {name: arguments[name] for name in self._kernel.caches}
        if caches:
            # Only the part of the state that this step uses is copied.
            first = next(iter(caches.values()))
            rows, kept["batch"] = self._reference.state_kind.compact(first, arguments["batch"])
            kept |= {name: cache[rows] for name, cache in caches.items()}
        kept |= {name: copy_to(kept[name], kept[name].device) for name in self._kernel.overwrites}
        call = Call(type(self._reference), self._kernel.spec, kept)

        result = self._kernel(*arguments.values())
        actual = self._kernel.comparable(result, kept) + [cache[rows] for cache in caches.values()]
        scratch = replace(call, arguments=kept | {name: kept[name].clone() for name in caches})
        error, problem = difference(actual, scratch.run(self._reference))
        if error > call.tolerance:
            self._report(call, problem or f"error {error:.2g}, tolerance {call.tolerance:.2g}")
        return result

    def _report(self, call: Call, problem: str) -> None:
        ComparedKernel.reported = True
        layer = _calling_layer()
        path = self._folder / f"{call.contract.name}-{os.getpid()}.safetensors"
        saved.save(replace(call, label=layer), self._kernel.limits.cache_layout, path)
        logger.error(
            "The %s kernel's output differs from the reference in %s (%s). "
            "Repeat the call with: dlpatch verify --replay %s",
            *(call.contract.name, layer, problem, path),
        )


def _calling_layer() -> str:
    """Returns the name that the model gives to the innermost module on the stack."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
            modules.append(owner)
        frame = frame.f_back
    for model in reversed(modules):
        names = {id(module): name for name, module in model.named_modules()}
        for module in modules:
            if names.get(id(module)):
                return str(names[id(module)])
    return type(modules[0]).__name__ if modules else "no module"
