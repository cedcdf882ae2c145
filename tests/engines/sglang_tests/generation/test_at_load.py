"""`--quantization` rounds a float checkpoint while it loads, and so does each later update."""

import numpy as np
import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.sglang_tests.generation.calls import started

pytestmark = [pytest.mark.long, pytest.mark.needs("quantising_at_load")]

PROMPTS = [random_prompt(length, "at load") for length in (7, 150)]


def to_fp8(name, rows):
    """e4m3 has three bits after the point and reaches down to 2**-6. Each row's scale is a power of two."""
    scales = 2 ** np.ceil(np.log2(abs(rows).max(1, keepdims=True) / 448))
    steps = scales * 2 ** (np.floor(np.log2(np.maximum(abs(rows / scales), 2.0**-6))) - 3)
    return {f"{name}.weight": (rows / steps).round() * steps}


def to_int8(name, rows):
    """In this format, the oracle also rounds the inputs."""
    steps = abs(rows).max(1, keepdims=True) / 127
    return {f"{name}.weight": (rows / steps).round().astype(np.int8), f"{name}.scale": steps}


def checkpoints(family, rounding, gain=1, **settings):
    """Returns a float checkpoint, and one with the values that it is to be rounded to."""
    config, weights = getattr(architectures, family)()
    names = [name for name in weights if name.endswith("_proj.weight")]
    weights.update({name: weights[name] * gain for name in names if "down_proj" in name})
    rounded = dict(weights)
    for name in names:
        rounded |= rounding(name.removesuffix(".weight"), weights[name].astype(np.float32))
    return custom_checkpoint("at_load", config, weights), custom_checkpoint(
        "rounded", config | settings, rounded
    )


def assert_answers(engine, expected, precision):
    compare.assert_all_greedy(expected, situations.answer(engine, PROMPTS, [16, 16], 3), precision)


def update(engine, model):
    return engine.update_weights_from_disk(model)


@pytest.mark.on_host
def test_fp8(target):
    model, rounded = checkpoints("qwen3_moe", to_fp8)
    with started(target, {"quantization": "fp8"}, model=model, dtype="float32") as engine:
        assert_answers(engine, rounded, "float32")
        assert {"fp8_linear", "quantised_experts"} <= engine.observed.ops()
        model, rounded = checkpoints("qwen3_moe", to_fp8, gain=-1)
        assert (result := engine.run(update, model))[0], result
        assert_answers(engine, rounded, "float32")


def test_int8(target):
    model, rounded = checkpoints("llama", to_int8, quantization_config={"quant_method": "smooth_quant"})
    with started(target, {"quantization": "w8a8_int8"}, model=model) as engine:
        assert_answers(engine, rounded, "int8")
        assert "w8a8_linear" in engine.observed.ops()
        if target.simulate:
            target.assert_fused(engine, {"w8a8_linear"})


@pytest.mark.simulator
def test_fp8_is_refused_without_a_kernel(target):
    with pytest.raises(EngineError, match="no kernel for FP8"), started(target, {"quantization": "fp8"}):
        pass


@pytest.mark.on_host
def test_without_the_patch_the_weights_stay_float(target):
    with started(target, {"quantization": "fp8"}, unpatched=["quantise_at_load"]) as engine:
        situations.alone(engine)
        assert "fp8_linear" not in engine.observed.ops()
