"""The errors of the Ascend vendor and of its simulator."""

from __future__ import annotations

from dlpatch.errors import DlpatchError, VendorError


class AscendSetupError(VendorError):
    """The device, or its simulator, cannot work as it is installed or configured."""


class SimulatorRefusal(DlpatchError):
    """A device would fail here, or the simulator cannot tell what it would do."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return f"the Ascend simulator refuses: {self.what}"
