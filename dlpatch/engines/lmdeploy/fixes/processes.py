"""Keeps the server, its engine process and the ranks of the `mp` executor from outliving each other.

It also keeps those ranks off the network, unless they meet other replicas there.
"""

from __future__ import annotations

import inspect
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any

from dlpatch.engines.lmdeploy.pack import pack
from dlpatch.engines.lmdeploy.parallel.layout import meeting_place
from dlpatch.engines.shared.overrides import overridden_variables
from dlpatch.engines.shared.resources import loopback
from dlpatch.engines.shared.resources.orphans import declare_exit_with_parent
from dlpatch.env import logger

if TYPE_CHECKING:
    from lmdeploy.pytorch.engine.executor.mp_executor import ExecutorProc, MPExecutor
    from lmdeploy.serve.core.health import EngineHealthMonitor

_EXECUTOR = "lmdeploy.pytorch.engine.executor.mp_executor"
_ENGINE_PROCESS = "lmdeploy.pytorch.engine.mp_engine.zmq_engine:ZMQMPEngine._mp_proc"
_DEPRECATED = "lmdeploy removes the mp executor."

# A manager's process carries the handshake with the engine's.
declare_exit_with_parent(pack, "multiprocessing.managers")
loopback.declare_store_on_loopback(pack)


def _after_exit(sentinel: int, action: Callable[[], None]) -> None:
    def watch() -> None:
        wait([sentinel])
        action()

    threading.Thread(target=watch, name="dlpatch-watchdog", daemon=True).start()


class _Handshake:
    """Wraps a manager's condition, so that releasing it does not fail when the manager has gone."""

    def __init__(self, condition: Any) -> None:
        self.notify, self._condition = condition.notify, condition

    def __enter__(self) -> None:
        self._condition.acquire()

    def __exit__(self, *error: object) -> None:
        with suppress(EOFError, ConnectionError):
            self._condition.release()


@pack.wrap(
    _ENGINE_PROCESS,
    reason="The server shuts the handshake's manager down as soon as it has the engine's port. On a busy "
    "machine the engine then gets no reply to releasing the lock, and dies.",
    remove_when="The manager outlives the handshake.",
)
def finish_handshake(
    original: Callable[..., None], shared_dict: Any, condition: Any, *args: Any, **kwargs: Any
) -> None:
    original(shared_dict, _Handshake(condition), *args, **kwargs)


@pack.wrap(
    _ENGINE_PROCESS,
    versions="<0.14",
    reason="Ctrl-C ends the engine's process first, and the server then waits forever for open requests.",
    remove_when="lmdeploy 0.13 is no longer supported.",
)
def leave_control_c_to_server(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if os.getpgrp() != os.getpid():
        os.setsid()
    original(*args, **kwargs)


@pack.wrap(
    "lmdeploy.pytorch.engine.mp_engine.zmq_engine:ZMQMPEngine._start_mp_proc",
    versions="<0.14",
    reason="When the engine's process is lost, the server and its clients wait forever.",
    remove_when="lmdeploy 0.13 is no longer supported.",
)
def stop_with_lost_engine(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)

    def stop_if_lost() -> None:
        # An orderly close shuts the client's sockets before it ends the process.
        if not (hasattr(self, "rpc_client") and self.rpc_client.sync_socket.closed):
            logger.error("The engine's process has ended, so the server stops.")
            os._exit(1)

    _after_exit(self.proc.sentinel, stop_if_lost)


@pack.wrap(
    f"{_EXECUTOR}:MPExecutor.__init__",
    reason="The groups of the ranks listen on the machine's own address. They also meet at MASTER_ADDR and "
    "MASTER_PORT, which a launcher such as torchrun has taken for itself.",
    remove_when=_DEPRECATED,
)
def ranks_on_loopback(original: Callable[..., None], self: MPExecutor, *args: Any, **kwargs: Any) -> None:
    # lmdeploy's own search for a port listens on every interface for a moment.
    self.setup_master_addr = lambda: None
    address, port = loopback.ADDRESS, str(loopback.free_port())
    if inspect.signature(original).bind(self, *args, **kwargs).arguments["dist_config"].dp > 1:
        address, port = meeting_place()
    variables: dict[str, Any] = {"MASTER_ADDR": address, "MASTER_PORT": port}
    # The ranks start in this call, and inherit the variables.
    with loopback.one_host(**variables) if loopback.is_loopback(address) else overridden_variables(variables):
        original(self, *args, **kwargs)


@pack.wrap(
    f"{_EXECUTOR}:ExecutorProc.start",
    reason="When a rank is killed, the engine and its clients wait forever.",
    remove_when=_DEPRECATED,
)
def stop_with_lost_rank(original: Callable[..., None], self: ExecutorProc, **kwargs: Any) -> None:
    original(self, **kwargs)
    process = self._proc

    def stop_if_lost() -> None:
        process.join()
        if process.exitcode not in (None, 0, -signal.SIGTERM):
            # The executor does the same for a rank that raises. The dead rank may still hold its locks.
            logger.error("Rank %d ended with status %d, so the engine stops.", self.proc_id, process.exitcode)
            os._exit(1)

    _after_exit(process.sentinel, stop_if_lost)


@pack.wrap(
    f"{_EXECUTOR}:MPExecutor.__init__",
    reason="When a rank raises, as it does for a checkpoint that it refuses, the executor asks all ranks to "
    "stop, and waits forever for that one's reply.",
    remove_when=_DEPRECATED,
)
def stop_with_failed_rank(original: Callable[..., None], self: MPExecutor, *args: Any, **kwargs: Any) -> None:
    def stop(number: int, frame: object) -> None:
        logger.error("A rank has failed with the error above, so the engine stops.")
        os._exit(1)

    original(self, *args, **kwargs)
    # The rank sends it once it has logged its error.
    signal.signal(signal.SIGUSR1, stop)


@pack.wrap(
    "lmdeploy.serve.core.health:EngineHealthMonitor.stop",
    versions=">=0.14",
    reason="Before Python 3.12, a probe that ends as the monitor is cancelled swallows the cancellation. "
    "The server then never exits after Ctrl-C.",
    remove_when="lmdeploy's monitor stops by a flag, or Python 3.11 is no longer supported.",
)
async def stop_health_monitor(original: Callable[..., Awaitable[None]], self: EngineHealthMonitor) -> None:
    import asyncio

    while (task := self._task) and task.cancel():
        await asyncio.wait([task], timeout=0.1)
    await original(self)
