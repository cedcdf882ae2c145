"""Lets SGLang time its forward passes for its metrics."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.shared import active


@pack.build(
    "sglang.srt.utils.device_timer:torch",
    versions=">=0.5.23",
    independent="It is the module `torch`.",
    reason="Its timer ends the scheduler on a device whose events keep no time, such as torch's for a CPU.",
    remove_when="The timer takes its events from the platform.",
)
def timed_events(original: ModuleType) -> object:
    from dlpatch.engines.shared.cuda import CudaView

    view = CudaView(active.context())
    return SimpleNamespace(get_device_module=lambda: view)
