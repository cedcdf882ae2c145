"""The start-up line and the warnings that go with it, said once for a process and its children."""

from __future__ import annotations

import logging
import zlib
from typing import TYPE_CHECKING

from dlpatch.base import plugins
from dlpatch.env import logger

if TYPE_CHECKING:
    from dlpatch.runtime.selection import Selection

__all__ = ["announce", "driver_of", "say_once", "warn_of_script"]


def driver_of(selection: Selection) -> str:
    """Which layer drives the device, and why."""
    engine, choice = selection.engine, selection.choice
    if selection.left_because:
        return f"the device is left to {engine}: {selection.left_because}"
    if not selection.drives:
        return f"patched for {choice.name}; no adapter is on, so the device is left to {engine}"
    rival = choice.rival(engine)
    return f"dlpatch drives {choice.name}" + (f" in place of {rival}" if rival else "") + f" ({choice.why})"


def announce(selection: Selection, said: list[str]) -> None:
    vendor = selection.choice.vendor if selection.drives else None
    line = "; ".join([driver_of(selection), *(vendor.caveats() if vendor else ())])
    gave_way = selection.left_because and not selection.choice.named
    is_news = selection.engine in plugins.adapters() or (
        gave_way and any(patch.condition.vendors for patch in selection.skipped)
    )
    heading = f"{selection.engine} {selection.version or '(no version)'}"
    say_once(logging.INFO if is_news else logging.DEBUG, f"{heading}: {line}", said)
    for warning in selection.warnings:
        say_once(logging.WARNING, warning, said)
    for patch in selection.patches:
        logger.debug("%s is selected for %s", patch.id, patch.target)
    for patch, reason in selection.skipped.items():
        logger.debug("%s is skipped: %s", patch.id, reason)


def warn_of_script(selection: Selection, module: str) -> None:
    for patch in selection.patches:
        if selection.waits_for(patch) == module:
            logger.warning("%s does not reach the copy of %s that runs as __main__", patch.id, module)


def say_once(level: int, line: str, said: list[str]) -> None:
    digest = f"{zlib.crc32(line.encode()):x}"
    if digest not in said:
        said.append(digest)
        logger.log(level, "%s", line)
