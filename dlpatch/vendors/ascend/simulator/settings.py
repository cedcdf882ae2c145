"""What is simulated. Every process reads it from the environment."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from dlpatch import env
from dlpatch.errors import VendorError

__all__ = ["CANN_VERSION", "CHIP_VARIABLE", "SOC_NAMES", "Settings", "from_environment", "parse"]

#: `--simulate` sets it for the command that it starts. Users do not.
CHIP_VARIABLE = "DLPATCH_SIMULATOR"
SOC_NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9382", "310P": "Ascend310P3"}
CANN_VERSION = "8.5.0"

_MAX_DEVICES = 16
_OPTIONS = "devices=1..16, memory=GiB of each, refuse_mixed_batch=0|1, counts=FOLDER"


@dataclass(frozen=True)
class Settings:
    """The simulated chip, and the options from DLPATCH_SIMULATOR_OPTIONS."""

    chip: str
    devices: int = 2
    memory_gib: float = 2.0
    #: None: refuse where the chip or the torch_npu release would.
    refuse_mixed_batch: bool | None = None
    counts_folder: Path | None = None


def chip_named(name: str) -> str:
    chip = name.strip().upper()
    if chip not in SOC_NAMES:
        raise VendorError(f"The simulator has no chip {name!r}. Choose one of {', '.join(SOC_NAMES)}.")
    return chip


def from_environment() -> Settings | None:
    """Returns None unless the simulator was asked for. Raises `VendorError` for a bad value."""
    chip = os.environ.get(CHIP_VARIABLE, "").strip()
    return parse(chip, env.SIMULATOR_OPTIONS.text() or "") if chip else None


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
    if name == "counts" and value:
        return replace(settings, counts_folder=Path(value))
    raise ValueError(name)
