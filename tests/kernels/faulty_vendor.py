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
