"""Logs the start-up line and its warnings, once for a process and all of its children."""

from __future__ import annotations

import logging
import zlib
from typing import TYPE_CHECKING

from dlpatch.base import plugins
from dlpatch.env import logger

if TYPE_CHECKING:
    from dlpatch.runtime.selection import Selection

__all__ = ["describe_driver", "log_once", "log_selection"]


def describe_driver(selection: Selection) -> str:
    """Says which layer drives the device, and why."""
    engine, choice = selection.engine, selection.choice
    if selection.left_because:
        return f"the device is left to {engine}: {selection.left_because}"
    if not selection.uses_adapter:
        return f"patched for {choice.name}; no adapter is on, so the device is left to {engine}"
    if rival := choice.rival(engine):
        return f"dlpatch drives {choice.name} in place of {rival} ({choice.why})"
    return f"dlpatch drives {choice.name} ({choice.why})"


def log_selection(selection: Selection, logged_lines: list[str]) -> None:
    """Logs what drives the device, the selection's warnings and, at debug level, each patch."""
    vendor = selection.vendor if selection.uses_adapter else None
    line = "; ".join([describe_driver(selection), *(vendor.caveats() if vendor else ())])
    is_left_by_detection = selection.left_because and not selection.choice.named
    # A pack that has nothing to do with devices stays quiet.
    concerns_device = selection.engine in plugins.adapters() or (
        is_left_by_detection and any(patch.condition.vendors for patch in selection.skipped)
    )
    heading = f"{selection.engine} {selection.version or '(no version)'}"
    log_once(logging.INFO if concerns_device else logging.DEBUG, f"{heading}: {line}", logged_lines)
    for warning in selection.warnings:
        log_once(logging.WARNING, warning, logged_lines)
    for patch in selection.patches:
        logger.debug("%s is selected for %s", patch.id, patch.target)
    for patch, reason in selection.skipped.items():
        logger.debug("%s is skipped: %s", patch.id, reason)


def log_once(level: int, line: str, logged_lines: list[str]) -> None:
    """Logs the line unless its checksum is in `logged_lines`, and adds the checksum."""
    checksum = f"{zlib.crc32(line.encode()):x}"
    if checksum not in logged_lines:
        logged_lines.append(checksum)
        logger.log(level, "%s", line)
