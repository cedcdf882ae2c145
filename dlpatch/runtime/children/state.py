"""What a process hands to its children, through the environment."""

from __future__ import annotations

import json
import os
from collections.abc import MutableMapping
from dataclasses import dataclass, field

import _dlpatch_entry
from dlpatch.errors import ConfigurationError

__all__ = ["SITE_FOLDER", "VARIABLE", "Heritage", "export", "unexport"]

VARIABLE = "_DLPATCH_HERITAGE"
#: Holds the `sitecustomize` that makes a new interpreter import dlpatch.
SITE_FOLDER = os.path.join(os.path.dirname(_dlpatch_entry.__file__), "site")


@dataclass
class Heritage:
    #: Whether engines are armed, unless `exceptions` lists them.
    armed: bool = False
    exceptions: list[str] = field(default_factory=list)
    #: The armed engines known so far, for a child that cannot even import dlpatch.
    engines: list[str] = field(default_factory=list)
    #: The vendor's name, whether it was named, and why it was chosen.
    vendor: tuple[str, bool, str] | None = None
    #: DLPATCH_VENDOR at the time. A child that is given another value takes that instead.
    vendor_variable: str | None = None
    #: The variables with which `run --simulate` set up a simulator.
    simulator_variables: list[str] = field(default_factory=list)
    #: The file of each module that declares patches, and the engines that they are for.
    modules: dict[str, tuple[str, list[str]]] = field(default_factory=dict)
    #: Items of DLPATCH_ENABLE and DLPATCH_DISABLE that are known to be no typos.
    patterns: list[str] = field(default_factory=list)
    #: Lines that have been logged, so that children do not repeat them.
    said: list[str] = field(default_factory=list)
    #: For a worker on another machine: each engine's version and patches in the driver.
    driver: dict[str, tuple[str | None, dict[str, str]]] = field(default_factory=dict)

    def is_armed(self, engine: str) -> bool:
        return self.armed != (engine in self.exceptions)

    def arm(self, engine: str, armed: bool) -> None:
        self.exceptions = [name for name in self.exceptions if name != engine]
        if armed != self.armed:
            self.exceptions.append(engine)

    def dump(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> Heritage:
        try:
            return cls(**json.loads(text))
        except (TypeError, ValueError) as error:
            raise ConfigurationError(
                f"cannot read {VARIABLE}, in which a parent process hands down its patches ({error}). "
                "Use one version of dlpatch in all processes, or unset the variable."
            ) from None


def export(heritage: Heritage, environment: MutableMapping[str, str] = os.environ) -> None:
    environment[VARIABLE] = heritage.dump()
    before = environment.get("PYTHONPATH")
    if before is None or before.split(os.pathsep)[0] != SITE_FOLDER:
        environment["PYTHONPATH"] = os.pathsep.join([SITE_FOLDER, *_others(before)])
        _was_empty[0] = before == ""


def unexport() -> None:
    """Takes out what `export` put in, and keeps what the program has changed since."""
    os.environ.pop(VARIABLE, None)
    path = os.environ.get("PYTHONPATH", "")
    if SITE_FOLDER in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(_others(path))
        if not os.environ["PYTHONPATH"] and not _was_empty[0]:
            del os.environ["PYTHONPATH"]


_was_empty = [False]


def _others(path: str | None) -> list[str]:
    return [entry for entry in path.split(os.pathsep) if entry != SITE_FOLDER] if path else []
