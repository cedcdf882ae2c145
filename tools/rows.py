"""The rows of the engine suite, from rows.toml. `python -m tools.rows` prints their names as JSON."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlpatch.base.toml import read_toml
from dlpatch.releases.catalogue import load_matrix

__all__ = ["Row", "as_markdown", "load_rows"]

DATA_FILE = Path(__file__).with_name("rows.toml")


@dataclass(frozen=True)
class Row:
    """A row is a standing end-to-end run of one release with one vendor, in an environment of its own."""

    name: str  # ENGINE-VERSION, unless the data file gives another
    engine: str
    version: str  # "newest" in the data file stands for the engine's newest supported release
    vendor: str
    chip: str | None = None  # the chip to simulate
    cann: str | None = None  # the version of CANN to simulate
    stand_ins: bool = False  # the vendor's libraries are stand-ins, and torch is the host's
    torch: str | None = None  # the default is what `dlpatch install` chooses
    pytest_args: Sequence[str] = ()
    test_packages: Sequence[str] = ()  # what only this row's tests need
    in_make_test: bool = False
    short_args: Sequence[str] = ()  # more pytest arguments, for `make test` alone
    max_cold_starts: int = 1  # `make test` fails if the row starts more engine processes from nothing


@functools.cache
def load_rows() -> Sequence[Row]:
    return [_row(**table) for table in read_toml(DATA_FILE)["rows"]]


def as_markdown() -> str:
    """Returns the table of rows for the docs."""
    lines = [["Row of `make matrix`", "Vendor", "Simulated chip", "Also in `make test`"], ["---"] * 4]
    for row in load_rows():
        lines.append([f"`{row.name}`", row.vendor, row.chip or "", "yes" if row.in_make_test else ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _row(engine: str, version: str, name: str | None = None, **fields: Any) -> Row:
    if version == "newest":
        version = load_matrix().engines[engine].newest
    return Row(name or f"{engine}-{version}", engine, version, **fields)


if __name__ == "__main__":
    print(json.dumps([row.name for row in load_rows()]))
