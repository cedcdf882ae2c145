"""MemDecode's memory model, and a checkpoint that is quantised as it loads."""

from unittest import mock

import pytest
import torch

from dlpatch.engines.shared.context import Context
from dlpatch.errors import UnsupportedError
from tests.engines.harness.checks import compare
from tests.engines.harness.models import checkpoint
from tests.engines.lmdeploy_tests.decoding import models
from tests.engines.lmdeploy_tests.driver import engine_of
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, answer, answer_parts, started


def remembering(family="qwen3", **options):
    return started(checkpoint(family), engine_arguments={"hf_overrides": models.with_memory()}, **options)


def both_models_answer():
    with remembering() as pipeline:
        with mock.patch.object(Context, "build", autospec=True, side_effect=Context.build) as build:
            completion = answer(pipeline, max_tokens=16, logprobs=3)
        built = {call.args[1].name for call in build.call_args_list}
        assert "paged_attention" not in built, "a request has built kernels"
        try:
            models.assert_mixed([(PROMPT, completion)], "float32")
        except AssertionError as error:
            raise AssertionError("the answer is not the mixture") from error


def what_cannot_work_is_refused():
    with pytest.raises(UnsupportedError, match="a sliding window that the memory"), remembering("mistral"):
        pass
    with remembering() as pipeline, pytest.raises(Exception, match="With MemDecode, lmdeploy has no logits"):
        answer_parts(pipeline, 0, output_logits="all")


def the_mixture_keeps_the_digits_of_the_logits():
    with remembering(dtype="bfloat16") as pipeline:
        fusion = engine_of(pipeline).executor.model_agent.memdecode_agent.fusion
        logits = torch.linspace(-0.5, 0.5, 512).bfloat16()
        assert fusion(logits, logits).unique().numel() == logits.unique().numel(), "tokens have become equal"


def a_float_checkpoint_is_rounded():
    twin = models.rounded_to_fp8(checkpoint("qwen2"))
    with started(checkpoint("qwen2"), quantization="fp8") as pipeline:
        try:
            compare.assert_greedy(twin, PROMPT, answer(pipeline, logprobs=3), "float32")
        except AssertionError as error:
            raise AssertionError("the weights were not rounded") from error
