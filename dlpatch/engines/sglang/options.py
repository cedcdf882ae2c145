"""The server options that the adapter chooses."""

from __future__ import annotations

from typing import Any

from dlpatch.engines.shared import active

#: The name of the attention backend and of the op dispatch key.
BACKEND = "dlpatch"

_PAGE_SIZE = 16
# SGLang's defaults are for large cards: it holds back several GB for activations, and its request table
# takes four bytes a token of context for each of 2,048 requests or more.
_LARGE_DEVICE_BYTES = 16 << 30
_MODEST_MEMORY_FRACTION = 0.8
_MODEST_REQUESTS = 256


def set_defaults(args: Any) -> None:
    limits, device = active.context().limits, active.context().device
    args.attention_backend = BACKEND
    args.sampling_backend = "pytorch"
    args.page_size = args.page_size or limits.block_size(_PAGE_SIZE)
    # "auto" becomes either of the two.
    if args.dtype == "auto" and not {"bfloat16", "float16"} <= set(limits.dtypes):
        args.dtype = limits.dtypes[0]
    args.sleep_on_idle = True
    args.disable_overlap_schedule = True
    args.disable_custom_all_reduce = True
    args.disable_shared_experts_fusion = True
    # Every layer keeps all its tokens, so one block table serves them all.
    args.disable_hybrid_swa_memory = True
    if device.is_host or device.memory()[1] < _LARGE_DEVICE_BYTES:
        args.mem_fraction_static = args.mem_fraction_static or _MODEST_MEMORY_FRACTION
        args.max_running_requests = args.max_running_requests or _MODEST_REQUESTS
