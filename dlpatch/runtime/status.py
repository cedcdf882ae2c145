"""Builds the `Report` that `apply` and `status` return. Errors are recorded in it, never raised."""

from __future__ import annotations

import contextlib
import pkgutil
import platform
import sys
from collections.abc import Iterator

from dlpatch.base import plugins
from dlpatch.base.modules import is_importing
from dlpatch.base.versions import installed_version
from dlpatch.errors import DlpatchError, SourceError, suggestion
from dlpatch.packs import registry
from dlpatch.packs.patch import Patch
from dlpatch.runtime.activation import Runtime
from dlpatch.runtime.host_settings import describe_variables
from dlpatch.runtime.locks import has_lock
from dlpatch.runtime.report import EngineRecord, PatchRecord, Report, State
from dlpatch.runtime.selection import Selection
from dlpatch.runtime.startup_log import describe_driver

__all__ = ["build_report"]


def build_report(runtime: Runtime, engines: list[str] | None) -> Report:
    """Returns a report on these engines, or on all."""
    report = Report(versions={"python": platform.python_version()})
    with runtime.selecting():
        with _recording_errors(report):
            runtime.load_requested_packs()
        _add_vendor(report, runtime)
        for engine in runtime.process.engines() if engines is None else engines:
            _add_engine(report, runtime, engine, reads_targets=engines is None)
        if engines is None:
            # A typo is reported even where no engine is installed.
            with _recording_errors(report):
                runtime.process.check_patterns()
    return report


@contextlib.contextmanager
def _recording_errors(report: Report) -> Iterator[list[DlpatchError]]:
    """Adds a `DlpatchError` to the report in place of raising it, and to the list that it yields."""
    caught: list[DlpatchError] = []
    try:
        yield caught
    except DlpatchError as error:
        caught.append(error)
        if str(error) not in report.errors:
            report.errors.append(str(error))


def _add_vendor(report: Report, runtime: Runtime) -> None:
    from dlpatch.vendors import journal
    from dlpatch.vendors.tiers import tiers_of

    with _recording_errors(report):
        for name in ("dlpatch", "torch"):
            report.versions[name] = installed_version(name) or "not installed"
    with _recording_errors(report):
        choice = runtime.process.choice()
        report.vendor, report.vendor_detail = choice.name, choice.why
        if choice.vendor is not None:
            report.fallbacks = [fallback._asdict() for fallback in journal.read(choice.name)]
            report.versions.update(choice.vendor.facts())
            report.warnings.extend(choice.vendor.caveats())
            report.tiers = str(tiers_of(choice.vendor))


def _add_engine(report: Report, runtime: Runtime, engine: str, reads_targets: bool) -> None:
    is_armed = runtime.is_passive or runtime.is_armed(engine)
    errors = list(runtime.engine(engine).errors)
    report.errors.extend(dict.fromkeys(str(error) for error in errors if str(error) not in report.errors))
    selection = runtime.engine(engine).selection
    if selection is None and not plugins.is_installed(engine):
        report.engines.append(EngineRecord(engine, None, "not installed"))
        patches = (patch for patch in registry.patches(engine) if not registry.is_built_in(patch.module))
        hint = "" if engine in plugins.adapters() else _nearest_engine(engine)
        report.patches += [_record(patch, "skipped", f"{engine} is not installed{hint}") for patch in patches]
        names = ", ".join(pack.name for pack in registry.packs(engine))
        if hint:
            report.warnings.append(
                f"The pack {names} is for the engine {engine}, which is not installed{hint}."
            )
        return
    if selection is None or set(registry.patches(engine)) - {*selection.patches, *selection.skipped}:
        with _recording_errors(report) as caught:
            selection = runtime.select(engine, check=is_armed)
        if caught:
            # The report still tells the patches that failed from those that would be skipped anyway.
            with contextlib.suppress(DlpatchError):
                selection = runtime.select(engine, check=False)
        errors += caught
    if selection is None:
        report.engines.append(EngineRecord(engine, None, "cannot be patched"))
        report.patches += [_record(patch, "failed", str(errors[-1])) for patch in registry.patches(engine)]
        return
    if reads_targets and is_armed and not errors:
        errors += _target_errors(runtime, selection)
        report.errors += map(str, errors)
    driver = describe_driver(selection) if is_armed else "not patched"
    report.engines.append(EngineRecord(engine, selection.version, driver))
    report.warnings += selection.warnings
    if is_armed and selection.uses_adapter and selection.vendor is not None:
        with _recording_errors(report):
            report.variables = describe_variables(selection.vendor, runtime.process.state)
    with _recording_errors(report):
        _add_torch_warning(report, selection)
    for patch in registry.patches(engine):
        report.patches.append(_record(patch, *_state_of(runtime, selection, patch, errors, is_armed)))


def _nearest_engine(engine: str) -> str:
    if hint := suggestion(engine, plugins.adapters()):
        return hint
    # Among all installed packages, only a very close name is likely to be the one that was meant.
    return suggestion(engine, [module.name for module in pkgutil.iter_modules() if module.ispkg], cutoff=0.75)


def _target_errors(runtime: Runtime, selection: Selection) -> list[DlpatchError]:
    """Reads from the engine's source which waiting patches will fail. A lock has told that of the others."""
    unlocked = {
        patch for pack in registry.packs(selection.engine) if not has_lock(pack) for patch in pack.patches
    }
    waiting = {p.id for p in selection.patches if p in unlocked and not runtime.patcher.is_applied(p)}
    if not waiting:
        return []
    from dlpatch.drift.start.targets import target_errors

    with contextlib.suppress(SourceError):
        return list(target_errors(selection.engine, selection.patches, waiting))
    return []


def _state_of(
    runtime: Runtime, selection: Selection, patch: Patch, errors: list[DlpatchError], is_armed: bool
) -> tuple[State, str]:
    """Returns the state of a patch, and why it is in that state."""
    if runtime.patcher.is_applied(patch):
        if runtime.patcher.attributes.is_overwritten(patch):
            return "applied", "other code has since put its own value over it"
        return "applied", patch.reason
    if patch in selection.skipped:
        return "skipped", selection.skipped[patch]
    for error in reversed(errors):
        # An error that names no patch, such as drift, counts for all of them.
        if patch.id in getattr(error, "patch_ids", (patch.id,)):
            return "failed", str(error)
    if not is_armed:
        return "skipped", "reverted; dlpatch.apply() brings it back"
    module = selection.waits_for(patch) if patch.engine in sys.modules else patch.engine
    if module is not None and not runtime.hook.is_ready(module):
        return "pending", f"{module} is not imported yet"
    if errors:
        return "skipped", "not applied, because another patch of the engine failed"
    if (
        not is_importing(patch.module)
        and not runtime.is_passive
        and patch in selection.patches
        and runtime.engine(patch.engine).is_in_effect
    ):
        return (
            "failed",
            f"{module} was loaded past the import system, so dlpatch never saw it; dlpatch.apply() patches "
            "it",
        )
    return "pending", "the module that declares it is still being imported"


def _add_torch_warning(report: Report, selection: Selection) -> None:
    """Warns of a torch that this release of the engine was not tried with."""
    if not selection.uses_adapter or selection.version is None:
        return
    from dlpatch.releases.catalogue import torch_warning

    torch = installed_version("torch")
    if warning := torch and torch_warning(selection.engine, selection.version, selection.choice.name, torch):
        report.warnings.append(warning)


def _record(patch: Patch, state: State, detail: str) -> PatchRecord:
    target = f"{patch.target} -> {patch.function}" if patch.kind == "model" else str(patch.target)
    return PatchRecord(patch.id, target, state, detail, patch.remove_when)
