"""Sends vLLM's calls of `torch.accelerator` to the vendor's device."""

from __future__ import annotations

from dlpatch.engines.shared import active
from dlpatch.engines.vllm.pack import pack


@pack.replace(
    "torch.accelerator:empty_cache",
    requires={"torch": ">=2.9"},
    reason="vLLM's loader and shutdown call it on any platform, and it raises without an accelerator.",
    remove_when="vLLM asks the platform.",
)
def empty_device_cache() -> None:
    active.context().device.empty_cache()


@pack.replace(
    "torch.accelerator:empty_host_cache",
    requires={"torch": ">=2.12"},
    reason="vLLM's shutdown calls it on every platform, and it raises where torch has no accelerator.",
    remove_when="vLLM asks the platform.",
)
def empty_pinned_cache() -> None:
    """Does nothing, because the platform pins no memory."""
