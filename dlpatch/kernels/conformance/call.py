"""One call of an op, as data that can be moved, run and compared."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dlpatch.kernels.batch import Batch
from dlpatch.kernels.inputs import Inputs
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Op, Spec

__all__ = ["Call", "cases", "copy_to", "difference", "span"]


def span(tensor: Tensor) -> Tensor:
    """Returns the memory from a tensor's first value to its last, so that a copy can keep its strides."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def copy_to(value: Any, device: torch.device | str) -> Any:
    """Copies an argument and keeps its strides, since those are what kernels most often get wrong."""
    if isinstance(value, Tensor):
        if value.is_contiguous():
            return value.detach().to(device, copy=True)
        return span(value.detach()).to(device, copy=True).as_strided(value.shape, value.stride())
    if isinstance(value, Batch):
        return value.map_tensors(lambda tensor: copy_to(tensor, device))
    return tuple(copy_to(part, device) for part in value) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Call:
    """An op with its spec and arguments."""

    contract: type[Op[Any]]
    spec: Spec
    #: By name. Those in `Op.packs` hold the arguments of `prepare`.
    arguments: dict[str, Any]
    label: str = ""

    @property
    def tolerance(self) -> float:
        return self.contract.tolerance(self.spec.dtype)

    def to(self, device: torch.device | str) -> Call:
        return replace(self, arguments={key: copy_to(value, device) for key, value in self.arguments.items()})

    def prepared(self, op: Op[Any]) -> list[Any]:
        """Returns the positional arguments for `op`."""
        arguments = dict(self.arguments)
        for name in self.contract.packs:
            arguments[name] = op.prepare(*arguments[name])  # type: ignore[attr-defined]
        return list(arguments.values())

    def run(self, op: Any) -> list[Tensor]:
        """Runs `op`, and returns its results, then the caches as it left them."""
        results: list[Tensor] = op.comparable(op(*self.prepared(op)), self.arguments)
        return results + [self.arguments[name] for name in op.caches]

    def read_only_arguments(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the arguments that a kernel must leave as they are."""
        for name, value in self.arguments.items():
            if isinstance(value, Tensor) and name not in self.contract.overwrites + self.contract.caches:
                yield name, value


def cases(contract: type[Op[Any]], dtype: torch.dtype, limits: Limits) -> Iterator[Call]:
    """Yields the contract's conformance cases, on the host and the same each time."""
    for spec, arguments, label in contract.cases(Inputs(dtype, limits)):
        yield Call(contract, spec, arguments, label)


def difference(actual: list[Tensor], expected: list[Tensor]) -> tuple[float, str]:
    """Returns the worst error as a share of the largest expected value, and any fault other than values."""
    if len(actual) != len(expected):
        return math.inf, f"returned {len(actual)} tensors instead of {len(expected)}"
    worst = 0.0
    for got, wanted in zip(actual, expected, strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return (
                math.inf,
                f"returned {got.dtype} {list(got.shape)}, not {wanted.dtype} {list(wanted.shape)}",
            )
        got, wanted = got.cpu().double(), wanted.cpu().double()
        differs = (got != wanted) & ~(got.isnan() & wanted.isnan())
        if not differs.any():
            continue
        errors = (got - wanted)[differs].abs()
        if not errors.isfinite().all():
            return math.inf, "NaN or infinity where the reference has none, or the reverse"
        scale = wanted.nan_to_num(0, 0, 0).abs().max().item()
        worst = max(worst, errors.max().item() / (scale or 1))
    return worst, ""
