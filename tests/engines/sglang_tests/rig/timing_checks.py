"""The check of patches/generation/timing.py, in the form of `patch_checks`."""

import time

from tests.engines.sglang_tests.rig.patch_checks import fails_with


@fails_with(r"Event\(\) takes no arguments")
def timed_events(scheduler):
    from sglang.srt.utils.device_timer import _TimingInterval

    interval = _TimingInterval.create()
    time.sleep(0.02)
    interval.end({})
    assert interval.elapsed_time() >= 20
