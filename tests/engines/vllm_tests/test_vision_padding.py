"""Vision heads padded in the weights, and left as they are."""

import pytest

from tests.engines.harness.models.architectures import TOWER
from tests.engines.suite.test_vision import assert_answers_about_images
from tests.engines.vllm_tests import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS, since, small

pytestmark = [pytest.mark.long, since("0.35")]

PATCH = "vllm.pad_vision_heads"


@pytest.mark.parametrize("model", ["qwen2_vl", "qwen2_5_vl"])
def test_the_other_setting_gives_the_same_tokens(target, model):
    """The shared suite runs the vendor's default."""
    switch = "DLPATCH_DISABLE" if target.limits["vision_head_size"] else "DLPATCH_ENABLE"
    assert_answers_about_images(target, model, environment={switch: PATCH})


@pytest.mark.parametrize(("switch", "width"), [("DLPATCH_ENABLE", 2 * 128), ("DLPATCH_DISABLE", TOWER)])
def test_shapes(target, switch, width):
    with target.offline(small(target, "qwen2_5_vl", environment=IN_PROCESS | {switch: PATCH})) as engine:
        assert engine.run(in_engine.vision_weight_shapes) == ((3 * width, TOWER), (TOWER, width))
