"""Quantised checkpoints, which lmdeploy loads into its float model."""

import argparse
import copy
import re
from dataclasses import replace

import pytest
import torch

from dlpatch.errors import UnsupportedError
from tests.engines.harness.checks import compare
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.models.quantised import INT4_ASYMMETRIC, QUANTISED
from tests.engines.lmdeploy_tests.driver import engine_of
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, answer, started


def answers_and_stays_packed(name="awq", dtype="float16", **options):
    """Checks the tokens against the checkpoint's own arithmetic, and that no quantised layer became float."""
    folder = checkpoint(name if dtype == "float16" else f"{name}:{dtype}")
    with started(folder, dtype=dtype, **options) as pipeline:
        completion = answer(pipeline, logprobs=3)
        model = engine_of(pipeline).executor.model_agent.patched_model.get_model()
        assert model.get_input_embeddings().weight.dtype == getattr(torch, dtype)
        packed = {name for name, module in model.named_modules() if "quantised" in module._modules}
    compare.assert_greedy(folder, PROMPT, completion, QUANTISED[name].precision(dtype))
    assert packed, "the weights were widened"
    return packed


def a_vision_model_loads_with_a_float_tower():
    config, weights, files = architectures.qwen2_5_vl()
    plan = {"visual.*": None, ".*": INT4_ASYMMETRIC}
    recipe = replace(QUANTISED["awq"], model=lambda: (dict(config), copy.copy(weights)), plan=plan)
    twin = custom_checkpoint("vision twin", *recipe.dequantised()[:2], files)
    with started(custom_checkpoint("awq vision", *recipe()[:2], files), dtype="float16") as pipeline:
        compare.assert_greedy(twin, PROMPT, answer(pipeline, logprobs=3), "float16")


def old_file_names_load():
    answers_and_stays_packed("modelslim_old", quantization="ascend")


def the_option_only_names_the_format():
    for model, option, message in (
        ("qwen2", "awq", "model_format='awq' for a float checkpoint"),
        ("modelslim", "awq", "`model_format` is awq, but quant_model_description.json says"),
    ):
        with (
            pytest.raises(UnsupportedError, match=re.escape(message)),
            started(checkpoint(model), quantization=option),
        ):
            pass


def the_command_line_takes_every_format():
    from lmdeploy.cli.utils import ArgumentHelper

    from dlpatch.checkpoints.description import format_named
    from dlpatch.checkpoints.formats import READERS

    choices = ArgumentHelper.model_format(argparse.ArgumentParser()).choices
    assert set(map(format_named, choices)) >= READERS.keys(), "a format cannot be named"
