"""Loads the version matrix from releases.toml and evidence.toml."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dlpatch.base.toml import read_toml

__all__ = [
    "EVIDENCE",
    "EVIDENCE_FILE",
    "Cell",
    "Engine",
    "Matrix",
    "Needs",
    "Window",
    "load_matrix",
    "torch_warning",
]

_RELEASES_FILE = Path(__file__).with_name("releases.toml")
EVIDENCE_FILE = Path(__file__).with_name("evidence.toml")

#: The kinds of evidence with their meanings, the strongest first.
EVIDENCE = {
    "hardware": "ran on the device",
    "simulated": "real engine and real vendor library over a simulated runtime; never run on the device",
    "contract": "ran against our own stand-in for the vendor library; never run on the device",
    "static": "seams only; no run is on record",
}


@dataclass(frozen=True)
class Cell:
    """A cell says how one release was verified with one vendor, and with which torch versions."""

    evidence: str = "static"
    torch: Sequence[str] = ()  # the preferred one first
    cards: Sequence[str] = ()  # the names of the real cards that it ran on


@dataclass(frozen=True)
class Window:
    """A support window holds the newest `size` releases of an engine, and none older than `oldest`."""

    size: int
    oldest: str

    @property
    def rule(self) -> str:
        return f"the newest {self.size} releases, and none older than {self.oldest}"


@dataclass(frozen=True)
class Engine:
    """This holds the supported releases of one engine."""

    name: str
    window: Window
    releases: Mapping[str, Mapping[str, Cell]]  # version -> vendor -> cell, oldest first
    kept_out: Mapping[str, Sequence[str]]  # version -> the seams that keep it out
    runs_without_compiled_files: bool = False

    @property
    def newest(self) -> str:
        return max(self.releases, key=Version)

    def cell(self, version: str, vendor: str) -> Cell:
        return self.releases.get(version, {}).get(vendor, Cell())


@dataclass(frozen=True)
class Needs:
    """This lists requirements, and selects the installs that need them. A missing selector matches all."""

    engine: str | None = None
    versions: str = ""
    torch: str = ""
    packages: Sequence[str] = ()
    without_dependencies: Sequence[str] = ()
    beside_torch: Sequence[str] = ()

    def applies(self, engine: str, version: str, torch: str) -> bool:
        return (
            self.engine in (None, engine)
            and SpecifierSet(self.versions).contains(version, prereleases=True)
            and SpecifierSet(self.torch).contains(torch, prereleases=True)
        )


@dataclass(frozen=True)
class Matrix:
    """The matrix holds every engine's releases for every vendor, and what each needs installed."""

    default_torch: str
    vendors: Sequence[str]
    engines: Mapping[str, Engine]
    needs: Sequence[Needs]

    def tried_torch(self, engine: str, version: str, vendor: str) -> Sequence[str]:
        """Returns the cell's torch versions, else those of the vendor's newest cell, else the default."""
        known = self.engines[engine]
        cells = (known.cell(release, vendor) for release in (version, *reversed(list(known.releases))))
        return next((cell.torch for cell in cells if cell.torch), (self.default_torch,))


@functools.cache
def load_matrix() -> Matrix:
    data, cells = read_toml(_RELEASES_FILE), read_toml(EVIDENCE_FILE)
    return Matrix(
        default_torch=data["default_torch"],
        vendors=data["vendors"],
        engines={
            name: _engine(name, cells.get(name, {}), **table) for name, table in data["engines"].items()
        },
        needs=[Needs(**table) for table in data["needs"]],
    )


def torch_warning(engine: str, version: str, vendor: str, torch: str) -> str | None:
    """Returns a warning if this torch was not tried with this release and vendor, or else None."""
    matrix = load_matrix()
    if engine not in matrix.engines:
        return None
    tried = matrix.tried_torch(engine, version, vendor)
    if Version(Version(torch).base_version) in map(Version, tried):
        return None
    return (
        f"{engine} {version} on {vendor} has not been tried with torch {torch}. "
        f"If it fails, use torch {' or '.join(tried)}."
    )


def _engine(
    name: str,
    cells: dict[str, dict[str, Any]],
    window: dict[str, Any],
    releases: list[str],
    kept_out: dict[str, list[str]] | None = None,
    runs_without_compiled_files: bool = False,
) -> Engine:
    by_version = {
        version: {vendor: Cell(**cell) for vendor, cell in cells.get(version, {}).items()}
        for version in sorted(releases, key=Version)
    }
    return Engine(name, Window(**window), by_version, kept_out or {}, runs_without_compiled_files)
