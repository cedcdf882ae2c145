"""Runs the ranks of the `mp` executor on the vendor's devices."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.parallel.layout import RELEASES
from dlpatch.engines.lmdeploy.runner.lengths import counted
from dlpatch.engines.shared import active
from dlpatch.engines.shared.overrides import overridden
from dlpatch.env import logger

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.executor.mp_executor import MPWorkerWrapper, SharedBuffer
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent

_EXECUTOR = "lmdeploy.pytorch.engine.executor.mp_executor"
_DEPRECATED = "lmdeploy removes the mp executor."


@pack.wrap(
    f"{_EXECUTOR}:MPWorkerWrapper.init_process_group",
    reason="Each rank needs its own device. Ranks on the host must divide its cores and memory. Each "
    "data-parallel replica numbers its ranks from 0.",
    remove_when=_DEPRECATED,
)
def bind_rank(
    original: Callable[..., None], self: MPWorkerWrapper, rank: int, *args: Any, **kwargs: Any
) -> None:
    device = active.context().device
    if self.dp > 1:
        rank += self.dist_config.dp_rank * self.dist_config.attn_tp
    # The ranks of one machine follow each other.
    device.bind(rank % device.count(), min(self.world_size, device.count()))
    original(self, rank, *args, **kwargs)


@pack.wrap(
    f"{_EXECUTOR}:MPWorkerWrapper.start",
    versions=RELEASES,
    reason="When a step raises, as it does once another replica has ended, the rank says nothing and its "
    "clients wait forever.",
    remove_when=_DEPRECATED,
)
def report_failed_steps(original: Callable[[Any], None], self: MPWorkerWrapper) -> None:
    agent: BaseModelAgent = self.model_agent
    run_steps = agent._async_loop_background

    async def supervised(*args: Any) -> None:
        try:
            await run_steps(*args)
        except Exception as error:
            if counted.get() is None and self.dp > 1:
                # A script may end its replicas one by one, so only a further request makes this an error.
                logger.warning("Rank %d has lost the other replicas: %s", self.rank, error)
                await agent._in_que.get()
            logger.error("A step of rank %d has failed.", self.rank, exc_info=error)
            os.kill(os.getppid(), signal.SIGUSR1)

    with overridden(agent, "_async_loop_background", supervised):
        original(self)


@pack.replace(
    f"{_EXECUTOR}:SharedBuffer.receive_async",
    independent="`receive` does the same job, but blocks.",
    reason="At every 32nd message a rank blocks its event loop until all ranks have read it. Another rank "
    "may by then be inside a blocking collective that waits for this rank's loop, and both hang.",
    remove_when=_DEPRECATED,
)
async def receive_off_the_loop(self: SharedBuffer) -> Any:
    return await asyncio.to_thread(self.receive)
