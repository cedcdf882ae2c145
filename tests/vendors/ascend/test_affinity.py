"""Ranks are bound to the cores near their card, by what a stand-in for npu-smi prints."""

import os
import threading

import pytest

from dlpatch.vendors.ascend import affinity, chips

HEADER = "\tNPU ID        Chip ID        Chip Logic ID        Chip Name"
A2_CORES = ["144-167", "144-167", "96-119", "96-119", "0-23", "0-23", "48-59,64-75", "48-59,64-75"]


def mapping(cards, chips_each=1):
    """Returns the table of `npu-smi info -m`, in which each card also has a controller without an id."""
    lines = [HEADER]
    for place, card in enumerate(cards):
        lines += [
            f"\t{card}   {chip}   {place * chips_each + chip}   Ascend 910B3" for chip in range(chips_each)
        ]
        lines.append(f"\t{card}   {chips_each}   -   Mcu")
    return "\n".join(lines)


def topology(cores):
    rows = [f"NPU{card}       X    HCCS    {near}  " for card, near in cores.items()]
    return "\n".join(["\t   NPU0   NPU1   CPU Affinity", *rows, "", "Legend:", "  X = Self"])


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Puts an npu-smi with these two answers on PATH."""

    def set_up(cards, topo):
        (tmp_path / "-m").write_text(cards)
        (tmp_path / "-t").write_text(topo)
        (tmp_path / "npu-smi").write_text(f'#!/bin/sh\ncat "{tmp_path}/$2"\n')
        (tmp_path / "npu-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.defpath}")
    for name in (affinity.AFFINITY_VARIABLE, "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    affinity._npu_smi.cache_clear()
    yield set_up
    affinity.release()
    affinity._npu_smi.cache_clear()


@pytest.fixture
def cores(monkeypatch):
    """Stands in for the scheduler of a host with 192 cores, and returns the process's mask."""
    mask = set(range(192))

    def move(thread, new):
        mask.clear()
        mask.update(new)

    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask))
    monkeypatch.setattr(os, "sched_setaffinity", move)
    return mask


@pytest.fixture
def a2(cores, host):
    host(mapping(range(8)), topology(dict(enumerate(A2_CORES))))


def test_a_rank_goes_near_its_visible_device_and_comes_back(a2, cores, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "2,6")
    affinity.bind_near(chips.A2, 0)
    assert cores == set(range(96, 120))
    # So does a child that has inherited these cores, and takes another device.
    affinity.bind_near(chips.A2, 1)
    assert cores == {*range(48, 60), *range(64, 76)}
    affinity.release()
    assert cores == set(range(192))


@pytest.mark.parametrize(
    ("given", "bound"), [(range(16, 100), range(16, 24)), (range(22, 100), range(22, 100))]
)
def test_it_stays_within_its_cores_and_is_not_squeezed(a2, cores, given, bound):
    cores.intersection_update(given)
    affinity.bind_near(chips.A2, 4)
    assert cores == set(bound)


def test_the_users_own_binding_is_left_alone(a2, cores, monkeypatch):
    monkeypatch.setenv("CPU_AFFINITY_CONF", "0")
    assert affinity.bind_near(chips.A2, 0) is None and len(cores) == 192


@pytest.mark.parametrize(
    ("chip", "cards", "topo", "near"),
    [
        (chips.A2, mapping([2, 5]), topology({2: "96-119", 5: "0-23"}), range(24)),
        (chips.A2, mapping([2, 5]), topology({0: "96-119", 1: "0-23"}), range(24)),
        (chips.ATLAS_310P, mapping([1, 4], 2), topology({1: "0-31", 4: "32-63"}), range(32)),
        (chips.A3, mapping(range(8), 2), "   Phy-ID0  Phy-ID1\nPhy-ID0  X  SIO", range(12, 24)),
        (chips.A2, mapping(range(8)), "This device does not support querying topo.", ()),
        (chips.A2, "", "", ()),
    ],
    ids=["container", "renumbered", "two chips a card", "A3", "no topology", "no answer"],
)
def test_other_hosts(cores, host, chip, cards, topo, near):
    host(cards, topo)
    assert affinity.near_cores(chip, 1) == set(near)


def test_threads_that_already_run_are_moved_too(host, monkeypatch):
    given = os.sched_getaffinity(0)
    monkeypatch.setattr(affinity, "_FEWEST_CORES", 1)
    host(mapping([0]), topology({0: str(max(given))}))
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    try:
        affinity.bind_near(chips.A2, 0)
        assert os.sched_getaffinity(thread.native_id) == {max(given)}
        affinity.release()
        assert os.sched_getaffinity(thread.native_id) == given
    finally:
        done.set()
