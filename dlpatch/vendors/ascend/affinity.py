"""Keeps a rank's threads on the cores near its card. Importing this does not import torch."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from functools import cache

from dlpatch.env import logger
from dlpatch.vendors.ascend.chips import A3, Chip

__all__ = ["AFFINITY_VARIABLE", "bind_near", "near_cores", "release"]

#: torch_npu's own binding. A user who sets it, even to 0, has decided.
AFFINITY_VARIABLE = "CPU_AFFINITY_CONF"
#: The cores before and after binding. A child inherits the second, and may choose among the first.
_BINDING_VARIABLE = "_DLPATCH_ASCEND_CORES"
#: A rank keeps its own thread, torch_npu's launch and release threads, and HCCL's busy.
_FEWEST_CORES = 4
_CORE_LIST = re.compile(r"\d+(-\d+)?(,\d+(-\d+)?)*")


def bind_near(chip: Chip, index: int) -> set[int] | None:
    """Moves this process to those of its cores that are near the visible device `index`, and returns them.

    If they are unknown or too few, it runs on all the cores that it was given, and the result is None.
    """
    if AFFINITY_VARIABLE in os.environ:
        return None
    given = _given_cores()
    cores = near_cores(chip, _logical_id(index)) & given
    if len(cores) < _FEWEST_CORES:
        logger.debug("Only %d of the given cores are known to be near NPU %d.", len(cores), index)
        release()
        return None
    if cores != os.sched_getaffinity(0):
        _move_threads(cores)
        os.environ[_BINDING_VARIABLE] = f"{_as_text(given)};{_as_text(cores)}"
        logger.info("The rank on NPU %d runs on the cores %s, which are near it.", index, _as_text(cores))
    return cores


def release() -> None:
    """Gives the process back the cores that it had before `bind_near`, unless someone has moved it since."""
    if (given := _given_cores()) != os.sched_getaffinity(0):
        _move_threads(given)
    os.environ.pop(_BINDING_VARIABLE, None)


def near_cores(chip: Chip, logical_id: int) -> set[int]:
    """Returns the host's cores that are near a device. The result is empty if npu-smi does not tell."""
    cards = _cards()
    if logical_id not in cards:
        return set()
    rows = re.findall(r"(?m)^NPU(\d+)\s.*?(\d[\d, -]*)$", _npu_smi("-t", "topo"))
    near = {int(number): _parse(cores.replace(" ", "")) for number, cores in rows}
    if near:
        # In a container the logical ids start from 0 again, while the rows may keep the cards' numbers.
        return near.get(cards[logical_id] if set(cards.values()) <= set(near) else logical_id, set())
    if chip is not A3:
        return set()
    # A3 reports no affinity. torch_npu deals the host's cores out in the order of the devices, too.
    share = (os.cpu_count() or 0) // len(cards)
    place = sorted(cards).index(logical_id)
    return set(range(place * share, (place + 1) * share))


def _given_cores() -> set[int]:
    given, _, bound = os.environ.get(_BINDING_VARIABLE, "").partition(";")
    present = os.sched_getaffinity(0)
    return _parse(given) if _parse(bound) == present else present


def _logical_id(index: int) -> int:
    # CANN numbers the visible devices from 0, and takes the list only in rising order.
    visible = re.findall(r"\d+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))
    return int(visible[index]) if index < len(visible) else index


def _cards() -> dict[int, int]:
    """Returns the number of the card that each logical device is on."""
    header, *rows = _npu_smi("-m").strip().splitlines() or [""]
    columns = re.split(r"\s{2,}", header)
    devices = [dict(zip(columns, row.split(), strict=False)) for row in rows]
    pairs = [(device.get("Chip Logic ID", ""), device.get("NPU ID", "")) for device in devices]
    return {int(logical): int(card) for logical, card in pairs if logical.isdigit() and card.isdigit()}


@cache
def _npu_smi(*arguments: str) -> str:
    """Returns what `npu-smi info` prints, or nothing if it is missing or fails."""
    command, variables = ["npu-smi", "info", *arguments], {**os.environ, "LC_ALL": "C"}
    try:
        done = subprocess.run(command, capture_output=True, env=variables, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        logger.debug("%s failed: %s", " ".join(command), error)
        return ""
    return "\n".join(line.strip() for line in done.stdout.decode(errors="replace").splitlines())


def _move_threads(cores: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # It has ended meanwhile, or the cores were taken away.
            os.sched_setaffinity(int(thread), cores)


def _parse(text: str) -> set[int]:
    ranges = (part.partition("-") for part in (text.split(",") if _CORE_LIST.fullmatch(text) else ()))
    return {core for first, _, last in ranges for core in range(int(first), int(last or first) + 1)}


def _as_text(cores: set[int]) -> str:
    firsts = sorted(core for core in cores if core - 1 not in cores)
    lasts = sorted(core for core in cores if core + 1 not in cores)
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
