"""The chips and the releases of CANN whose limits dlpatch knows."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cache

from dlpatch.errors import VendorError
from dlpatch.kernels.limits import Limits

__all__ = ["CHIPS", "RELEASES", "Chip", "Release", "chip_of", "is_known", "release_of"]

#: The first two numbers of a version of CANN.
Release = tuple[int, int]
RELEASES: tuple[Release, ...] = ((8, 3), (8, 5), (9, 0), (9, 1))


@dataclass(frozen=True)
class Chip:
    """One family of Ascend chips, with the limits that the engines obey."""

    name: str
    #: Matches the name that CANN gives the SoC.
    soc_pattern: str
    limits: Limits


A2 = Chip(
    name="A2",
    soc_pattern=r"Ascend910B\d.*",
    limits=Limits(
        dtypes=("bfloat16", "float16"),
        # Prefill takes multiples of 128 up to 512; decode takes those too.
        block_sizes=(128, 256, 384, 512),
        captures_graphs=True,
        max_graph_context=262144,
        int8_latent_layout="nz",
    ),
)
A3 = replace(A2, name="A3", soc_pattern=r"Ascend910_93\d+.*")
ATLAS_310P = Chip(
    name="310P",
    soc_pattern=r"Ascend310P\d.*",
    limits=Limits(dtypes=("float16",), block_sizes=(128, 16, 32, 64, 256), cached_prefill_runs_alone=True),
)
CHIPS = (A2, A3, ATLAS_310P)


def _numbers(cann_version: str) -> Release:
    numbers = re.match(r"(\d+)\.(\d+)", cann_version.strip())
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)


@cache
def is_known(cann_version: str) -> bool:
    """Says whether the version is of one of the releases. The last stands for its whole major version."""
    return _numbers(cann_version) in RELEASES or _numbers(cann_version)[0] == RELEASES[-1][0]


@cache
def release_of(cann_version: str) -> Release:
    """Returns the release whose limits hold for this version of CANN.

    The kernels' limits only widen from one release to the next, so an unknown version gets the first.
    """
    return min(_numbers(cann_version), RELEASES[-1]) if is_known(cann_version) else RELEASES[0]


def chip_of(soc_name: str) -> Chip:
    """Returns the chip that CANN names so. Raises `VendorError` for an unknown one."""
    for chip in CHIPS:
        if re.fullmatch(chip.soc_pattern, soc_name):
            return chip
    known = ", ".join(chip.name for chip in CHIPS)
    raise VendorError(
        f"This Ascend chip is {soc_name}, and dlpatch knows the limits of {known} only. "
        "Use DLPATCH_VENDOR=cpu, or add the chip to dlpatch/vendors/ascend/chips.py."
    )
