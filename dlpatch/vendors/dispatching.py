"""Gives a vendor its dispatcher, with the Triton tier if it uses that."""

from __future__ import annotations

from typing import Any

from dlpatch.env import logger
from dlpatch.errors import VendorError
from dlpatch.kernels.dispatch import Dispatcher, Switches
from dlpatch.kernels.fallbacks import one_line
from dlpatch.kernels.limits import Limits
from dlpatch.kernels.op import Op
from dlpatch.vendors.interface import Vendor
from dlpatch.vendors.tiers import tiers_of

__all__ = ["compiler_of", "new_dispatcher"]


def new_dispatcher(vendor: Vendor, limits: Limits, switches: Switches) -> Dispatcher:
    """Call it after `Vendor.device`, which loads what the kernels import."""
    tiers = tiers_of(vendor)
    if tiers.misses_triton:
        logger.warning("Triton is not installed, so the ops that %s lacks run the reference.", vendor.name)
    return Dispatcher(vendor.name, vendor.kernels(), limits, switches, _tier() if tiers.has_triton else ())


def _tier() -> tuple[type[Op[Any]], ...]:
    try:
        from dlpatch.kernels.portable.tier import KERNELS
    except Exception as error:
        raise VendorError(
            f"The Triton kernels cannot be loaded: {one_line(error)}. Install the Triton that belongs to "
            "this device's torch, or set DLPATCH_TRITON=off."
        ) from error
    return KERNELS


def compiler_of(vendor: Vendor) -> str | None:
    """Names the Triton of a vendor that uses the tier. Makers ship it under names of their own."""
    if not tiers_of(vendor).has_triton:
        return None
    from dlpatch.kernels.portable.base import COMPILER

    return COMPILER
