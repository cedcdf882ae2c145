"""Fills a `Report`. Errors are recorded in it, never raised."""

from __future__ import annotations

import contextlib
import platform
import sys
from collections.abc import Iterator

from dlpatch.base import plugins
from dlpatch.base.modules import locate
from dlpatch.base.versions import installed_version
from dlpatch.errors import DlpatchError
from dlpatch.packs import registry
from dlpatch.packs.patch import Patch
from dlpatch.runtime import selection
from dlpatch.runtime.activation import Runtime
from dlpatch.runtime.report import EngineRecord, PatchRecord, Report, State
from dlpatch.runtime.selection import Selection
from dlpatch.runtime.startup_log import driver_of

__all__ = ["survey"]


def survey(runtime: Runtime, engines: list[str] | None) -> Report:
    """A report on these engines, or on all."""
    report = Report(versions={"python": platform.python_version()})
    with runtime.selecting():
        with _recording(report):
            runtime.family.load_packs(None)
        _add_vendor(report, runtime)
        for engine in runtime.family.engines() if engines is None else engines:
            _add_engine(report, runtime, engine)
        if engines is None:
            with _recording(report):
                runtime.family.check_patterns()
    return report


@contextlib.contextmanager
def _recording(report: Report) -> Iterator[list[DlpatchError]]:
    caught: list[DlpatchError] = []
    try:
        yield caught
    except DlpatchError as error:
        caught.append(error)
        if str(error) not in report.errors:
            report.errors.append(str(error))


def _add_vendor(report: Report, runtime: Runtime) -> None:
    from dlpatch.vendors import journal

    with _recording(report):
        for name in ("dlpatch", "torch"):
            report.versions[name] = installed_version(name) or "not installed"
    with _recording(report):
        choice = runtime.family.choice()
        report.vendor, report.vendor_detail = choice.name, choice.why
        if choice.vendor is not None:
            report.fallbacks = [fallback._asdict() for fallback in journal.read(choice.name)]
            report.versions.update(choice.vendor.facts())
            report.warnings.extend(choice.vendor.caveats())


def _add_engine(report: Report, runtime: Runtime, engine: str) -> None:
    is_armed = runtime.is_passive or runtime.family.heritage.is_armed(engine)
    errors = list(runtime.failures.by_engine.get(engine, ()))
    report.errors.extend(dict.fromkeys(str(error) for error in errors if str(error) not in report.errors))
    active = runtime.selections.get(engine)
    if active is None and locate(engine) is None:
        report.engines.append(EngineRecord(engine, None, "not installed"))
        patches = (p for p in _declared(engine) if not registry.is_built_in(p.module))
        report.patches += [_record(patch, "skipped", f"{engine} is not installed") for patch in patches]
        return
    chosen = active
    if active is None or set(_declared(engine)) - {*active.patches, *active.skipped}:
        with _recording(report) as caught:
            runtime.family.load_packs(engine)
            chosen = selection.select(engine, runtime.family.choice_for(engine))
            if is_armed:
                selection.check(chosen)
        errors += caught
    if chosen is None:
        report.engines.append(EngineRecord(engine, None, "cannot be patched"))
        report.patches += [_record(patch, "failed", str(errors[-1])) for patch in _declared(engine)]
        return
    report.engines.append(
        EngineRecord(engine, chosen.version, driver_of(chosen) if is_armed else "not patched")
    )
    report.warnings += [*chosen.warnings, *_torch_warnings(report, chosen)]
    for patch in _declared(engine):
        report.patches.append(_record(patch, *_state(runtime, chosen, patch, errors, is_armed)))


def _state(
    runtime: Runtime, chosen: Selection, patch: Patch, errors: list[DlpatchError], is_armed: bool
) -> tuple[State, str]:
    if runtime.patcher.is_applied(patch):
        is_covered = runtime.patcher.attributes.is_overwritten(patch)
        return "applied", "other code has since put its own value over it" if is_covered else patch.reason
    if patch in chosen.skipped:
        return "skipped", chosen.skipped[patch]
    for error in reversed(errors):
        # An error that names no patch, such as drift, is the fault of them all.
        if patch.id in getattr(error, "patch_ids", (patch.id,)):
            return "failed", str(error)
    if not is_armed:
        return "skipped", "reverted; dlpatch.apply() brings it back"
    module = chosen.waits_for(patch) if patch.engine in sys.modules else patch.engine
    if module is not None and not runtime.hook.is_ready(module):
        return "pending", f"{module} is not imported yet"
    if errors:
        return "skipped", "held back, because another patch of the engine failed"
    return "pending", "the module that declares it is still being imported"


def _torch_warnings(report: Report, chosen: Selection) -> list[str]:
    if not chosen.drives or chosen.version is None or chosen.engine not in plugins.adapters():
        return []
    from dlpatch.releases.catalogue import torch_warning

    with _recording(report):
        torch = installed_version("torch")
        warning = torch and torch_warning(chosen.engine, chosen.version, chosen.vendor, torch)
        return [warning] if warning else []
    return []


def _declared(engine: str) -> list[Patch]:
    return [patch for pack in registry.packs(engine) for patch in pack.patches]


def _record(patch: Patch, state: State, detail: str) -> PatchRecord:
    target = f"{patch.target} -> {patch.function}" if patch.kind == "model" else str(patch.target)
    return PatchRecord(patch.id, target, state, detail)
