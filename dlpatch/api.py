"""Implements `apply`, `status` and `revert`, and what importing dlpatch does."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

import _dlpatch_entry
from dlpatch import env
from dlpatch.base import plugins
from dlpatch.errors import ConfigurationError, VendorError, suggestion
from dlpatch.runtime.activation import runtime
from dlpatch.runtime.children.state import ChildState

if TYPE_CHECKING:
    from dlpatch.runtime.report import Report
    from dlpatch.vendors.interface import Vendor
    from dlpatch.vendors.registry import Choice

__all__ = ["apply", "current_vendor", "installed_engine", "revert", "start", "status"]

_NAMED_IN_APPLY = "named in dlpatch.apply"

_has_started = False


def apply(engine: str | None = None, vendor: str | None = None) -> Report:
    """Patches an engine, or every installed one, for the named or detected vendor, and checks it now.

    It imports no target module: a patch whose module is not imported yet is `pending`. When it raises
    `DlpatchError`, nothing of it stays.
    """
    from dlpatch.runtime.status import build_report

    env.configure_logging()
    runtime.load_requested_packs()
    engines = _installed_engines() if engine is None else [installed_engine(engine)]
    choice = _named_vendor(vendor)
    runtime.is_passive = False
    runtime.apply(engines, choice)
    return build_report(runtime, engines)


def status() -> Report:
    """Reports the vendor, and each patch of every engine with its state.

    It applies nothing. Errors are listed in the report, not raised.
    """
    from dlpatch.runtime.status import build_report

    return build_report(runtime, None)


def revert(engine: str | None = None) -> None:
    """Undoes the patches of one engine, or everything, and keeps later imports unpatched until `apply`."""
    if engine is None:
        runtime.revert_all()
    else:
        runtime.revert([_known_engine(engine)])
    runtime.is_passive = False
    vendor = runtime.process.state.vendor
    if not runtime.selections and vendor is not None and vendor[2] == _NAMED_IN_APPLY:
        runtime.process.set_choice(None)
    runtime.publish(keep_hook=False)


def current_vendor() -> Vendor | None:
    """Returns the vendor of this process, or None if the device is left to the engine."""
    return runtime.process.choice().vendor


def installed_engine(engine: str) -> str:
    """Returns the engine's exact name. Raises `ConfigurationError` if it is unknown or not installed."""
    engine = _known_engine(engine)
    if not plugins.is_installed(engine):
        remedy = f"Run `dlpatch install {engine}`" if engine in plugins.adapters() else "Install it"
        raise ConfigurationError(f"The engine {engine} is not installed for {sys.executable}. {remedy}.")
    return engine


def start() -> None:
    """Arms every engine, or those that the parent process had armed, and patches what is imported already.

    It runs again if dlpatch is reloaded, or is imported again after an import that failed.
    """
    global _has_started
    inherited = os.environ.get(_dlpatch_entry.CHILD_STATE_VARIABLE)
    # On a later run, the variable holds this process's own state.
    if inherited and not _has_started:
        _inherit(inherited)
    elif not inherited:
        runtime.arm_all()
    _has_started = True
    _dlpatch_entry.adopt_state = _adopt_state
    if runtime.process.state.simulator_variables and (vendor := current_vendor()):
        # A simulator has to be in place before anything imports the vendor's library.
        vendor.check()
    if _dlpatch_entry.is_importing_passively or _is_command_line():
        runtime.revert_all()
        runtime.is_passive = True
        return
    env.configure_logging()
    _activate_imported_engines()


def _adopt_state(inherited: str | None) -> None:
    """Replaces the state that came from a fork server with that of the real parent."""
    if inherited:
        _inherit(inherited)
    else:
        runtime.process.inherit(ChildState())
        runtime.revert_all()
    _activate_imported_engines()


def _inherit(inherited: str) -> None:
    state = ChildState.parse(inherited)
    runtime.process.inherit(state)
    runtime.arm_all(but=state.reverted)


def _activate_imported_engines() -> None:
    runtime.load_requested_packs()
    runtime.publish()
    for engine in runtime.process.armed_engines:
        if sys.modules.get(engine) is not None and not plugins.is_namesake(engine):
            runtime.activate(engine)


def _is_command_line() -> bool:
    """Tells whether this process is `dlpatch ...` or `python -m dlpatch ...`.

    Both import this package before any code of the command runs, so they cannot call `passive_import`.
    """
    arguments: list[str] = getattr(sys, "argv", None) or [""]
    if arguments[0] != "-m":
        return os.path.basename(arguments[0]) == "dlpatch"
    # While Python looks for the module, its name is only in the original arguments.
    return sys.orig_argv[-len(arguments)] in ("dlpatch", "-mdlpatch")


def _named_vendor(vendor: str | None) -> Choice | None:
    """Returns the vendor that `apply` was given. Raises `VendorError` if it is unknown or comes too late."""
    from dlpatch.vendors import registry as vendors

    if vendor is None or not str(vendor).strip():
        return None
    name = vendors.choose(str(vendor)).name
    current_name, _, why = runtime.process.state.vendor or (name, False, "")
    if current_name != name:
        for engine, selection in runtime.selections.items():
            if why == _NAMED_IN_APPLY or (selection.uses_adapter and engine in sys.modules):
                raise VendorError(
                    f"Cannot change the vendor to {name}, because {engine} is patched for {current_name} "
                    "already. Name the vendor before the engine is imported, or call dlpatch.revert() first."
                )
    return vendors.Choice(name, True, _NAMED_IN_APPLY)


def _known_engine(engine: str) -> str:
    engines = runtime.process.engines()
    spellings = {name.lower(): name for name in engines}
    if engine in engines:
        return engine
    if isinstance(engine, str) and engine.strip().lower() in spellings:
        return spellings[engine.strip().lower()]
    raise ConfigurationError(
        f"No pack is known for the engine {engine!r}{suggestion(str(engine), engines)}. Choose from "
        f"{', '.join(engines)}, or first import the module that declares its pack."
    )


def _installed_engines() -> list[str]:
    known = runtime.process.engines()
    installed = [engine for engine in known if plugins.is_installed(engine)]
    if not installed:
        raise ConfigurationError(
            f"None of the engines {', '.join(known)} is installed for {sys.executable}. "
            "Run `dlpatch install ENGINE`."
        )
    return installed
