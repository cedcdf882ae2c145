"""The context of this process's vendor.

Only the edges of an adapter ask for it: its patches, and the classes that the engine creates by name.
They hand it to everything else.
"""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from dlpatch import env
from dlpatch.api import current_vendor
from dlpatch.engines.shared.context import Context
from dlpatch.errors import ConfigurationError, VendorError
from dlpatch.vendors import journal
from dlpatch.vendors.interface import Vendor

if TYPE_CHECKING:
    from dlpatch.kernels.conformance.trial import Trial
    from dlpatch.kernels.dispatch import Dispatcher

__all__ = ["context"]


def context() -> Context:
    """Returns the context of this process. Raises `VendorError` if the device is left to the engine."""
    vendor = current_vendor()
    if vendor is None:
        raise VendorError("The device is left to the engine. Set DLPATCH_VENDOR to use dlpatch's kernels.")
    return _context_of(vendor)


class _EngineContext(Context):
    """Tries its kernels, and writes its fallbacks to the journal for `dlpatch status` in another process."""

    def _new_dispatcher(self) -> Dispatcher:
        dispatcher = super()._new_dispatcher()
        dispatcher.trial = self._new_trial()
        journal.start(self.vendor.name)
        return dispatcher

    def _new_trial(self) -> Trial | None:
        from dlpatch.kernels.conformance.trial import Trial
        from dlpatch.vendors.setting import setting_of

        mode, device = env.TRIAL.value() or "on", self.device
        if mode not in ("on", "again", "warn", "off"):
            raise ConfigurationError(f"DLPATCH_TRIAL is {mode!r}. Set it to on, again, warn or off.")
        if mode == "off":
            return None
        return Trial(
            lambda: device.torch_device,
            device.synchronize,
            self.limits,
            setting_of(self.vendor, device.name()),
            uses_cache=mode != "again",
            # DLPATCH_COMPARE is there to find a wrong kernel's layer, so the model must get to run.
            stops=mode != "warn" and not env.COMPARE.text(),
        )


@cache
def _context_of(vendor: Vendor) -> Context:
    return _EngineContext(vendor)
