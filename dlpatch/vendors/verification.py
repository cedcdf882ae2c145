"""What `dlpatch verify` runs on a vendor's device, and the record that it makes."""

from __future__ import annotations

import math
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from dlpatch.base.versions import installed_version
from dlpatch.kernels import transfer
from dlpatch.kernels.conformance import saved
from dlpatch.kernels.conformance.call import cases
from dlpatch.kernels.conformance.checker import Checker, Result
from dlpatch.kernels.conformance.graphs import check_graphs
from dlpatch.kernels.contracts import CONTRACTS
from dlpatch.kernels.dispatch import Switches, op_names
from dlpatch.vendors.dispatching import compiler_of, new_dispatcher
from dlpatch.vendors.interface import Vendor
from dlpatch.vendors.tiers import tiers_of

__all__ = ["Verification"]


class Verification:
    """Checks one vendor's kernels on its first device."""

    def __init__(self, vendor: Vendor) -> None:
        self._vendor = vendor
        if not vendor.capabilities().pinned_memory:
            transfer.without_pinning(vendor.device_type)
        self._device = vendor.device()
        self._device.bind(0)
        self._limits = vendor.limits()
        switches = Switches(reference=Switches.from_environment().reference)
        dispatcher = new_dispatcher(vendor, self._limits, switches)
        self._checker = Checker(dispatcher, self._device.torch_device, self._device.synchronize)

    def run(self, ops: str, timed: bool) -> list[Result]:
        """Checks the ops named, or all of them and graph replay, in each of the vendor's dtypes."""
        names = op_names(ops, "--op")
        dtypes = [getattr(torch, name) for name in self._limits.dtypes]
        results = [
            self._checker.check(cases(contract, dtype, self._limits), timed)
            for name, contract in CONTRACTS.items()
            if name in names or not names
            for dtype in dtypes
        ]
        if self._vendor.capabilities().graphs and not names:
            results += [check_graphs(self._checker, self._device.new_graph, dtype) for dtype in dtypes]
        return results

    def replay(self, path: Path) -> list[Result]:
        """Checks one call that DLPATCH_COMPARE saved."""
        return [self._checker.check([saved.load(path, self._limits.cache_layout)])]

    def record(self, results: list[Result]) -> dict[str, Any]:
        """Returns the data of `--json`. An error that is not a number (a crash, a wrong shape) is null."""
        return {
            "vendor": self._vendor.name,
            "device": self._device.name(),
            "facts": dict(self._vendor.facts()),
            "caveats": list(self._vendor.caveats()),
            "versions": {
                "dlpatch": installed_version("dlpatch") or "unknown",
                "python": platform.python_version(),
                **{name: installed_version(name) or "unknown" for name in ("torch", *self._vendor.libraries)},
                **({"triton": compiler} if (compiler := compiler_of(self._vendor)) else {}),
            },
            "tiers": str(tiers_of(self._vendor)),
            "machine": platform.machine(),
            "capabilities": asdict(self._vendor.capabilities()),
            "limits": asdict(self._limits),
            "results": [
                {**asdict(r), "worst_error": r.worst_error if math.isfinite(r.worst_error) else None}
                for r in results
            ],
            "passed": not any(result.failures for result in results),
        }
