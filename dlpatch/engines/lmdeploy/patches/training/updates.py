"""Patches that bring new weights to the ranks of every executor. lmdeploy does so only under Ray."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.patches.training import RELEASES
from dlpatch.errors import UnsupportedError

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.engine import Engine
    from lmdeploy.pytorch.engine.executor.base_worker import WorkerWrapperBase

_ENGINE = "lmdeploy.pytorch.engine.engine:Engine"
_PASSED_ON: dict[str, Any] = {
    "versions": RELEASES,
    "independent": "It only passes the call on.",
    "reason": "Only the Ray executor passes it on, and an update leaves stale prefixes and graphs behind.",
    "remove_when": "Every executor takes new weights, between steps, and lmdeploy clears its prefix cache.",
}
_IN_A_RANK: dict[str, Any] = _PASSED_ON | {
    "reason": "A rank reports nothing back, and an error in an update ends its process."
}


def _outcome(failure: str | None) -> tuple[bool, str]:
    return failure is None, failure or "Success."


@pack.replace(f"{_ENGINE}.update_params", **_PASSED_ON)
def update_from_tensors(self: Engine, request: Any) -> None:
    from dlpatch.engines.lmdeploy.memory.control import control_of

    control = control_of(self)
    if failure := control.on_loop(partial(control.update, "update", request)):
        raise UnsupportedError(failure)


@pack.replace(f"{_ENGINE}.update_weights_from_distributed", **_PASSED_ON)
async def update_from_group(self: Engine, request: Any) -> tuple[bool, str]:
    from dlpatch.engines.lmdeploy.memory.control import control_of

    control = control_of(self)
    return _outcome(control.on_loop(partial(control.update, "receive", request)))


@pack.replace(f"{_ENGINE}.init_weights_update_group", **_PASSED_ON)
async def join_group(self: Engine, request: Any) -> tuple[bool, str]:
    from dlpatch.engines.lmdeploy.memory.control import control_of

    control = control_of(self)
    return _outcome(control.on_loop(partial(control.ask, "join", request)))


@pack.replace(f"{_ENGINE}.destroy_weights_update_group", **_PASSED_ON)
async def leave_group(self: Engine, request: Any) -> tuple[bool, str]:
    from dlpatch.engines.lmdeploy.memory.control import control_of

    control = control_of(self)
    return _outcome(control.on_loop(partial(control.ask, "leave", request)))


@pack.replace(
    "lmdeploy.pytorch.engine.executor.base_worker:WorkerWrapperBase.update_params",
    **_IN_A_RANK,
)
def carry_out_in_rank(self: WorkerWrapperBase, request: Any) -> Any:
    return request.carry_out(self.model_agent)
