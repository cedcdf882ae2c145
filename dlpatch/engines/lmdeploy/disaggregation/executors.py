"""Carries orders to a node's ranks, and their answers back, in each of lmdeploy's executors."""

from __future__ import annotations

import asyncio
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.lmdeploy.disaggregation.orders import FinishSteps, Letter, Order, Start
from dlpatch.engines.lmdeploy.disaggregation.rank import end_of, start_rank
from dlpatch.engines.shared.transfer.messages import Address, Node

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.executor.base import ExecutorBase
    from lmdeploy.pytorch.engine.executor.mp_executor import MPExecutor
    from lmdeploy.pytorch.engine.executor.ray_executor import RayExecutor
    from lmdeploy.pytorch.engine.executor.uni_executor import UniExecutor

__all__ = ["ask", "sending", "start"]


def _kind(executor: object) -> str:
    # Importing Ray's executor would need Ray.
    return type(executor).__name__


def start(executor: ExecutorBase, order: Start) -> list[tuple[Node, Address | None]]:
    """Call it before the engine's loop starts."""
    if _kind(executor) == "UniExecutor":
        return [start_rank(cast("UniExecutor", executor).model_agent, order)]
    return list(cast("MPExecutor", executor).collective_rpc("p2p_initialize", (order,)))


def sending(executor: ExecutorBase) -> asyncio.Lock:
    """Returns the lock that the Ray executor holds while a step waits to be sent."""
    lock: asyncio.Lock = vars(executor).setdefault("dlpatch_sending", asyncio.Lock())
    return lock


async def ask(executor: ExecutorBase, order: Order) -> list[str]:
    """Returns the answers of all ranks, in any order."""
    if _kind(executor) == "UniExecutor":
        return [await end_of(cast("UniExecutor", executor).model_agent).carry_out(order)]
    if _kind(executor) == "MPExecutor":
        return await _ask_by_letter(cast("MPExecutor", executor), order)
    actors = cast("RayExecutor", executor)
    if isinstance(order, FinishSteps):
        # Ray may let a later call overtake a step whose inputs have not reached the rank.
        async with sending(executor):
            await asyncio.gather(*(actors.dag is not None and actors._prev_out) or ())
    return list(await actors.migrate(order))


async def _ask_by_letter(executor: MPExecutor, order: Order) -> list[str]:
    answers: asyncio.Queue[str] = asyncio.Queue()

    async def collect(reader: asyncio.StreamReader, writer: Any) -> None:
        answers.put_nowait((await reader.read()).decode())
        writer.close()

    with TemporaryDirectory(prefix="dlpatch-") as folder:
        async with await asyncio.start_unix_server(collect, path := f"{folder}/answers"):
            executor.collective_rpc("migrate", (Letter(order, path),), return_mask=0)
            return [await answers.get() for _ in range(executor.world_size)]
