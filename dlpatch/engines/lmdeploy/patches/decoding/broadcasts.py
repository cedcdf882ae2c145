"""Makes the ranks wait for all that the first one tells them of a step."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.patches.decoding import DIFFUSION, SINCE, SPECULATION

_STRATEGIES = "lmdeploy.pytorch.strategies"
_IS_TORCH = "The name stands for torch.distributed, which is not part of lmdeploy."
_ANY_ORDER = "A rank waits only for the last of several broadcasts, and gloo may finish them in any order."
_WAITS = "lmdeploy waits for each broadcast."


class _OrderedBroadcasts:
    """Stands in for `torch.distributed` in one module. On a device, the wait only orders two streams."""

    def __init__(self, distributed: ModuleType) -> None:
        self._distributed = distributed

    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        if (work := self._distributed.broadcast(*args, **kwargs)) is not None:
            work.wait()
        return work

    def __getattr__(self, name: str) -> Any:
        return getattr(self._distributed, name)


@pack.build(
    f"{_STRATEGIES}.ar_spec.model_agent:dist",
    independent=_IS_TORCH,
    versions=SINCE,
    feature=SPECULATION,
    reason=_ANY_ORDER,
    remove_when=_WAITS,
)
@pack.build(
    f"{_STRATEGIES}.dllm.model_agent:dist",
    independent=_IS_TORCH,
    versions=SINCE,
    feature=DIFFUSION,
    reason=_ANY_ORDER,
    remove_when=_WAITS,
)
def wait_for_each_broadcast(original: ModuleType) -> object:
    return _OrderedBroadcasts(original)
