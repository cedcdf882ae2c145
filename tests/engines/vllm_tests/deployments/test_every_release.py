"""What the other tests here leave out on older releases, whose experts go through the same ops."""

import pytest

from tests.engines.vllm_tests.deployments.test_parallelisms import (
    ONE_FRONT_END,
    REPLICAS,
    assert_right_under_uneven_load,
)
from tests.engines.vllm_tests.starts import small

pytestmark = [pytest.mark.long, pytest.mark.on_host]


def test_experts_serve_two_replicas(target):
    options = small(target, "qwen3_moe", expert_parallel=True, server_arguments=[*REPLICAS, *ONE_FRONT_END])
    with target.serve(options) as server:
        assert_right_under_uneven_load(server, server.dtype)
