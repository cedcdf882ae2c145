"""What an engine does before its first request: it captures its graphs, and its ranks agree on fallbacks."""

import pytest

from tests.engines.harness.checks import situations
from tests.engines.harness.starts import MAIN, on


def captures_at_start(target):
    return target.has_kernels and target.limits["captures_graphs"] and target.limits["captures_at_start"]


@on([MAIN], smoke=True)
def test_every_graph_is_captured_at_start_with_a_table_as_wide_as_the_context(target, engine):
    situations.batched(engine)
    captures = engine.observed.read("captures")
    assert engine.options.cache_tokens > engine.options.max_length
    assert {capture["tokens"] for capture in captures} <= {engine.options.max_length}
    if captures_at_start(target):
        # Steps would have asked for them in another order.
        assert [capture["size"] for capture in captures] == [16, 8, 4, 2, 1]


@pytest.mark.long
@pytest.mark.needs("tensor_parallel")
def test_what_one_rank_cannot_do_no_rank_does(target):
    planted = {"DLPATCH_PACKS": "tests.engines.guarantees.planted.poor_rank", "PLANTED_ENGINE": target.engine}
    options = situations.small_options(target, "llama", target.dtypes[0], ranks=2, environment=planted)
    with target.offline(options) as engine:
        situations.batched(engine)
        by_rank = [dict(engine.observed.read("fallbacks", rank)) for rank in engine.observed.ranks()]
        assert not engine.observed.read("replays")
    expected = {"rms_norm": "a planted refusal"} if target.has_kernels else {}
    if captures_at_start(target):
        expected["decode_graph"] = "a planted lack of streams"
    for op, reason in expected.items():
        assert sorted(fallbacks[op] for fallbacks in by_rank) == [reason, f"on rank 1, {reason}"]
