"""Contexts with chosen limits, for testing an adapter's logic without an engine."""

from dlpatch.engines.shared.context import Context
from dlpatch.vendors import registry
from dlpatch.vendors.device import Device
from dlpatch.vendors.interface import Vendor


class Card(Device):
    """One of two accelerators that only report their memory."""

    def __init__(self, total_bytes):
        self.type = "xpu"
        self.total_bytes = total_bytes

    def count(self):
        return 2

    def memory(self):
        return self.total_bytes, self.total_bytes


class CardVendor(Vendor):
    """A vendor without kernels, so every op runs the reference."""

    name = "card"
    device_type = "xpu"

    def __init__(self, total_bytes=64 << 30):
        self.total_bytes = total_bytes

    def detect(self):
        return False

    def device(self):
        return Card(self.total_bytes)


def card_context(total_bytes=64 << 30, limits=None):
    return Context(CardVendor(total_bytes), limits)


def cpu_context(limits=None):
    return Context(registry.load("cpu"), limits)
