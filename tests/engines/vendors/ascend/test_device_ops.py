"""How many ops the device runs for one decode layer, and on which of its units it samples."""

import pytest

from dlpatch.vendors.ascend.simulator.counts import read_traces
from tests.engines.harness import text
from tests.engines.harness.checks import situations
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.starts import MAIN, Start, on
from tests.engines.vendors.ascend import fused_ops

pytestmark = pytest.mark.simulator

#: docs/reference/ascend-ops.md shows these, beside vllm-ascend's.
MOST_OPS = {
    MAIN: {"vllm": 14, "sglang": 13, "lmdeploy": 15},
    Start("mistral"): {"vllm": 13, "sglang": 13, "lmdeploy": 15},
    Start("qwen3"): {"vllm": 13, "sglang": 13, "lmdeploy": 13},
    Start("qwen3_moe"): {"vllm": 19, "sglang": 19, "lmdeploy": 20},
    Start("deepseek_v3", "bfloat16"): {"vllm": 29, "sglang": 28, "lmdeploy": 30},
}
#: The engines' names for linear layers that they multiply themselves.
PLAIN_LINEAR = ("RouterGemm", "MoEGate has no op", "DeepseekV2BMM", "the absorbed up-projection")
SAMPLER = ("sampling.py", "sampler.py", "noise.py", "draws.py", "failures.py", "logits_process.py")


def last_layer(engine):
    """Returns the ops from the second layer's first norm up to the model's final norm, in a decode step."""
    trace = max(read_traces(engine.observed.folder / "counts"), key=len)
    # In the very last steps a request may be alone, and one row is contiguous without a copy.
    first, second = [index for index, op in enumerate(trace) if "attention" in op][-8:-6]
    norms = [index for index, op in enumerate(trace) if op.endswith("rms_norm")]
    start, end = ([index for index in norms if index > attention][1] for attention in (first, second))
    return trace[start:end]


@on(MOST_OPS)
def test_a_decode_layer_has_no_fallback_and_no_more_ops_than_published(target, engine, start):
    if fused_ops.is_310p(target):
        pytest.skip("the counts are those of A2 and A3")
    situations.generate(engine, [text.random_prompt(20, name) for name in "ab"], [9, 9])
    ops = last_layer(engine)
    assert 10 < len(ops) <= MOST_OPS[start][target.engine], ops
    assert not [entry for entry in engine.observed.read("fallbacks") if not entry[1].startswith(PLAIN_LINEAR)]


@on([MAIN])
def test_sampling_runs_on_the_ai_core(target, engine):
    options = [{"top_k": 20, "top_p": 0.8, "seed": 3}, {"top_p": 0.8}, {"top_k": 5, "min_p": 0.1}]
    before = engine.observed.device_counts()
    engine.generate([Request(text.random_prompt(9, "drawn"), Sampling(6, 0.9, **each)) for each in options])
    counts = engine.observed.device_counts() - before
    assert bool(counts["npu_top_k_top_p"]) != fused_ops.is_310p(target)
    slow = [name for name in counts if "on the AI CPU at" in name and any(map(name.count, SAMPLER))]
    # lmdeploy bans the end token by a scatter, which 310P always gives to its AI CPU.
    assert not [name for name in slow if not (fused_ops.is_310p(target) and name.startswith("scatter_ "))]
