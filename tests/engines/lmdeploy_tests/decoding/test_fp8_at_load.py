"""`model_format="fp8"` on a float checkpoint, against transformers on weights that the test has rounded."""

from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.decoding import models
from tests.engines.lmdeploy_tests.driver import before

pytestmark = [pytest.mark.long, pytest.mark.skipif(before("0.17"), reason="It needs lmdeploy 0.17.")]

PROMPTS = [random_prompt(length, "at load") for length in (5, 40)]


def assert_rounded(target, options, twin):
    with target.offline(replace(options, quantization="fp8")) as engine:
        compare.assert_all_greedy(twin, situations.answer(engine, PROMPTS, [16, 16], 3), engine.dtype)
        return engine.observed.ops()


@pytest.mark.parametrize(("family", "ranks"), [("deepseek_v3", 1), ("qwen3", 2)])
def test_the_projections_are_rounded_and_stay_packed(target, family, ranks):
    options = situations.small_options(target, family, target.dtypes[0], ranks=ranks)
    ops = assert_rounded(target, options, models.rounded_to_fp8(options.model))
    assert not target.is_host or "fp8_linear" in ops


@pytest.mark.on_host
def test_lmdeploys_variables_choose_the_layers_and_the_scales(target):
    variables = {"LMDEPLOY_FP8_MOE_ONLY": "1", "LMDEPLOY_SCALE_FMT": "ue8m0"}
    options = situations.small_options(target, "qwen3_moe", "float32", environment=variables)
    ops = assert_rounded(target, options, models.rounded_to_fp8(options.model, r"\.experts\.", True))
    assert "quantised_experts" in ops
