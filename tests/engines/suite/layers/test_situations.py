"""Models with recurrent state, sparse attention, sinks or several kinds of cache, in every situation."""

import pytest

from dlpatch.engines.shared.features import OTHER_ATTENTION, RECURRENT, SPARSE
from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import situations
from tests.engines.harness.starts import Start, on
from tests.engines.harness.text import random_prompt

STARTS = [Start(family) for family in [*RECURRENT, *SPARSE, *OTHER_ATTENTION]]
ROUNDED = [Start("qwen3_5", "bfloat16"), Start("gpt_oss", "bfloat16")]
SHORT = [Start("qwen3_next"), Start("deepseek_v32"), Start("gpt_oss")]
_DELTA = {"causal_conv1d", "gated_delta", "gated_rms_norm"}
_SPARSE = {"index_cache_write", "index_top_k", "sparse_latent_attention"}
OPS = {
    **dict.fromkeys(["qwen3_next", "qwen3_5", "kimi_linear"], _DELTA),
    **dict.fromkeys(SPARSE, _SPARSE),
    "nemotron_h": {"causal_conv1d", "selective_scan", "gated_rms_norm"},
    "lfm2": {"causal_conv1d"},
    "gpt_oss": {"sink_attention", "clamped_experts"},
    "bloom": {"alibi_attention"},
}

pytestmark = pytest.mark.newest


@on([*STARTS, *ROUNDED], short=SHORT)
def test_batched(engine, start):
    situations.batched(engine)
    assert OPS.get(start.family, set()) <= engine.observed.ops()


@pytest.mark.capability("graphs")
@on([Start("qwen3_next"), Start("qwen3_5"), Start("deepseek_v32"), Start("gpt_oss")], short=SHORT)
def test_decode_stays_in_graphs_with_padded_rows(target, engine):
    steps = situations.generate(engine, [random_prompt(n, "padded") for n in (5, 40, 9)], [12] * 3)
    assert any(len(step) == 3 for step in steps)
    is_replayed = GRAPH not in engine.observed.fallbacks() and bool(engine.observed.read("graph_steps"))
    assert is_replayed == target.decodes_in_graphs


@on(STARTS, short=SHORT)
def test_a_slot_is_clean_for_its_next_owner(engine):
    # A prompt of one token is a decode step with no past, which is the easiest to get wrong.
    for round_, lengths in enumerate([(30, 21, 12), (1, 2, 1), (3, 1, 40)]):
        situations.generate(
            engine, [random_prompt(n, f"owner {round_} {i}") for i, n in enumerate(lengths)], [5] * 3
        )


@pytest.mark.needs("chunked_prefill")
@on([*STARTS, *ROUNDED], short=SHORT)
def test_chunked_prefill(engine):
    situations.chunked_prefill(engine)


@pytest.mark.needs("prefix_caching")
@on(STARTS, short=SHORT)
def test_prefix_caching(engine):
    situations.long_prefix(engine)


@pytest.mark.needs("prefix_caching")
@on(STARTS, short=[])
def test_cached_prefills_among_other_sequences(engine):
    situations.cached_prefills_in_a_crowd(engine)


@pytest.mark.needs("preemption")
@on(STARTS, short=[])
def test_preemption(target, engine, start):
    # Beside a state, a block may be of 256 tokens, and only a sequence that outgrows one needs more.
    has_long_blocks = start.family in RECURRENT and target.smallest_block >= 128
    situations.preemption(engine, sequences=16, length=120 if has_long_blocks else 16)
