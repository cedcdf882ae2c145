"""The device. It overrides only what differs from a torch module that mirrors `torch.cuda`."""

from dlpatch.vendors.device import Device

MEMORY = 2 << 30


class AcmeDevice(Device):
    def name(self) -> str:
        return "Acme 1"

    def memory(self) -> tuple[int, int]:
        return MEMORY, MEMORY

    def default_cache_bytes(self) -> int:
        return MEMORY // 4
