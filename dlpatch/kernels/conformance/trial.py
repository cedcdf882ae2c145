"""Tries a kernel at a layer's own shapes before the layer gets it, because the device has the last word."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dlpatch.base.cache_dir import cache_folder, digest, load_entry, save_entry, stamp
from dlpatch.env import logger
from dlpatch.errors import VendorError
from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.call import Call, copy_to, difference
from dlpatch.kernels.contracts import CONTRACTS
from dlpatch.kernels.graph import capture_refusals
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Op, Spec

__all__ = ["Trial"]

# A false alarm stops a start, so the trial allows more than `verify` does. Some devices multiply float32 with
# the precision of float16.
_MARGIN = 4
_LEAST_TOLERANCE = 4e-3


class _Refused(Exception):
    """The kernel raised, at its launch or at the next wait for the device."""


class _Wrong(Exception):
    """The kernel's result is not the reference's."""


@dataclass(frozen=True)
class Trial:
    """Runs a contract's `trial` calls on the device and on the host, and remembers what came of them."""

    device: Callable[[], torch.device]
    synchronize: Callable[[], None]
    limits: Limits
    #: Stands for all that a verdict depends on beside the kernel and its spec, such as chip and versions.
    setting: str
    uses_cache: bool = True
    #: Otherwise a wrong kernel is only a warning, so that other tools can look for its fault.
    stops: bool = True

    def refusal(self, kernel: type[Op[Any]], spec: Spec) -> str | None:
        """Returns why the device refuses the kernel, if it does. Raises `VendorError` if it is wrong."""
        name = digest(kernel.__module__, kernel.__qualname__, _stamp_of(kernel), spec, self.limits)
        path = cache_folder("trials", self.setting, f"{kernel.name}-{name}")
        if self.uses_cache and (known := load_entry(path)) is not None:
            return (
                known["refusal"] and f"{known['refusal']} (at an earlier start; DLPATCH_TRIAL=again retries)"
            )
        # An error of earlier work must not be taken for this kernel's.
        self.synchronize()
        refusal = None
        try:
            self.run(kernel, spec)
        except _Refused as refused:
            refusal = f"the device refuses its kernel for {spec}: {refused}"
        except _Wrong as wrong:
            self._report(kernel, spec, str(wrong))
            return None
        except (MemoryError, RuntimeError) as error:
            # The trial's own work has failed, so nothing is known about the kernel.
            logger.warning("The %s kernel runs untried: %s", kernel.name, fallbacks.one_line(error))
            return None
        save_entry(path, {"refusal": refusal})
        if refusal:
            self._require_device(kernel, refusal)
        return refusal

    def run(self, kernel: type[Op[Any]], spec: Spec) -> None:
        """Makes the calls. Nothing in it draws from torch's own generators."""
        contract = CONTRACTS[kernel.name]
        with _apart_from_the_engine():
            for tried, arguments, label in contract.trial(Inputs(spec.dtype, self.limits), spec):
                if tried != spec and kernel.unsupported(tried):
                    continue
                call, reference = Call(contract, tried, arguments, label), contract(tried, self.limits)
                result, caches = self._on_device(kernel, call.to(self.device()))
                expected = call.run(reference)
                try:
                    error, problem = difference(reference.comparable(result, arguments) + caches, expected)
                except Exception as malformed:
                    error, problem = math.inf, fallbacks.one_line(malformed)
                tolerance = call.tolerance and max(_MARGIN * call.tolerance, _LEAST_TOLERANCE)
                if error > tolerance:
                    raise _Wrong(f"{label}: {problem or f'error {error:.2g}, tolerance {tolerance:.2g}'}")

    def _on_device(self, kernel: type[Op[Any]], call: Call) -> tuple[Any, list[Tensor]]:
        """Returns the kernel's result and caches, on the host."""
        try:
            op: Any = kernel(call.spec, self.limits)
            result = op(*call.prepared(op))
            self.synchronize()
            return copy_to(result, "cpu"), [call.arguments[name].cpu() for name in op.caches]
        except Exception as error:
            # Work that was launched before the error may fail as well.
            with suppress(Exception):
                self.synchronize()
            if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
                raise MemoryError(error) from error
            raise _Refused(fallbacks.one_line(error)) from error

    def _require_device(self, kernel: type[Op[Any]], refusal: str) -> None:
        try:
            torch.ones(1, device=self.device()).add_(1).cpu()
        except Exception as error:
            raise VendorError(
                f"The trial of the {kernel.name} kernel has left the device unusable: {refusal}. "
                f"Start again with DLPATCH_REFERENCE={kernel.name}, and report this."
            ) from error

    def _report(self, kernel: type[Op[Any]], spec: Spec, problem: str) -> None:
        message = (
            f"The {kernel.name} kernel gives wrong results on this device for {spec} ({problem}). "
            f"To start without it, set DLPATCH_REFERENCE={kernel.name}. "
            f"Please report it, with the output of: dlpatch verify --json --op {kernel.name}"
        )
        if self.stops:
            raise VendorError(message) from None
        logger.warning("%s", message)


def _stamp_of(kernel: type[Op[Any]]) -> object:
    return stamp(getattr(sys.modules.get(kernel.__module__), "__file__", None) or "")


@contextmanager
def _apart_from_the_engine() -> Iterator[None]:
    """Engines build layers under a default device and dtype of their own, and inside steps."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.no_grad(), fallbacks.diverted(), capture_refusals():
            yield
    finally:
        torch.set_default_dtype(dtype)
