"""Carries the driver's patches to Ray workers, and refuses a worker that differs from the driver."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dlpatch.base.modules import is_importable_by_children, locate
from dlpatch.errors import DlpatchError, DriftError
from dlpatch.runtime.children import state

if TYPE_CHECKING:
    from dlpatch.runtime.selection import Selection

__all__ = ["check_against_driver", "runtime_env", "worker_variables"]


def worker_variables() -> dict[str, str]:
    """The variables that give a worker on any machine this process's patches. Empty when there are none."""
    from dlpatch.runtime import selection
    from dlpatch.runtime.activation import runtime

    if state.VARIABLE not in os.environ:
        return {}
    selections = dict(runtime.selections)
    for engine in set(runtime.family.armed_engines) - selections.keys():
        # An engine that cannot be patched says so if it is ever imported.
        with contextlib.suppress(DlpatchError), runtime.selecting():
            if locate(engine) is not None:
                runtime.family.load_packs(engine)
                selections[engine] = selection.select(engine, runtime.family.choice_for(engine))
    bequest = runtime.family.bequest()
    bequest.driver = {engine: (chosen.version, _digests(chosen)) for engine, chosen in selections.items()}
    variables = {name: value for name, value in os.environ.items() if "DLPATCH_" in name}
    variables.update({name: os.environ[name] for name in bequest.simulator_variables if name in os.environ})
    # Ray fills in the node's own value.
    path = os.pathsep.join([state.SITE_FOLDER, "${PYTHONPATH}"])
    return {**variables, state.VARIABLE: bequest.dump(), "PYTHONPATH": path}


def runtime_env(given: Mapping[str, Any] | None = None, *, for_job: bool = True) -> dict[str, Any]:
    """A Ray `runtime_env` for a job or an actor: the given one, and what its workers need of dlpatch."""
    result = dict(given or {})
    ours, theirs = worker_variables(), dict(result.get("env_vars") or {})
    if not ours:
        return result
    if "PYTHONPATH" in theirs:
        ours["PYTHONPATH"] = os.pathsep.join([state.SITE_FOLDER, theirs.pop("PYTHONPATH")])
    theirs.pop(state.VARIABLE, None)
    result["env_vars"] = {**ours, **theirs}
    if for_job:
        # For a node on which dlpatch is installed at another path than the one in PYTHONPATH.
        result.setdefault("worker_process_setup_hook", "_dlpatch_entry.join")
    return result


def check_against_driver(selection: Selection, inherited: state.Heritage) -> None:
    """In a worker, raises `DriftError` naming each difference from the driver."""
    if selection.engine not in inherited.driver:
        return
    version, theirs = inherited.driver[selection.engine]
    ours = _digests(selection)
    why_not = {patch.id: f" ({reason})" for patch, reason in selection.skipped.items()}
    differences = [
        *(f"{name} applies only in the driver{why_not.get(name, '')}" for name in theirs if name not in ours),
        *(f"{name} applies only in the worker" for name in ours if name not in theirs),
        *(f"{name} has other code" for name in ours if ours[name] != theirs.get(name, ours[name])),
    ]
    if version != selection.version:
        differences.insert(0, f"it has {selection.engine} {selection.version} and the driver {version}")
    if differences:
        raise DriftError(
            f"the worker on {socket.gethostname()} differs from the driver: {'; '.join(differences)}. "
            f"Install the same {selection.engine}, dlpatch and packs on every node."
        )


def _digests(selection: Selection) -> dict[str, str]:
    """A digest of the file that declares each patch that can reach a worker, by id."""
    by_module = {}
    for module in {patch.module for patch in selection.patches if is_importable_by_children(patch.module)}:
        try:
            with open(str(sys.modules[module].__file__), "rb") as file:
                by_module[module] = hashlib.sha256(file.read()).hexdigest()[:8]
        except OSError:
            by_module[module] = ""
    return {patch.id: by_module[patch.module] for patch in selection.patches if patch.module in by_module}
