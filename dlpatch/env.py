"""The DLPATCH_* variables. Values forgive letter case and spaces; an empty one counts as unset."""

from __future__ import annotations

import logging
import os
import sys

from dlpatch.errors import ConfigurationError

__all__ = ["configure_logging", "declared_version", "force", "items", "logger", "value"]

logger = logging.getLogger("dlpatch")

_LEVELS = ("debug", "info", "warning", "error", "critical")


def value(variable: str) -> str | None:
    return os.environ.get(variable, "").strip().lower() or None


def items(variable: str) -> list[str]:
    """The comma-separated items of a variable, in their own letter case."""
    return [item.strip() for item in os.environ.get(variable, "").split(",") if item.strip()]


def force() -> bool:
    text = value("DLPATCH_FORCE") or "0"
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ConfigurationError(f"DLPATCH_FORCE is {text!r}; expected 1 or 0")
    return text in ("1", "true", "yes", "on")


def declared_version(name: str) -> str | None:
    """What DLPATCH_VERSIONS takes a build for. Raises if any item of the variable is malformed."""
    from packaging.utils import canonicalize_name
    from packaging.version import InvalidVersion, Version

    declared = {}
    for item in items("DLPATCH_VERSIONS"):
        package, _, version = (part.strip() for part in item.replace("==", "=").partition("="))
        try:
            declared[canonicalize_name(package)] = str(Version(version if package else ""))
        except InvalidVersion:
            raise ConfigurationError(
                f"DLPATCH_VERSIONS has {item!r}; expected NAME=VERSION, such as vllm=0.35.0"
            ) from None
    return declared.get(canonicalize_name(name))


class _StandardError(logging.Handler):
    """Shows our lines where the program has set up no logging that would."""

    def emit(self, record: logging.LogRecord) -> None:
        others = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
        # Engines raise the level of the root's handlers, which must not hide a warning.
        shown_elsewhere = any(
            handler is not self and (handler.level <= record.levelno or record.levelno < logging.WARNING)
            for handler in others
        )
        if not shown_elsewhere and sys.stderr is not None:
            level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
            print(f"dlpatch: {level}{self.format(record)}", file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Sets the `dlpatch` logger to DLPATCH_LOG, or to `info` unless the program chose a level."""
    if not any(isinstance(handler, _StandardError) for handler in logger.handlers):
        logger.addHandler(_StandardError())
    if not logger.level:
        logger.setLevel(logging.INFO)
    level = value("DLPATCH_LOG")
    if level is None:
        return
    if level not in (*_LEVELS, "warn") and not level.isdecimal():
        raise ConfigurationError(f"DLPATCH_LOG is {level!r}; expected one of {', '.join(_LEVELS)}")
    logger.setLevel(int(level) if level.isdecimal() else level.upper())
