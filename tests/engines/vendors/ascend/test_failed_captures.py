"""An engine on a card that runs out of streams."""

import pytest

from tests.engines.harness.checks import situations

pytestmark = [pytest.mark.simulator, pytest.mark.long]


def test_it_starts_decodes_eagerly_and_says_why(target):
    few_streams = {"DLPATCH_SIMULATOR_OPTIONS": "graph_streams=2"}
    options = situations.small_options(target, "llama", target.dtypes[0], environment=few_streams)
    with target.offline(options) as engine:
        is_explained = "decode runs eagerly: the NPU has no stream left" in engine.child.output()
        assert is_explained == target.limits["captures_graphs"]
        situations.batched(engine)
        assert not engine.observed.device_counts()["graph replays"]
