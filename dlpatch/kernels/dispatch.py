"""Chooses between a vendor's kernels, the Triton tier and the reference, once for each spec."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from dlpatch import env
from dlpatch.errors import ConfigurationError, VendorError, suggestion
from dlpatch.kernels import fallbacks
from dlpatch.kernels.contracts import CONTRACTS
from dlpatch.kernels.layouts import restore_layouts
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Op, Spec

if TYPE_CHECKING:
    from dlpatch.kernels.conformance.trial import Trial

__all__ = ["Dispatcher", "Switches", "op_names"]

OpT = TypeVar("OpT", bound=Op[Any])


def op_names(text: str, source: str) -> frozenset[str]:
    """Returns the ops in a comma-separated list, where `all` stands for every one."""
    names = {name.strip().lower() for name in text.split(",")} - {""}
    for name in sorted(names - {*CONTRACTS, "all"}):
        raise ConfigurationError(
            f"{source} names the unknown op {name!r}{suggestion(name, CONTRACTS)}. "
            f"Choose from all, {', '.join(CONTRACTS)}."
        )
    return frozenset(CONTRACTS if "all" in names else names)


@dataclass(frozen=True)
class Switches:
    """The settings for finding a wrong kernel. They act when a layer is built, and cost nothing when off."""

    #: Ops that run the reference.
    reference: frozenset[str] = frozenset()
    #: Where to save the inputs of the first kernel that differs from the reference. None: do not compare.
    compare: Path | None = None

    @classmethod
    def from_environment(cls) -> Switches:
        folder = env.COMPARE.text()
        names = op_names(env.REFERENCE.text() or "", env.REFERENCE.name)
        return cls(names, Path(folder).expanduser().absolute() if folder else None)


class Dispatcher:
    """Builds ops: the first kernel that supports a spec, the vendor's before Triton's, or the reference."""

    def __init__(
        self,
        vendor: str,
        kernels: Iterable[type[Op[Any]]],
        limits: Limits,
        switches: Switches | None = None,
        portable: Iterable[type[Op[Any]]] = (),
    ) -> None:
        self.vendor = vendor
        self.limits = limits
        #: The kernels of the Triton tier, if the vendor uses it.
        self.portable = tuple(portable)
        self._kernels = [*kernels, *self.portable]
        self._switches = switches or Switches()
        self._built: dict[tuple[str, Spec], Op[Any]] = {}
        #: With one, each kernel is tried before a layer gets it.
        self.trial: Trial | None = None
        #: Why a device has refused a kernel, by a name for the op and the spec that all ranks share.
        self.refusals: dict[str, str] = {}
        self._in_use: list[Op[Any]] = []
        for kernel in self._kernels:
            if not (isinstance(kernel, type) and issubclass(kernel, tuple(CONTRACTS.values()))):
                raise VendorError(
                    f"Vendor {vendor} lists {kernel!r} as a kernel, but it is not a subclass of a contract "
                    "in dlpatch.kernels.contracts. List classes, not instances or functions."
                )

    def offers(self, contract: type[Op[Any]]) -> list[type[Op[Any]]]:
        return [kernel for kernel in self._kernels if issubclass(kernel, contract)]

    def choose(self, contract: type[Op[Any]], spec: Spec) -> tuple[type[Op[Any]], str | None]:
        """Returns the class that serves `spec`, and the reason if that is the reference."""
        if contract.name in self._switches.reference:
            return contract, "DLPATCH_REFERENCE names it"
        reasons = []
        for kernel in self.offers(contract):
            reason = kernel.unsupported(spec)
            if reason is None:
                return kernel, None
            reasons.append(reason)
        return contract, "; ".join(dict.fromkeys(reasons)) or f"vendor {self.vendor} has no kernel for it"

    def build(self, contract: type[OpT], spec: Spec) -> OpT:
        key = contract.name, spec
        if key not in self._built:
            self._built[key] = self._build(contract, spec)
        return cast(OpT, self._built[key])

    def adopt(self, refusals: Mapping[str, str], rank: int) -> None:
        """Falls back wherever that rank has, because ranks must come to the same numbers, as in routing.

        Raises `VendorError` if weights are packed for such a kernel already.
        """
        for name, reason in refusals.items():
            self.refusals.setdefault(name, f"on rank {rank}, {reason}")
        for op in [op for op in self._in_use if _shared_name(op.name, op.spec) in refusals]:
            contract, spec, reason = (
                CONTRACTS[op.name],
                op.spec,
                self.refusals[_shared_name(op.name, op.spec)],
            )
            if getattr(type(op), "prepare", None) is not getattr(contract, "prepare", None):
                raise VendorError(
                    f"This rank has packed its weights for the {op.name} kernel, but {reason}. The devices "
                    f"or their software differ. Make them alike, or set DLPATCH_REFERENCE={op.name}."
                )
            # The reference cannot read a weight that the kernel has rearranged.
            restore_layouts()
            # Layers hold this object, so it becomes the reference itself.
            self._in_use.remove(op)
            op.__class__, op.__dict__ = contract, vars(contract(spec, self.limits))
            fallbacks.record(op.name, reason)

    def _refusal(self, kernel: type[Op[Any]], spec: Spec) -> str | None:
        name = _shared_name(kernel.name, spec)
        if name not in self.refusals and self.trial and (reason := self.trial.refusal(kernel, spec)):
            self.refusals[name] = reason
        return self.refusals.get(name)

    def _build(self, contract: type[Op[Any]], spec: Spec) -> Op[Any]:
        chosen, reason = self.choose(contract, spec)
        if reason is None and (reason := self._refusal(chosen, spec)):
            chosen = contract
        op = chosen(spec, self.limits)
        if reason is not None:
            # Warn only if the vendor has a kernel for the op, and it cannot serve this spec.
            fallbacks.record(
                contract.name, reason, logging.WARNING if self.offers(contract) else logging.INFO
            )
            return op
        if chosen in self.portable and (own := self.offers(contract)[0]) is not chosen:
            fallbacks.record_triton(contract.name, str(own.unsupported(spec)))
        self._in_use.append(op)
        if self._switches.compare is not None:
            from dlpatch.kernels.conformance.live import ComparedKernel

            return cast(Op[Any], ComparedKernel(op, self._switches.compare))
        return op


def _shared_name(op: str, spec: Spec) -> str:
    return f"{op} {spec.on_any_rank()}"
