"""Carries the driver's patches to Ray workers, and refuses a worker that differs from the driver."""

from __future__ import annotations

import hashlib
import os
import socket
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from _dlpatch_entry import CHILD_STATE_VARIABLE, dlpatch_variables
from dlpatch.base.modules import is_importable_by_children
from dlpatch.errors import DriftError
from dlpatch.runtime.children import state

if TYPE_CHECKING:
    from dlpatch.runtime.selection import Selection

__all__ = ["check_against_driver", "runtime_env", "worker_variables"]


def worker_variables(child_state: state.ChildState, selections: Iterable[Selection]) -> dict[str, str]:
    """Adds the driver's selections to the state, and returns the variables that carry it to a worker."""
    child_state.driver = {each.engine: (each.version, _digests(each)) for each in selections}
    simulator = {name: os.environ[name] for name in child_state.simulator_variables if name in os.environ}
    # Ray fills in the node's own value.
    path = os.pathsep.join([state.SITE_FOLDER, "${PYTHONPATH}"])
    # Ray reads some of the vendor's variables itself, before the worker imports an engine.
    vendor = {**child_state.set_variables, **child_state.user_variables}
    own = {CHILD_STATE_VARIABLE: child_state.dump(), "PYTHONPATH": path}
    return {**dlpatch_variables(), **vendor, **simulator, **own}


def runtime_env(given: Mapping[str, Any] | None, variables: Mapping[str, str]) -> dict[str, Any]:
    """Returns a job's `runtime_env` with the workers' variables added. The job's own variables win."""
    result = dict(given or {})
    ours, theirs = dict(variables), dict(result.get("env_vars") or {})
    if "PYTHONPATH" in theirs:
        ours["PYTHONPATH"] = os.pathsep.join([state.SITE_FOLDER, theirs.pop("PYTHONPATH")])
    theirs.pop(CHILD_STATE_VARIABLE, None)
    result["env_vars"] = {**ours, **theirs}
    # A node may have dlpatch at another path than the one in PYTHONPATH.
    result.setdefault("worker_process_setup_hook", "_dlpatch_entry.join")
    return result


def check_against_driver(selection: Selection, inherited: state.ChildState) -> None:
    """Raises `DriftError`, naming each difference between this worker's selection and the driver's."""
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
            f"The worker on {socket.gethostname()} differs from the driver: {'; '.join(differences)}. "
            f"Install the same {selection.engine}, dlpatch and packs on every node."
        )


def _digests(selection: Selection) -> dict[str, str]:
    """Returns a digest of the declaring file for each patch that can reach a worker, by patch id."""
    by_module = {}
    for module in {patch.module for patch in selection.patches if is_importable_by_children(patch.module)}:
        try:
            with open(str(sys.modules[module].__file__), "rb") as file:
                by_module[module] = hashlib.sha256(file.read()).hexdigest()[:8]
        except OSError:
            by_module[module] = ""
    return {patch.id: by_module[patch.module] for patch in selection.patches if patch.module in by_module}
