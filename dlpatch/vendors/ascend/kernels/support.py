"""Checks of a spec against the limits of this card."""

from __future__ import annotations

from dlpatch.kernels.op import Spec
from dlpatch.vendors.ascend.attention_limits import AttentionLimits, attention_limits
from dlpatch.vendors.ascend.chips import Release, release_of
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


def first_violation(*rules: tuple[bool, str]) -> str | None:
    """Returns the reason of the first rule that does not hold."""
    return next((reason for holds, reason in rules if not holds), None)


def unsupported(spec: Spec, op: str, *rules: tuple[bool, str]) -> str | None:
    """Returns why `op` cannot serve `spec` on this chip. Each rule's text says what the op takes."""
    dtype = str(spec.dtype).removeprefix("torch.")
    return first_violation(
        (op in limits().ops | attention_bounds().ops, f"{op} is not used on {chip().name}"),
        (dtype in chip().limits.dtypes, f"{op} is not used in {dtype} on {chip().name}"),
        *((holds, f"{op} takes {text}") for holds, text in rules),
    )
