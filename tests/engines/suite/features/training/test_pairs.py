"""Sleep and new weights beside other features. vLLM's own tests have its pairs."""

from dataclasses import replace

import pytest

from tests.engines.harness.protocol import Request, Sampling
from tests.engines.suite.features import speculation
from tests.engines.suite.features.lora import adapters
from tests.engines.suite.features.training import PROMPTS, roll_out, spelling, trained

pytestmark = [pytest.mark.long, pytest.mark.needs("sleep_mode"), pytest.mark.engine("sglang", "lmdeploy")]


def starting_from(target, options, model):
    return replace(
        options, model=model, engine_arguments=options.engine_arguments | spelling(target).arguments(2)
    )


def train(target, engine, model):
    calls = spelling(target)
    engine.run(calls.sleep, 2)
    engine.run(calls.wake, ["weights"])
    engine.run(calls.update, model)
    engine.run(calls.wake, ["kv_cache"])
    engine.model = model


@pytest.mark.needs("lora")
def test_adapters_outlast_a_deep_sleep_and_apply_to_the_new_weights(target):
    adapter = adapters.adapter("llama", 8, adapters.ATTENTION + adapters.MLP)
    options = adapters.options(target, "llama", [adapter])
    with target.offline(starting_from(target, options, trained(options.model))) as engine:
        engine.run(adapters.spelling(target).generate, [Request(PROMPTS[1], Sampling(4))], [adapter])
        train(target, engine, options.model)
        adapters.answer_with(target, engine, [adapter, None])


@pytest.mark.engine("lmdeploy")
@pytest.mark.needs("speculative_decoding")
@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_a_drafter_outlasts_a_deep_sleep(target, method):
    options, plain = speculation.options_for(target, speculation.Drafting(method, 2))
    with target.offline(starting_from(target, options, options.model)) as engine:
        roll_out(engine, plain)
        train(target, engine, options.model)
        roll_out(engine, plain)
        _, (steps, accepted) = speculation.spelling(target).counted(
            engine, [Request(PROMPTS[1], Sampling(60))]
        )
    assert accepted[0] > 0.1 * steps
