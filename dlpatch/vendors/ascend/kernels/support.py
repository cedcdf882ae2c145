"""Checks of a spec against the chip and an op's documented limits."""

from __future__ import annotations

from dlpatch.kernels.op import Spec
from dlpatch.vendors.ascend.installation import chip

__all__ = ["first_violation", "unsupported"]


def first_violation(*rules: tuple[bool, str]) -> str | None:
    """Returns the reason of the first rule that does not hold."""
    return next((reason for holds, reason in rules if not holds), None)


def unsupported(spec: Spec, op: str, *rules: tuple[bool, str]) -> str | None:
    """Returns why `op` cannot serve `spec` on this chip. Each rule's text says what the op takes."""
    dtype = str(spec.dtype).removeprefix("torch.")
    return first_violation(
        (op in chip().ops, f"{op} is not documented for {chip().name}"),
        (dtype in chip().limits.dtypes, f"{op} is not used in {dtype} on {chip().name}"),
        *((holds, f"{op} takes {text}") for holds, text in rules),
    )
