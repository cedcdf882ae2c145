"""The version matrix, as releases.toml states it."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dlpatch.base.toml import read_toml

DATA_FILE = Path(__file__).with_name("releases.toml")

EVIDENCE = {
    "hardware": "ran on the device",
    "simulated": "real engine and real vendor library over a simulated runtime; never run on the device",
    "contract": "ran against our own stand-in for the vendor library; never run on the device",
    "static": "seams only; not run",
}


@dataclass(frozen=True)
class Cell:
    """How one release was verified with one vendor, and with which torch versions (preferred first)."""

    evidence: str = "static"
    torch: Sequence[str] = ()


@dataclass(frozen=True)
class Engine:
    name: str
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
    """Requirements, and the installs that they apply to. A selector that is left out matches all."""

    engine: str | None = None
    versions: str = ""
    vendor: str | None = None
    torch: str = ""
    packages: Sequence[str] = ()
    without_dependencies: Sequence[str] = ()
    beside_torch: Sequence[str] = ()

    def applies(self, engine: str, version: str, vendor: str, torch: str) -> bool:
        return (
            self.engine in (None, engine)
            and self.vendor in (None, vendor)
            and SpecifierSet(self.versions).contains(version, prereleases=True)
            and SpecifierSet(self.torch).contains(torch, prereleases=True)
        )


@dataclass(frozen=True)
class Matrix:
    default_torch: str
    vendors: Sequence[str]
    engines: Mapping[str, Engine]
    needs: Sequence[Needs]

    def tried_torch(self, engine: str, version: str, vendor: str) -> Sequence[str]:
        """The torch versions of this cell, else of the vendor's newest cell that ran, else the default."""
        known = self.engines[engine]
        cells = (known.cell(release, vendor) for release in (version, *reversed(list(known.releases))))
        return next((cell.torch for cell in cells if cell.torch), (self.default_torch,))


@functools.cache
def load_matrix() -> Matrix:
    data = read_toml(DATA_FILE)
    return Matrix(
        default_torch=data["default_torch"],
        vendors=data["vendors"],
        engines={name: _engine(name, **table) for name, table in data["engines"].items()},
        needs=[Needs(**table) for table in data["needs"]],
    )


def torch_warning(engine: str, version: str, vendor: str, torch: str) -> str | None:
    """What to tell a user whose torch was not tried with this release, if anything."""
    matrix = load_matrix()
    if engine not in matrix.engines:
        return None
    tried = matrix.tried_torch(engine, version, vendor)
    if Version(Version(torch).base_version) in map(Version, tried):
        return None
    return f"{engine} {version} on {vendor} has not been tried with torch {torch} (tried: {', '.join(tried)})"


def _engine(
    name: str,
    releases: dict[str, dict[str, Any]],
    kept_out: dict[str, list[str]] | None = None,
    runs_without_compiled_files: bool = False,
) -> Engine:
    cells = {
        version: {vendor: Cell(**cell) for vendor, cell in releases[version].items()}
        for version in sorted(releases, key=Version)
    }
    return Engine(name, cells, kept_out or {}, runs_without_compiled_files)
