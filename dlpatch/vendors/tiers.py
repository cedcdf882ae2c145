"""Decides whether a vendor uses the Triton tier. It imports neither torch nor Triton."""

from __future__ import annotations

from dataclasses import dataclass

from dlpatch import env
from dlpatch.base.modules import locate
from dlpatch.errors import ConfigurationError, VendorError
from dlpatch.vendors.interface import Vendor

__all__ = ["Tiers", "tiers_of"]

_ON, _OFF = ("on", "1", "true", "yes"), ("off", "0", "false", "no")


@dataclass(frozen=True)
class Tiers:
    """The kinds of kernel from which a vendor's ops are chosen. Printing it lists them."""

    has_own: bool
    has_triton: bool
    #: Why a vendor that could use the Triton tier does not.
    why_not: str = ""
    #: It would, if Triton were installed.
    misses_triton: bool = False

    def __str__(self) -> str:
        kinds = [*["the vendor's"] * self.has_own, *["Triton's"] * self.has_triton, "the reference"]
        return ", then ".join(kinds) + (f" (no Triton tier: {self.why_not})" if self.why_not else "")


def tiers_of(vendor: Vendor) -> Tiers:
    """Raises a `DlpatchError` if DLPATCH_TRITON has a bad value, or asks for what cannot be had."""
    wish, has_own = env.TRITON.value(), type(vendor).kernels is not Vendor.kernels
    if wish not in (None, *_ON, *_OFF):
        raise ConfigurationError(f"DLPATCH_TRITON is {wish!r}. Set it to on or off.")
    if not (vendor.triton_on_request or vendor.capabilities().triton):
        if wish in _ON:
            raise VendorError(f"DLPATCH_TRITON is on, but the vendor {vendor.name} has no Triton. Unset it.")
        return Tiers(has_own, False)
    if wish in _OFF:
        return Tiers(has_own, False, "DLPATCH_TRITON is off")
    if vendor.triton_on_request and wish is None:
        return Tiers(has_own, False, "DLPATCH_TRITON=on asks for it")
    if locate("triton") is not None:
        return Tiers(has_own, True)
    if wish in _ON:
        raise VendorError(
            "DLPATCH_TRITON is on, but Triton is not installed. "
            "Install the Triton that belongs to this device's torch."
        )
    return Tiers(has_own, False, "Triton is not installed", misses_triton=True)
