"""Runs the ranks of the `mp` executor on the vendor's devices."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.shared import active

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.executor.mp_executor import MPWorkerWrapper, SharedBuffer

_EXECUTOR = "lmdeploy.pytorch.engine.executor.mp_executor"
_DEPRECATED = "lmdeploy removes the mp executor."


@pack.wrap(
    f"{_EXECUTOR}:MPWorkerWrapper.init_process_group",
    reason="Each rank needs its own device. Ranks on the host must divide its cores and memory.",
    remove_when=_DEPRECATED,
)
def bind_rank(
    original: Callable[..., None], self: MPWorkerWrapper, rank: int, *args: Any, **kwargs: Any
) -> None:
    active.context().device.bind(rank, self.world_size)
    original(self, rank, *args, **kwargs)


@pack.replace(
    f"{_EXECUTOR}:SharedBuffer.receive_async",
    independent="`receive` does the same job, but blocks.",
    reason="At every 32nd message a rank blocks its event loop until all ranks have read it. Another rank "
    "may by then be inside a blocking collective that waits for this rank's loop, and both hang.",
    remove_when=_DEPRECATED,
)
async def receive_off_the_loop(self: SharedBuffer) -> Any:
    return await asyncio.to_thread(self.receive)
