"""Checkpoints that lmdeploy would load wrongly."""

import pytest

from dlpatch.errors import UnsupportedError
from tests.engines.guarantees.weights import checkpoints
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.lmdeploy_tests.driver import driver
from tests.engines.lmdeploy_tests.scenarios.engine import started


def _answers_as_qwen3(model):
    with started(model) as engine:
        ((answer,),) = driver.generate(engine, [Request(checkpoints.PROMPT, Sampling(4))])
    compare.assert_greedy(checkpoint("qwen3"), checkpoints.PROMPT, answer, "float32")


def a_missing_head_is_refused():
    model = checkpoints.without("qwen3", "lm_head.weight")
    with pytest.raises(UnsupportedError, match=r"no values .*: lm_head\.weight"), started(model):
        pass


def a_head_of_its_own_is_used():
    _answers_as_qwen3(checkpoints.own_head())


def the_padding_token_has_its_embedding():
    _answers_as_qwen3(checkpoints.with_padding_token())
