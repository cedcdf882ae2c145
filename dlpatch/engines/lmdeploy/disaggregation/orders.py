"""What a node's engine asks of each of its ranks, and how the answers come back from each executor."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, cast

from dlpatch.engines.shared.transfer.blocks import Span
from dlpatch.engines.shared.transfer.messages import Address, Node, Ticket

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.executor.base import ExecutorBase
    from lmdeploy.pytorch.engine.executor.mp_executor import MPExecutor
    from lmdeploy.pytorch.engine.executor.ray_executor import RayExecutor
    from lmdeploy.pytorch.engine.executor.uni_executor import UniExecutor

__all__ = ["Drop", "Fetch", "FinishSteps", "Hold", "Letter", "Order", "Start", "ask", "sending", "start"]


@dataclass(frozen=True)
class Start:
    """Makes a rank's end of the transfer. The answer is its `Node`, and its `Address` if it serves."""

    serves: bool
    uses_mooncake: bool
    #: What only the engine knows, of all that two nodes must agree on.
    traits: dict[str, str]
    secret: str


@dataclass(frozen=True)
class FinishSteps:
    """Is answered once the rank has run the steps that it was sent before."""


@dataclass(frozen=True)
class Hold:
    """Serves the blocks. It is answered once they are released or overdue, and nobody reads them."""

    ticket: Ticket
    spans: list[Span]
    seconds: float


@dataclass(frozen=True)
class Drop:
    ticket: Ticket


@dataclass(frozen=True)
class Fetch:
    """Fills the blocks. The answer is why that failed, or is empty."""

    ticket: Ticket
    spans: list[Span]
    sources: list[Address]


Order = FinishSteps | Hold | Drop | Fetch


@dataclass(frozen=True)
class Letter:
    """An order to the ranks of the `mp` executor, whose own way back is taken by the steps' outputs."""

    order: Order
    #: A socket in a private folder.
    reply_to: str

    async def answer(self, carry_out: Callable[[Order], Awaitable[str]]) -> None:
        answer = await carry_out(self.order)
        _, writer = await asyncio.open_unix_connection(self.reply_to)
        writer.write(answer.encode())
        writer.close()
        await writer.wait_closed()


def _kind(executor: object) -> str:
    # Importing Ray's executor would need Ray.
    return type(executor).__name__


def start(executor: ExecutorBase, order: Start) -> list[tuple[Node, Address | None]]:
    """Call it before the engine's loop starts."""
    from dlpatch.engines.lmdeploy.disaggregation.rank import start_rank

    if _kind(executor) == "UniExecutor":
        return [start_rank(cast("UniExecutor", executor).model_agent, order)]
    return list(cast("MPExecutor", executor).collective_rpc("p2p_initialize", (order,)))


def sending(executor: ExecutorBase) -> asyncio.Lock:
    """Returns the lock that the Ray executor holds while a step waits to be sent."""
    lock: asyncio.Lock = vars(executor).setdefault("dlpatch_sending", asyncio.Lock())
    return lock


async def ask(executor: ExecutorBase, order: Order) -> list[str]:
    """Returns the answers of all ranks, in any order."""
    from dlpatch.engines.lmdeploy.disaggregation.rank import end_of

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
