"""vLLM's patches for loading weights, each with and without it. All loads share one process."""

import pytest

from tests.engines.guarantees.weights import checkpoints
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS, small

pytestmark = [pytest.mark.engine("vllm"), pytest.mark.on_host]

with_and_without = pytest.mark.parametrize("is_on", [True, pytest.param(False, marks=pytest.mark.long)])


@pytest.fixture
def call(target, is_on):
    engine = target.shared(target.offline, small(target, "qwen3", environment=IN_PROCESS))
    return lambda patch, *what: engine.run(*what) if is_on else engine.run(in_engine.without, patch, *what)


def load(model, dtype="float32"):
    return in_engine.answer_with, model, {"dtype": dtype}, checkpoints.PROMPT


@with_and_without
def test_check_weights(call, is_on):
    model = checkpoints.with_extra("model.layers.0.input_layernorm.bias", 256)
    error = call("check_weights", in_engine.error_of, *load(model))
    assert (
        "does not use these tensors of the checkpoint: model.layers.0.input_l" in error
        if is_on
        else not error
    )


@with_and_without
def test_untie_own_head(call, is_on, tmp_path):
    model = checkpoints.as_bin(checkpoints.own_head(), tmp_path / "model")
    if is_on:
        prompt, answer, _ = call("untie_own_head", *load(model))
        compare.assert_greedy(checkpoint("qwen3"), prompt, answer, "float32")
    else:
        assert "checkpoint: lm_head.weight." in call("untie_own_head", in_engine.error_of, *load(model))
