"""Carries an order to each rank, and its report back, in each of lmdeploy's executors."""

from __future__ import annotations

import json
import socket
from dataclasses import dataclass, replace
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from dlpatch.engines.lmdeploy.memory.rank import rank_of

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.executor.base import ExecutorBase
    from lmdeploy.pytorch.engine.executor.mp_executor import MPExecutor
    from lmdeploy.pytorch.engine.executor.uni_executor import UniExecutor
    from lmdeploy.pytorch.engine.model_agent.agent import BaseModelAgent

__all__ = ["Order", "Report", "ask"]


class Report(NamedTuple):
    #: Why the order failed.
    failure: str | None
    #: Why the weights would give wrong tokens now.
    problem: str | None


@dataclass(frozen=True)
class Order:
    """A call of a method of `Rank`."""

    method: str
    arguments: tuple[Any, ...] = ()
    #: A socket in a private folder. In the `mp` executor, the steps' outputs take the usual way back.
    reply_to: str | None = None

    def carry_out(self, agent: BaseModelAgent) -> Report:
        report = Report(*rank_of(agent).call(self.method, *self.arguments))
        if self.reply_to:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self.reply_to)
                connection.sendall(json.dumps(report).encode())
        return report


def ask(executor: ExecutorBase, method: str, *arguments: Any) -> Report:
    """Waits for all ranks, and returns the first failure and the first problem that any of them has."""
    # Importing Ray's executor would need Ray.
    order, kind = Order(method, arguments), type(executor).__name__
    if kind == "UniExecutor":
        reports = [order.carry_out(cast("UniExecutor", executor).model_agent)]
    elif kind == "MPExecutor":
        reports = _ask_processes(cast("MPExecutor", executor), order)
    else:
        reports = cast("MPExecutor", executor).collective_rpc("update_params", (order,))
    return Report(*(next(filter(None, column), None) for column in zip(*reports, strict=True)))


def _ask_processes(executor: MPExecutor, order: Order) -> list[Report]:
    reports: list[Report] = []
    with TemporaryDirectory(prefix="dlpatch-") as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{folder}/reports")
        server.listen(executor.world_size)
        server.settimeout(1)
        executor.collective_rpc("update_params", (replace(order, reply_to=path),), return_mask=0)
        while len(reports) < executor.world_size:
            try:
                connection, _ = server.accept()
            except TimeoutError:
                if not all(rank._proc.is_alive() for rank in executor.procs):
                    raise RuntimeError("A rank has ended. Start the engine again.") from None
                continue
            with connection, connection.makefile() as lines:
                reports.append(Report(*json.load(lines)))
    return reports
