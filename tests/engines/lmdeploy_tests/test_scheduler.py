"""The prefill patch on lmdeploy's real scheduler."""

import pytest

from tests.engines.lmdeploy_tests.child import scenario_runner

pytestmark = pytest.mark.vendor("cpu")


@pytest.fixture(scope="module")
def child(target):
    with scenario_runner(target, DLPATCH_ENABLE="lmdeploy.isolate_cached_prefill") as child:
        yield child


@pytest.mark.parametrize(
    "scenario",
    [
        "workloads_keep_the_rules",
        "workloads_break_them_without_the_patch",
        "a_prefix_shared_within_one_batch",
        "a_later_turn_without_prefix_caching",
        "a_stream_of_shorter_prompts_starves_nothing",
    ],
)
def test_isolation(child, scenario):
    child.call("run", f"scheduling.{scenario}")
