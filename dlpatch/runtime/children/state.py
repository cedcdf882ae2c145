"""The state that a process hands to its children, through the environment."""

from __future__ import annotations

import json
import os
from collections.abc import MutableMapping

import _dlpatch_entry
from _dlpatch_entry import CHILD_STATE_VARIABLE
from dlpatch.errors import ConfigurationError

__all__ = ["SITE_FOLDER", "ChildState", "export", "unexport"]

#: Holds the `sitecustomize` that makes a new interpreter import dlpatch.
SITE_FOLDER = os.path.join(os.path.dirname(_dlpatch_entry.__file__), "site")

# `unexport` restores an empty PYTHONPATH as empty, and an unset one as unset.
_pythonpath_was_empty = False


class ChildState:
    """The child state is all that a new process needs in order to apply the same patches as its parent.

    It is not a dataclass, because importing `dataclasses` would make `import dlpatch` much slower.
    """

    def __init__(self) -> None:
        #: The armed engines. `sitecustomize` reads this key in a child that cannot import dlpatch.
        self.engines: list[str] = []
        #: The engines that stay unpatched. A child arms all others, so that its own packs work.
        self.reverted: list[str] = []
        #: The vendor's name, whether it was named, and why it was chosen.
        self.vendor: tuple[str, bool, str] | None = None
        #: DLPATCH_VENDOR at the time. A child that is given another value takes that instead.
        self.vendor_variable: str | None = None
        #: The names of the variables with which `run --simulate` set up a simulator.
        self.simulator_variables: list[str] = []
        #: The user's values of the vendor's variables. A worker that lacks one takes it from here.
        self.user_variables: dict[str, str] = {}
        #: The vendor's variables that dlpatch has put into the environment, and takes out at `revert`.
        self.set_variables: dict[str, str] = {}
        #: The file of each module that declares patches, and the engines that they are for.
        self.modules: dict[str, tuple[str, list[str]]] = {}
        #: The items of DLPATCH_ENABLE and DLPATCH_DISABLE that are known to match a pack or a patch.
        self.checked_patterns: list[str] = []
        #: Checksums of the lines that have been logged, so that children do not repeat them.
        self.logged_lines: list[str] = []
        #: For a Ray worker: each engine's version in the driver, and a digest of each of its patches.
        self.driver: dict[str, tuple[str | None, dict[str, str]]] = {}

    def copy(self) -> ChildState:
        return self.parse(self.dump())

    def dump(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> ChildState:
        """Reads what `dump` wrote. Raises `ConfigurationError` for any other text."""
        state = cls()
        try:
            fields = json.loads(text)
        except ValueError:
            fields = None
        if not isinstance(fields, dict) or fields.keys() - vars(state).keys():
            raise ConfigurationError(
                f"Cannot read {CHILD_STATE_VARIABLE}, in which a parent process hands down its patches. "
                "Use one version of dlpatch in all processes, or unset the variable."
            )
        vars(state).update(fields)
        return state


def export(state: ChildState, environment: MutableMapping[str, str] = os.environ) -> None:
    """Puts the state, and the `sitecustomize` that reads it, into an environment."""
    global _pythonpath_was_empty
    environment[CHILD_STATE_VARIABLE] = state.dump()
    before = environment.get("PYTHONPATH")
    if before is None or before.split(os.pathsep)[0] != SITE_FOLDER:
        environment["PYTHONPATH"] = os.pathsep.join([SITE_FOLDER, *_other_entries(before)])
        _pythonpath_was_empty = before == ""


def unexport() -> None:
    """Takes out what `export` put in, and keeps what the program has changed since."""
    os.environ.pop(CHILD_STATE_VARIABLE, None)
    path = os.environ.get("PYTHONPATH", "")
    if SITE_FOLDER in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(_other_entries(path))
        if not os.environ["PYTHONPATH"] and not _pythonpath_was_empty:
            del os.environ["PYTHONPATH"]


def _other_entries(path: str | None) -> list[str]:
    return [entry for entry in path.split(os.pathsep) if entry != SITE_FOLDER] if path else []
