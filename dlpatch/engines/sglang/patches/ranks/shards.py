"""The patch for decode context parallelism."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dlpatch.engines.sglang.pack import pack
from dlpatch.engines.sglang.ranks.settings import RELEASES
from dlpatch.engines.shared.overrides import overridden


@pack.wrap(
    "sglang.srt.distributed.parallel_state:initialize_model_parallel",
    versions=RELEASES,
    reason="SGLang makes the groups that share out a cache only on the devices that it knows.",
    remove_when="SGLang asks its platform whether it has decode context parallelism.",
)
def shards_on_any_device(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    from sglang.srt.distributed import parallel_state
    from sglang.srt.runtime_context import get_parallel

    if get_parallel().attn_dcp_size == 1:
        return original(*args, **kwargs)
    # In this call, only that check asks.
    with overridden(parallel_state, "is_cuda", lambda: True):
        return original(*args, **kwargs)
