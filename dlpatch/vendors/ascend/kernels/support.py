"""Checks of a spec against the limits of this card."""

from __future__ import annotations

import torch

from dlpatch.kernels.op import Spec
from dlpatch.vendors.ascend.attention_limits import AttentionLimits, attention_limits
from dlpatch.vendors.ascend.chips import RELEASES, Release, release_of
from dlpatch.vendors.ascend.installation import cann, chip
from dlpatch.vendors.ascend.op_limits import OpLimits, op_limits

__all__ = ["attention_bounds", "first_violation", "limits", "release", "unsupported"]


def release() -> Release:
    """Returns the release of CANN whose limits the kernels obey."""
    return release_of(cann().version)


def limits() -> OpLimits:
    return op_limits(chip(), release())


def attention_bounds() -> AttentionLimits:
    return attention_limits(chip(), release())


def _ops(cann: Release) -> frozenset[str]:
    return op_limits(chip(), cann).ops | attention_limits(chip(), cann).ops


def first_violation(*rules: tuple[bool, str]) -> str | None:
    """Returns the reason of the first rule that does not hold."""
    return next((reason for holds, reason in rules if not holds), None)


def unsupported(spec: Spec, op: str, *rules: tuple[bool, str]) -> str | None:
    """Returns why `op` cannot serve `spec` on this chip. Each rule's text says what the op takes."""
    dtype = str(spec.dtype).removeprefix("torch.")
    return first_violation(
        (op in _ops(RELEASES[-1]), f"{op} is not used on {chip().name}"),
        (op in _ops(release()), f"{op} needs a later CANN"),
        (hasattr(torch.ops.npu, op), f"{op} needs a later torch_npu"),
        (dtype in chip().limits.dtypes, f"{op} is not used in {dtype} on {chip().name}"),
        *((holds, f"{op} takes {text}") for holds, text in rules),
    )
