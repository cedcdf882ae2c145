"""The shape of an op model, and the checks that models share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = [
    "A2_A3",
    "EVERY_CHIP",
    "FLOATS",
    "HALVES",
    "Model",
    "OutsideLimits",
    "Results",
    "model",
    "require",
    "require_contiguous",
    "require_dtype",
    "require_indices",
]

#: The values of the op's results, in order. None, or nothing, leaves a result undefined.
Results = Sequence[Tensor | None]

A2_A3 = ("A2", "A3")
EVERY_CHIP = ("A2", "A3", "310P")
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class OutsideLimits(Exception):
    """The call is not one that the op's page allows."""


@dataclass(frozen=True)
class Model:
    """The simulation of one fused op."""

    name: str
    chips: tuple[str, ...]
    #: Takes the machine, then the op's arguments by name. Any other must keep its default.
    compute: Callable[..., Results]
    overloads: tuple[str, ...]


def model(
    chips: tuple[str, ...], overloads: tuple[str, ...] = ("",)
) -> Callable[[Callable[..., Results]], Model]:
    """Declares the function to be the model of the op of its name."""
    return lambda compute: Model(compute.__name__, chips, compute, overloads)


def require(holds: object, rule: str) -> None:
    if not holds:
        raise OutsideLimits(rule)


def require_dtype(chip: str, allowed: Sequence[torch.dtype], **tensors: Tensor | None) -> None:
    """Requires that the tensors share one of the allowed dtypes. 310P never has bfloat16."""
    allowed = [dtype for dtype in allowed if chip != "310P" or dtype is not torch.bfloat16]
    found = {name: tensor.dtype for name, tensor in tensors.items() if tensor is not None}
    if len(set(found.values())) > 1 or any(dtype not in allowed for dtype in found.values()):
        raise OutsideLimits(f"found {found}, which must all be one of {allowed}")


def require_contiguous(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        require(tensor is None or tensor.is_contiguous(), f"{name} must be contiguous")


def require_indices(indices: Tensor, size: int, name: str) -> None:
    require(
        not indices.numel() or 0 <= int(indices.min()) <= int(indices.max()) < size,
        f"{name} must be in [0, {size})",
    )
