"""What is simulated. Every process reads it from the environment."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from dlpatch import env
from dlpatch.errors import VendorError

__all__ = [
    "CANN_VARIABLE",
    "CANN_VERSIONS",
    "CHIP_VARIABLE",
    "SOC_NAMES",
    "Settings",
    "cann_named",
    "from_environment",
    "parse",
]

#: `--simulate` sets these for the command that it starts. Users do not.
CHIP_VARIABLE = "DLPATCH_SIMULATOR"
CANN_VARIABLE = "DLPATCH_SIMULATOR_CANN"
SOC_NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9382", "310P": "Ascend310P3"}
#: What `--cann` takes, and the version that the stand-in then reports.
CANN_VERSIONS = {"8.3": "8.3.RC1", "8.5": "8.5.0", "9": "9.0.0", "9.1": "9.1.0"}

_MAX_DEVICES = 16
_OPTIONS = (
    "devices=1..16, memory=GiB of each, refuse_mixed_batch=0|1, counts=FOLDER, "
    "graph_streams=N, old_driver=0|1"
)


@dataclass(frozen=True)
class Settings:
    """The simulated chip and CANN, and the options from DLPATCH_SIMULATOR_OPTIONS."""

    chip: str
    devices: int = 2
    memory_gib: float = 2.0
    #: None: refuse where the chip or the torch_npu release would.
    refuse_mixed_batch: bool | None = None
    counts_folder: Path | None = None
    #: How many graphs can exist at once before a capture finds no stream. -1: any number.
    graph_streams: int = -1
    #: Every capture fails, as it may on a driver before 25.5.1.
    old_driver: bool = False
    cann: str = CANN_VERSIONS["8.5"]

    @property
    def cann_release(self) -> tuple[int, int]:
        major, minor, _ = self.cann.split(".")
        return int(major), int(minor)


def cann_named(name: str) -> str:
    """Returns the whole version for one that may lack its last parts."""
    for version in CANN_VERSIONS.values():
        if f"{version}.".startswith(f"{name.strip().upper()}.") and name.strip() != "8":
            return version
    raise VendorError(f"The simulator has no CANN {name!r}. Choose one of {', '.join(CANN_VERSIONS)}.")


def chip_named(name: str) -> str:
    chip = name.strip().upper()
    if chip not in SOC_NAMES:
        raise VendorError(f"The simulator has no chip {name!r}. Choose one of {', '.join(SOC_NAMES)}.")
    return chip


def from_environment() -> Settings | None:
    """Returns None unless the simulator was asked for. Raises `VendorError` for a bad value."""
    chip = os.environ.get(CHIP_VARIABLE, "").strip()
    if not chip:
        return None
    settings = parse(chip, env.SIMULATOR_OPTIONS.text() or "")
    return replace(settings, cann=cann_named(os.environ.get(CANN_VARIABLE) or settings.cann))


def parse(chip: str, options: str) -> Settings:
    settings = Settings(chip_named(chip))
    for option in filter(None, map(str.strip, options.split(","))):
        name, _, value = option.partition("=")
        try:
            settings = _with_option(settings, name.strip().lower(), value.strip())
        except ValueError:
            raise VendorError(
                f"{env.SIMULATOR_OPTIONS.name} holds {option!r}. It takes {_OPTIONS}."
            ) from None
    return settings


def _with_option(settings: Settings, name: str, value: str) -> Settings:
    if name == "devices" and 1 <= int(value) <= _MAX_DEVICES:
        return replace(settings, devices=int(value))
    if name == "memory" and 0 < float(value) < 2**20:
        return replace(settings, memory_gib=float(value))
    if name == "refuse_mixed_batch" and value in ("0", "1"):
        return replace(settings, refuse_mixed_batch=value == "1")
    if name == "graph_streams" and 0 <= int(value) < 2**20:
        return replace(settings, graph_streams=int(value))
    if name == "old_driver" and value in ("0", "1"):
        return replace(settings, old_driver=value == "1")
    if name == "counts" and value:
        return replace(settings, counts_folder=Path(value))
    raise ValueError(name)
