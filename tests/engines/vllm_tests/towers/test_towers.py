"""What vLLM's towers need beyond the shared suite."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from dlpatch.engines.vllm.patches.towers.without_triton import MODULES
from dlpatch.kernels import fallbacks
from tests.engines.harness.checks import questions
from tests.engines.harness.media import Question, image, words
from tests.engines.harness.models import checkpoint
from tests.engines.harness.running.processes import TIMEOUT, EngineError
from tests.engines.suite.test_vision import options_for
from tests.engines.vllm_tests.starts import IN_PROCESS, since
from tests.engines.vllm_tests.towers import driver, kimi
from tests.support.processes import python

pytestmark = [pytest.mark.long, pytest.mark.on_host]


def two_images(model):
    return Question(image(model, 3, 5, seed=1), words(model, 9, "two"), image(model, 4, 2, seed=2))


def assert_right_with(target, options, reference):
    """Checks the answer of one checkpoint against transformers' for another."""
    question = two_images(reference)
    with target.offline(options) as engine:
        answers = engine.run(driver.ask, reference, [question], questions.SAMPLING)
    questions.assert_right(reference, [question], answers, "float32")


@pytest.mark.parametrize(
    ("model", "without_op"),
    [
        ("qwen2_vl", {"Conv3dLayer", "LayerNorm", "QuickGELU", "GELU"}),
        ("qwen2_5_vl", {"Conv3dLayer", "GELU"}),
    ],
)
def test_a_tower_names_its_layers_that_have_no_op(target, model, without_op):
    with target.offline(options_for(target, model, engine_arguments={})) as engine:
        questions.ask(engine, two_images(engine.model))
        noted = engine.observed.read("fallbacks")
    assert {op for op, _ in noted} == {fallbacks.LAYER}
    # Newer releases also normalise the pixels in a layer.
    assert {reason.partition(" has no op")[0] for _, reason in noted} - {"FusedMMInputNorm"} == without_op


@since("0.34")
def test_kimi_vl_answers_as_a_kimi_k25_with_its_weights(target):
    options = options_for(target, "kimi_k25")
    assert_right_with(target, replace(options, model=kimi.kimi_vl(checkpoint("kimi_k25"))), options.model)


@since("0.34")
def test_pixels_are_normalised_if_the_files_leave_that_to_the_processors_defaults(target, tmp_path):
    options = options_for(target, "gemma3_vision")
    bare = shutil.copytree(options.model, tmp_path / "bare")
    for file in Path(bare).glob("*processor_config.json"):
        settings = json.loads(file.read_text())
        for name in ("do_rescale", "do_normalize", "image_mean", "image_std"):
            del settings.get("image_processor", settings)[name]
        file.write_text(json.dumps(settings))
    assert_right_with(target, replace(options, model=str(bare)), options.model)


def count_encoded(llm):
    """Returns how many items the tower has encoded since the last call."""
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    if "encoded" not in vars(model):
        embed = model.embed_multimodal

        def counted(**inputs):
            model.encoded += len(outputs := embed(**inputs))
            return outputs

        model.embed_multimodal = counted
    count, model.encoded = vars(model).get("encoded", 0), 0
    return count


@since("0.34")
def test_the_encoders_cache_and_a_deep_stack_in_steps_of_one_token(target):
    options = options_for(target, "qwen3_vl", environment=IN_PROCESS, chunk_tokens=1, max_batch=1)
    with target.offline(options) as engine:
        model = engine.model
        engine.run(count_encoded)
        for before in (words(model, 3, "first"), words(model, 5, "second")):
            steps = questions.ask(engine, Question(before, image(model, 2, 3, seed=1)))
            assert all(part.new == 1 for step in steps for part in step)
        assert engine.run(count_encoded) == 1


@since("0.35")
def test_overlap_is_refused_for_a_deep_stack(target):
    overlap = {"enable_dbo": True, "dbo_schedule": "all-reduce-overlap"}
    options = options_for(target, "qwen3_vl", ranks=2, engine_arguments=overlap)
    with pytest.raises(EngineError, match="with a deep stack"), target.offline(options):
        pass


@since("0.34")
def test_towers_leave_out_a_triton_that_is_for_another_device(target):
    script = f"""
import importlib, dlpatch, vllm.triton_utils, vllm.model_executor.models.qwen2_5_vl
vllm.triton_utils.HAS_TRITON = True
print([importlib.import_module("vllm.model_executor.models." + name).HAS_TRITON for name in {list(MODULES)}])
"""
    for disabled, expected in (
        ("", False),
        (",".join(f"vllm.{name}_without_triton" for name in MODULES), True),
    ):
        done = python("-c", script, timeout=TIMEOUT, **target.environment(DLPATCH_DISABLE=disabled))
        assert done.stdout.splitlines()[-1] == str([expected] * len(MODULES))
