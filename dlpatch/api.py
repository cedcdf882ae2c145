"""`apply`, `status` and `revert`, and what importing dlpatch does."""

from __future__ import annotations

import copy
import os
import sys
from typing import TYPE_CHECKING

import _dlpatch_entry
from dlpatch import env
from dlpatch.base import plugins
from dlpatch.base.modules import locate
from dlpatch.errors import ConfigurationError, VendorError, suggestion
from dlpatch.runtime.activation import runtime
from dlpatch.runtime.children import state as heritage
from dlpatch.runtime.children.state import Heritage
from dlpatch.runtime.report import Report

if TYPE_CHECKING:
    from dlpatch.vendors.interface import Vendor
    from dlpatch.vendors.registry import Choice

__all__ = [
    "adopt",
    "apply",
    "current_vendor",
    "drives",
    "installed_engine",
    "revert",
    "start",
    "status",
    "vendor_name",
]

_BY_APPLY = "named in dlpatch.apply"


def apply(engine: str | None = None, vendor: str | None = None) -> Report:
    """Patches an engine, or every installed one, for the named or detected vendor, and checks it now.

    It imports no target module: a patch whose module is not imported yet is `pending`. When it raises
    `DlpatchError`, nothing of it stays.
    """
    from dlpatch.runtime.status import survey

    env.configure_logging()
    with runtime.selecting():
        runtime.family.load_packs(None)
    engines = _installed_engines() if engine is None else [installed_engine(engine)]
    choice = _named_vendor(vendor)
    before = copy.deepcopy(runtime.family.heritage)
    if choice is not None:
        runtime.family.set_choice(choice)
    runtime.is_passive = False
    with runtime.transaction(engines):
        try:
            for name in engines:
                runtime.family.heritage.arm(name, True)
            runtime.publish()
            # Other engines' patches may have been chosen for another vendor.
            for name in dict.fromkeys([*engines, *(runtime.selections if choice else ())]):
                runtime.activate(name)
        except BaseException:
            runtime.family.heritage = before
            raise
    return survey(runtime, engines)


def status() -> Report:
    """The vendor, and each patch of every engine with its state. It changes nothing and reports errors."""
    from dlpatch.runtime.status import survey

    return survey(runtime, None)


def revert(engine: str | None = None) -> None:
    """Undoes the patches of one engine, or everything, and keeps later imports unpatched until `apply`."""
    state = runtime.family.heritage
    if engine is None:
        state.armed, state.exceptions = False, []
    else:
        engine = _known(engine)
        state.arm(engine, False)
    for name in [engine] if engine else runtime.family.engines():
        runtime.deactivate(name)
    if not runtime.selections and state.vendor is not None and state.vendor[2] == _BY_APPLY:
        runtime.family.set_choice(None)
    runtime.publish(keep_hook=False)


def vendor_name() -> str:
    """The vendor of this process, or `none`. Raises `VendorError`."""
    return runtime.family.choice().name


def current_vendor() -> Vendor | None:
    return runtime.family.choice().vendor


def drives(engine: str) -> bool:
    """Whether the engine's adapter is on. Raises the error, if any, that keeps it from working."""
    runtime.before_import(engine)
    return engine in runtime.selections and runtime.selections[engine].drives


def start() -> None:
    """Arms every engine, or those that the parent process had armed, and patches what is imported already."""
    inherited = os.environ.get(heritage.VARIABLE)
    if runtime.family.heritage == Heritage() or inherited is None:
        runtime.family.heritage.armed, runtime.family.heritage.exceptions = True, []
        if inherited:
            runtime.family.inherit(Heritage.parse(inherited))
    if runtime.family.heritage.simulator_variables and (vendor := current_vendor()):
        # A simulator has to be in place before anything imports the vendor's library.
        vendor.check()
    if _dlpatch_entry.is_importing_passively or _is_command_line():
        runtime.is_passive = True
        return
    env.configure_logging()
    _arm()


def adopt(inherited: str | None) -> None:
    """Takes over the state of another process than the one that this process was forked from."""
    state = Heritage.parse(inherited) if inherited else Heritage()
    for engine in list(runtime.selections):
        if not state.is_armed(engine):
            runtime.deactivate(engine)
    runtime.family.inherit(state)
    _arm()


def _arm() -> None:
    with runtime.selecting():
        runtime.family.load_packs(None)
    runtime.publish()
    for engine in runtime.family.armed_engines:
        if sys.modules.get(engine) is not None:
            runtime.activate(engine)


def _is_command_line() -> bool:
    """Whether this process is `dlpatch ...` or `python -m dlpatch ...`."""
    arguments: list[str] = getattr(sys, "argv", None) or [""]
    if arguments[0] != "-m":
        return os.path.basename(arguments[0]) == "dlpatch"
    return sys.orig_argv[-len(arguments)] in ("dlpatch", "-mdlpatch")


def _named_vendor(vendor: str | None) -> Choice | None:
    """Raises `VendorError` for a vendor that is unknown, or that the process can no longer change to."""
    from dlpatch.vendors import registry as vendors

    if vendor is None or not str(vendor).strip():
        return None
    name = vendors.choose(str(vendor)).name
    held = runtime.family.heritage.vendor
    if held is not None and held[0] != name:
        for engine, chosen in runtime.selections.items():
            if held[2] == _BY_APPLY or (chosen.drives and engine in sys.modules):
                raise VendorError(
                    f"cannot change the vendor to {name}: {engine} is patched for {held[0]} already. "
                    "Name the vendor before the engine is imported, or call dlpatch.revert() first."
                )
    return vendors.Choice(name, True, _BY_APPLY)


def _known(engine: str) -> str:
    engines = runtime.family.engines()
    spellings = {name.lower(): name for name in engines}
    if engine in engines:
        return engine
    if isinstance(engine, str) and engine.strip().lower() in spellings:
        return spellings[engine.strip().lower()]
    raise ConfigurationError(
        f"no pack is known for the engine {engine!r}{suggestion(str(engine), engines)}; choose from "
        f"{', '.join(engines)}, or first import the module that declares its pack"
    )


def installed_engine(engine: str) -> str:
    engine = _known(engine)
    if locate(engine) is None:
        remedy = f"Run `dlpatch install {engine}`" if engine in plugins.adapters() else "Install it"
        raise ConfigurationError(f"the engine {engine} is not installed for {sys.executable}. {remedy}.")
    return engine


def _installed_engines() -> list[str]:
    engines = [engine for engine in runtime.family.engines() if locate(engine) is not None]
    if not engines:
        raise ConfigurationError(
            f"no engine is installed for {sys.executable}; looked for {', '.join(runtime.family.engines())}. "
            "Run `dlpatch install ENGINE`."
        )
    return engines
