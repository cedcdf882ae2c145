"""What the adapter does for a device with streams, and leaves to SGLang on one with Triton."""

import pytest

from tests.engines.harness import text
from tests.engines.harness.checks import sampling, situations, waits
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.sglang_tests.rig.patch_list import without

pytestmark = pytest.mark.long


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("patch", "place"),
    [("truncate_without_waiting", "layers/sampler.py"), ("download_at_once", "batch_result_processor.py")],
)
def test_without_the_patch_a_step_waits_again(target, patch, place):
    variables = without(patch)
    request = Request(text.random_prompt(9, "needed"), Sampling(waits.TOKENS, 0.9, top_p=0.8, logprobs=3))
    # The overlap scheduler copies a result at once by itself.
    given = {"environment": variables, "engine_arguments": {"disable_overlap_schedule": True}}
    options = situations.small_options(target, "llama", target.dtypes[0], **given)
    with target.offline(options) as engine, pytest.raises(AssertionError, match=place):
        waits.assert_one_wait_a_step(engine.observed, lambda: engine.generate([request]))


@pytest.mark.stand_ins
@pytest.mark.smoke_moe
@pytest.mark.capability("triton")
def test_with_triton_sglangs_own_kernels_run(target):
    with target.offline(situations.small_options(target, "llama", target.dtypes[0])) as engine:
        situations.batched(engine)
        sampling.prompt_logprobs(engine)
        launched = set(engine.observed.read("triton"))
    assert {"alloc_decode_kernel", "compute_position_kernel"} <= launched
    assert any("logsumexp" in name for name in launched), launched
