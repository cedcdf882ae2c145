"""gpt-oss in the layout that it is published in, against the float model that it stands for."""

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models.quantised.gpt_oss import gpt_oss_mxfp4
from tests.engines.harness.protocol import Options
from tests.engines.suite.quantised import PROMPTS

pytestmark = [pytest.mark.long, pytest.mark.newest, *map(pytest.mark.needs, ("gpt_oss", "mxfp4"))]


@pytest.mark.parametrize(
    ("dtype", "ranks"),
    [
        pytest.param("float16", 1, marks=pytest.mark.dtype("float16")),
        pytest.param("bfloat16", 1, marks=pytest.mark.dtype("bfloat16")),
        pytest.param(
            "float16", 2, marks=[pytest.mark.dtype("float16"), pytest.mark.needs("tensor_parallel")]
        ),
    ],
)
def test_the_published_layout_gives_the_float_models_answers(target, dtype, ranks):
    published, floats = gpt_oss_mxfp4()
    cache = max(2048, target.driver.least_cache_blocks * target.smallest_block)
    options = Options(published, dtype, cache_tokens=cache, max_length=512, max_batch=4, ranks=ranks)
    with target.offline(options) as engine:
        answers = situations.answer(engine, PROMPTS, [24] * len(PROMPTS), logprobs=3)
        ops = engine.observed.ops()
    compare.assert_all_greedy(floats, answers, dtype)
    # Other devices may widen the weights at load.
    assert "quantised_clamped_experts" in ops or (not target.is_host and "clamped_experts" in ops)
