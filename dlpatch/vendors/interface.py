"""What a vendor supplies. Provisional. Importing a vendor's module must not import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from dlpatch.errors import VendorError
from dlpatch.kernels.limits import Limits
from dlpatch.vendors.traits import Capabilities, Requirements

if TYPE_CHECKING:
    from dlpatch.kernels.op import Op
    from dlpatch.vendors.device import Device

__all__ = ["Vendor"]


class Vendor(ABC):
    """A kind of device. The entry-point group `dlpatch.vendors` names an instance."""

    name: ClassVar[str]
    #: torch's name for the device.
    device_type: ClassVar[str]
    #: Distributions that the kernels call. `verify` records their versions.
    libraries: ClassVar[tuple[str, ...]] = ()
    #: The backend of torch.distributed.
    collective_backend: ClassVar[str] = "gloo"
    #: The Ray resource that counts devices. None: a worker needs only CPUs.
    ray_resource: ClassVar[str | None] = None
    #: The variable that selects devices.
    visible_devices_variable: ClassVar[str | None] = None
    #: Modules that declare this vendor's packs, by engine.
    workarounds: ClassVar[Mapping[str, str]] = {}
    #: Import names of other layers that drive this device, by engine. Detection leaves the device to them.
    rivals: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    #: Chips that `simulate` takes, the default first. Empty: there is no simulator.
    simulated_chips: ClassVar[tuple[str, ...]] = ()
    #: What `dlpatch install` adds for this vendor.
    requirements: ClassVar[Requirements] = Requirements()
    #: The Triton tier serves the device only with DLPATCH_TRITON=on, whatever `capabilities` says.
    triton_on_request: ClassVar[bool] = False

    @abstractmethod
    def detect(self) -> bool:
        """Says whether this machine has the device, without importing torch.

        Raises a `DlpatchError` that says how to fix it if the device is there but cannot work.
        """

    def check(self) -> None:  # noqa: B027 - optional
        """Raises a `DlpatchError` if a library is missing or too old. It runs before torch loads."""

    def facts(self) -> Mapping[str, str]:
        """Returns facts that are not package versions, such as the chip, for `requires` and `status`."""
        return {}

    def caveats(self) -> Iterable[str]:
        """Returns what a user must know before trusting this vendor, for the start-up line and `status`."""
        return ()

    def variables(self, environment: Mapping[str, str]) -> Mapping[str, str | None]:
        """Returns defaults for the variables of the vendor's libraries, given those that the user has set.

        They hold in every rank while an adapter drives the device. A user's own value wins, and reaches every
        rank too. None: the variable has no default.
        """
        return {}

    def release_host(self) -> None:  # noqa: B027 - optional
        """Undoes what `Device.bind` did to this process, such as its choice of cores. `revert` calls it."""

    def capabilities(self) -> Capabilities:
        """Returns what the device has.

        By default that is no Triton, streams and pinned memory unless it is the host, and graphs if the
        limits say so.
        """
        is_card = self.device_type != "cpu"
        return Capabilities(streams=is_card, pinned_memory=is_card, graphs=self.limits().captures_graphs)

    def limits(self) -> Limits:
        """Returns what the device and its kernels can take."""
        return Limits()

    @abstractmethod
    def device(self) -> Device:
        """Loads torch and the vendor's libraries. It is called once in each process."""

    def kernels(self) -> Iterable[type[Op[Any]]]:
        """Returns subclasses of the op contracts. For each spec, the first that supports it is used."""
        return ()

    def simulate(self, chip: str) -> Mapping[str, str]:
        """Prepares the simulator, and returns the variables that make a new process run on it."""
        raise NotImplementedError(f"The vendor {self.name} has no simulator.")

    def simulate_toolkit(self, version: str) -> Mapping[str, str]:
        """Returns more variables, which make the simulator stand for that version of the toolkit."""
        raise VendorError(f"The simulator of {self.name} has no versions to choose from, so drop --cann.")
