"""The patch that reward models need."""

import pytest

from tests.engines.harness.running.processes import EngineError
from tests.engines.lmdeploy_tests.driver import before
from tests.engines.lmdeploy_tests.switching import each_without, switched_off
from tests.engines.suite.features.pooling import models
from tests.engines.suite.features.pooling.test_pooling import PROMPTS, options, rewards_of_lmdeploy

pytestmark = [pytest.mark.long, pytest.mark.on_host]


@pytest.mark.skipif(before("0.12"), reason="the patch is for later releases")
@each_without("logits_of_any_dtype")
def test_a_chunked_prompt_ends_the_engine_without_it(target, without):
    model, _ = models.reward_model()
    start = options(target, model, environment=switched_off(without))
    with pytest.raises(EngineError, match="is invalid for input of size"), target.offline(start) as engine:
        engine.run(rewards_of_lmdeploy, model, PROMPTS[2:3])
