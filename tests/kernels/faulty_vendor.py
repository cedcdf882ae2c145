"""A vendor on the host whose linear kernel drops the bias."""

from dlpatch.kernels.limits import Limits
from dlpatch.vendors.interface import Vendor


class Faulty(Vendor):
    name = "faulty"
    device_type = "cpu"

    def detect(self):
        return False

    def limits(self):
        return Limits(dtypes=("float32",))

    def device(self):
        from dlpatch.vendors.cpu import vendor as cpu

        print("a banner of the vendor's library")
        return cpu.device()

    def kernels(self):
        from tests.kernels.planted import DropsBias

        return [DropsBias]


vendor = Faulty()


def install(folder):
    """Makes the vendor known to every Python that has `folder` and the checkout on its path."""
    metadata = folder / "faulty-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[dlpatch.vendors]\nfaulty = {__name__}:vendor\n")
