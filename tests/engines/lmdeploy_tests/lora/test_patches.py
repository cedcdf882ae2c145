"""The patches of LoRA, each on an engine that needs it."""

from importlib.util import find_spec

import pytest

from tests.engines.harness.checks.situations import small_options
from tests.engines.harness.running.processes import EngineError
from tests.engines.lmdeploy_tests.switching import each_without, switched_off
from tests.engines.suite.features.lora.adapters import ATTENTION, adapter, answer_with, options

pytestmark = [pytest.mark.long, pytest.mark.on_host, pytest.mark.needs("lora")]


@each_without("load_adapters", "adapters_without_peft")
def test_adapters_need_peft_without_it(target, without):
    if find_spec("peft"):
        pytest.skip("peft is installed.")
    start = options(target, "llama", [adapter("llama", 8, ATTENTION)], environment=switched_off(without))
    with pytest.raises(EngineError, match="peft"), target.offline(start):
        pass


@each_without("check_adapter_name", and_with_all=True)
def test_an_adapter_that_is_not_loaded(target, without):
    with target.offline(
        small_options(target, "llama", "float32", environment=switched_off(without))
    ) as engine:
        # Without the patch, the answer is the base model's.
        error, message = (AssertionError, "transformers") if without else (EngineError, "is not loaded")
        with pytest.raises(error, match=message):
            answer_with(target, engine, [adapter("llama", 8, ATTENTION)])
        answer_with(target, engine, [None])
