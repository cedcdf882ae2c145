"""Binding a rank to its NPU also moves it to the cores near that card."""

import os

from dlpatch.vendors.ascend import affinity, vendor


def test_a_rank_runs_near_its_card_until_the_host_is_released(device, monkeypatch):
    given = os.sched_getaffinity(0)
    monkeypatch.setattr(affinity, "_FEWEST_CORES", 1)
    monkeypatch.setattr(affinity, "near_cores", lambda chip, logical_id: {max(given) + logical_id})
    try:
        device.bind(0)
        assert os.sched_getaffinity(0) == {max(given)}
    finally:
        vendor.release_host()
    assert os.sched_getaffinity(0) == given
