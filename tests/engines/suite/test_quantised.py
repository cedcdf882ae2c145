"""Quantised checkpoints against the same weights dequantised."""

import pytest

from dlpatch.engines.shared.features import QUANTISED
from tests.engines.guarantees.machine.starts import beyond_loopback
from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import checkpoint
from tests.engines.harness.text import random_prompt

GATE_AND_UP = [256, 1024]  # no other tensor of the model has this shape


def assert_answers_match_the_dequantised_model(engine, family):
    prompts = [random_prompt(length, "quantised") for length in (7, 40, 150)]
    answers = situations.answer(engine, prompts, [24] * 3, logprobs=3)
    twin = checkpoint(f"{family}_dequantised")
    compare.assert_all_greedy(twin, answers, "float16" if family == "awq" else "int8")


@pytest.mark.needs("tensor_parallel")
def test_w8a8_on_two_ranks(target):
    """One cold start covers for `make test`: W8A8, `dlpatch.apply`, two ranks, their sockets and SIGKILL."""
    family = next(name for name in ("compressed_tensors", "smooth_quant") if not target.driver.gap(name))
    options = situations.small_options(target, family, "float16", quantization=family, ranks=2)
    with target.offline(options, way_in="apply") as engine:
        assert_answers_match_the_dequantised_model(engine, family)
        assert "w8a8_linear" in engine.observed.ops()
        assert len(engine.observed.ranks()) == 2
        assert beyond_loopback(engine.child.processes()) == set()
        engine.child.process.kill()
        assert engine.child.survivors(seconds=60) == []


@pytest.mark.parametrize(
    "family", [name if name == "awq" else pytest.param(name, marks=pytest.mark.long) for name in QUANTISED]
)
def test_answers_match_the_dequantised_model_and_weights_stay_quantised(target, family):
    op = "w4a16_linear" if family == "awq" else "w8a8_linear"
    changes = {"quantization": family, "environment": {"SUITE_LIST_TENSORS": "1"}}
    with target.offline(situations.small_options(target, family, "float16", **changes)) as engine:
        assert_answers_match_the_dequantised_model(engine, family)
        assert op in engine.observed.ops()
        tensors = engine.observed.read("tensors")
        assert sum(not tensor["floating"] for tensor in tensors) >= 8
        assert not [
            tensor for tensor in tensors if tensor["floating"] and sorted(tensor["shape"]) == GATE_AND_UP
        ]
        if target.simulate:
            target.assert_fused(engine, {op})
