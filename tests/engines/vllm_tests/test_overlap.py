"""Dual-batch overlap, through vLLM's `enable_dbo`."""

import re

import pytest

from tests.engines.harness.checks import situations
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.35")]


@pytest.mark.parametrize("model", ["deepseek_v2", "deepseek_v3"])
def test_split_batches_give_the_same_tokens(target, model):
    arguments = {"enable_dbo": True, "dbo_decode_token_threshold": 3, "dbo_prefill_token_threshold": 16}
    options = small(target, model, ranks=2, engine_arguments=arguments, environment={"DLPATCH_LOG": "debug"})
    with target.offline(options) as engine:
        # The kernels get a lone prompt in two halves, the second reading what the first has cached.
        with engine.observed.watch() as steps:
            situations.generate(engine, [list(range(300, 340))], [3])
        assert steps[:2] == [[(0, 20)], [(20, 20)]]
        situations.batched(engine)
        situations.cached_prefills_in_a_crowd(engine)
        halves = re.findall(r"overlapping halves of (\d+) and (\d+) tokens", engine.child.output())
        assert any(int(first) + int(second) < 8 for first, second in halves), "no decode step was split"
