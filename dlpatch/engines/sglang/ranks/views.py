"""What `torch` means in the modules of SGLang that balance experts."""

from __future__ import annotations

from typing import Any

from dlpatch.engines.shared.context import Context
from dlpatch.engines.shared.cuda import CudaView, TorchView

__all__ = ["BalancingView"]


class _Device(CudaView):
    def is_current_stream_capturing(self) -> bool:
        # A graph must count the load, even if it is captured before anyone asks for a record.
        return True


class BalancingView(TorchView):
    """Gives the vendor's device where SGLang asks torch for whichever accelerator it sees."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._device = _Device(context)

    def get_device_module(self, device: object = None) -> Any:
        return self._device
