"""Ends an engine's processes when the process that started them has gone, however it went."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from dlpatch.base.modules import within
from dlpatch.packs.pack import Pack

__all__ = ["declare_exit_with_parent"]

_POLL_SECONDS = 1.0


def declare_exit_with_parent(pack: Pack, *helpers: str) -> None:
    """Adds the patch `exit_with_parent` to an adapter's pack.

    It covers the processes that run code of the engine or of the modules `helpers`, and not the user's own.
    """

    @pack.wrap(
        "multiprocessing.process:BaseProcess.run",
        reason="The engine's processes outlive a server that is killed, at least while they start, and keep "
        "their devices.",
        remove_when="Each of the engine's processes watches its parent from its first moment.",
    )
    def exit_with_parent(original: Callable[[Any], None], self: Any) -> None:
        function = getattr(self._target, "func", self._target)
        module = getattr(function, "__module__", None) or ""
        if any(within(module, package) for package in (pack.engine, *helpers)):
            _watch_parent()
        original(self)


def _watch_parent() -> None:
    # Linux's PR_SET_PDEATHSIG would also fire when only the thread that started this process ends.
    from multiprocessing import parent_process
    from multiprocessing.connection import wait

    parent, parent_id = parent_process(), os.getppid()
    if parent is None:
        return

    def watch() -> None:
        # The sentinel alone is not enough, because the parent's other forks keep it open.
        while not wait([parent.sentinel], _POLL_SECONDS) and os.getppid() == parent_id:
            pass
        os._exit(1)

    threading.Thread(target=watch, name="dlpatch-watchdog", daemon=True).start()
