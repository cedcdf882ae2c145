"""The prefill patch on lmdeploy's real scheduler. `test_patches.py` runs the seeded workloads."""

import pytest

pytestmark = pytest.mark.on_host


@pytest.mark.parametrize(
    "scenario",
    [
        "a_prefix_shared_within_one_batch",
        "a_later_turn_without_prefix_caching",
        "a_stream_of_shorter_prompts_starves_nothing",
    ],
)
def test_isolation(run_scenario, scenario):
    run_scenario(f"scheduling.{scenario}")
