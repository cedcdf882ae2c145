"""The context of this process's vendor.

Only the edges of an adapter ask for it: its patches, and the classes that the engine creates by name.
They hand it to everything else.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from dlpatch.api import current_vendor
from dlpatch.engines.shared.context import Context
from dlpatch.errors import VendorError
from dlpatch.vendors import journal
from dlpatch.vendors.interface import Vendor

if TYPE_CHECKING:
    from dlpatch.kernels.dispatch import Dispatcher

__all__ = ["context"]


def context() -> Context:
    """Returns the context of this process. Raises `VendorError` if the device is left to the engine."""
    vendor = current_vendor()
    if vendor is None:
        raise VendorError("The device is left to the engine. Set DLPATCH_VENDOR to use dlpatch's kernels.")
    return _context_of(vendor)


class _JournalledContext(Context):
    """Writes its fallbacks to the journal, because `dlpatch status` runs in another process."""

    def _new_dispatcher(self) -> Dispatcher:
        dispatcher = super()._new_dispatcher()
        journal.start(self.vendor.name)
        return dispatcher


@cache
def _context_of(vendor: Vendor) -> Context:
    return _JournalledContext(vendor)
