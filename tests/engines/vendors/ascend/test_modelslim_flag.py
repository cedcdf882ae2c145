"""Huawei's recipes name ModelSlim on the command line."""

import pytest

from tests.engines.harness.checks import compare
from tests.engines.harness.protocol import Sampling
from tests.engines.suite.quantised import PROMPTS, options_for

pytestmark = [pytest.mark.long, pytest.mark.needs("modelslim")]


@pytest.mark.parametrize(
    "flag",
    [
        pytest.param("ascend", marks=pytest.mark.engine("vllm", "sglang")),
        pytest.param("modelslim", marks=pytest.mark.engine("sglang")),
    ],
)
def test_a_server_takes_the_recipes_flag(target, flag):
    options = options_for(target, "modelslim_static", server_arguments=["--quantization", flag])
    with target.serve(options) as server:
        endpoint = server.endpoint("completions")
        (answer,) = endpoint.complete(PROMPTS[1], Sampling(12, logprobs=3))
        compare.assert_greedy(options.model, endpoint.prompt(PROMPTS[1]), answer, "int8")
        assert "static_w8a8_linear" in server.observed.ops()
