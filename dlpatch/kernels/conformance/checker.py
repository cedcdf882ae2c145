"""Runs a vendor's kernels on its device, and the reference on the host."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels import fallbacks
from dlpatch.kernels.conformance.call import Call, difference
from dlpatch.kernels.dispatch import Dispatcher

__all__ = ["Checker", "Result"]


@dataclass
class Result:
    """The outcome of one op in one dtype. Its fields are keys of `dlpatch verify --json`."""

    op: str
    dtype: str
    tolerance: float = 0.0
    worst_error: float = 0.0
    cases: int = 0
    #: Cases that a kernel served. The others ran the reference on the device.
    kernel_cases: int = 0
    fallbacks: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    #: For the first case, both on the device.
    kernel_seconds: float | None = None
    reference_seconds: float | None = None
    #: Those of `kernel_cases` that the Triton tier served.
    triton_cases: int = 0

    def add_case(self, case: str, error: float, problem: str) -> None:
        self.cases += 1
        self.worst_error = max(self.worst_error, error)
        if error > self.tolerance:
            self.failures.append(f"{case}: {problem or f'error {error:.2g}'}")

    def add_fallbacks(self, reasons: Iterable[str]) -> None:
        """Notes why the last case ran the reference. Without a reason, it counts for the kernel."""
        reasons = list(reasons)
        if not reasons:
            self.kernel_cases += 1
        self.fallbacks = list(dict.fromkeys(self.fallbacks + reasons))


@dataclass(frozen=True)
class Checker:
    """Compares the kernels that `dispatcher` chooses with the reference."""

    dispatcher: Dispatcher
    device: torch.device
    synchronize: Callable[[], None]

    @torch.inference_mode()
    def check(self, calls: Iterable[Call], timed: bool = False) -> Result:
        """Runs calls of one op and dtype. A kernel that raises fails its case, and the rest still run."""
        result = None
        for call in calls:
            dtype = str(call.spec.dtype).removeprefix("torch.")
            result = result or Result(call.contract.name, dtype, call.tolerance)
            chosen, reason = self.dispatcher.choose(call.contract, call.spec)
            with fallbacks.diverted() as reasons:
                try:
                    outcome = self._compare(call, chosen(call.spec, self.dispatcher.limits))
                except Exception as error:
                    outcome = math.inf, f"{type(error).__name__}: {error}"
            result.add_case(f"{call.label}, {call.spec}", *outcome)
            result.add_fallbacks([reason] if reason else reasons)
            result.triton_cases += chosen in self.dispatcher.portable and not reasons
            if timed and result.cases == result.kernel_cases == 1 and not result.failures:
                result.kernel_seconds = self._time(call, chosen)
                result.reference_seconds = self._time(call, call.contract)
        assert result is not None
        return result

    def _reference_results(self, call: Call) -> list[Tensor]:
        return call.to("cpu").run(call.contract(call.spec, self.dispatcher.limits))

    def _compare(self, call: Call, op: Any) -> tuple[float, str]:
        placed = call.to(self.device)
        actual = placed.run(op)
        self.synchronize()
        for name, value in placed.read_only_arguments():
            if difference([value], [call.arguments[name]])[0]:
                return math.inf, f"overwrote its argument {name}"
        if any(value.device.type != self.device.type for value in actual):
            return math.inf, f"returned a tensor that is not on {self.device.type}"
        return difference(actual, self._reference_results(call))

    def _time(self, call: Call, op_class: Any) -> float:
        op = op_class(call.spec, self.dispatcher.limits)
        arguments = call.to(self.device).prepared(op)
        best = math.inf
        for _ in range(4):
            self.synchronize()
            start = time.perf_counter()
            op(*arguments)
            self.synchronize()
            best = min(best, time.perf_counter() - start)
        return best
