"""A faulty checkpoint is refused before anything is served, by an error that says where the fault is."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.harness.models.quantised import QUANTISED
from tests.engines.harness.running.processes import EngineError
from tests.engines.suite.quantised import options_for

pytestmark = pytest.mark.long

DESCRIPTION = "quant_model_description.json"
SHARD = "quant_model_weights-00001-of-00001.safetensors"
LAYER = "model.layers.1.mlp.down_proj"


def assert_refused(target, name, model, *named, **changes):
    with pytest.raises(EngineError) as failure, target.offline(options_for(target, name, model, **changes)):
        pass
    errors = re.findall(r"dlpatch\.errors\.\w+: .*|(?:Unsupported|Checkpoint)Error: .*", str(failure.value))
    assert any(all(re.search(part, error) for part in named) for error in errors), failure.value


def with_description(changes, **tensors):
    config, weights, files = QUANTISED["modelslim"]()
    files[DESCRIPTION] |= changes
    return custom_checkpoint("faulty", config, weights | tensors, files)


def with_settings(name, **changes):
    config, weights, *_ = QUANTISED[name]()
    config["quantization_config"] |= changes
    return custom_checkpoint("faulty", config, weights)


@pytest.mark.needs("modelslim")
def test_a_truncated_shard(target, tmp_path):
    model = shutil.copytree(checkpoint("modelslim_mixed"), tmp_path / "model")
    shard = Path(model, "quant_model_weights-00002-of-00003.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1000])
    assert_refused(target, "modelslim", str(model), shard.name, r"model\.layers\.\d")


@pytest.mark.needs("modelslim")
@pytest.mark.parametrize("kind", ["W8A8", "W4A8_DYNAMIC", "FLOAT"])
def test_a_description_that_disagrees_with_its_tensors(target, kind):
    changes = {f"{LAYER}.{last}": kind for last in ("weight", "weight_scale", "weight_offset")}
    assert_refused(target, "modelslim", with_description(changes), f"{DESCRIPTION}|{SHARD}", LAYER)


@pytest.mark.needs("modelslim")
def test_an_unknown_scheme(target):
    changes = {f"{LAYER}.{last}": "W3A5" for last in ("weight", "weight_scale", "weight_offset")}
    assert_refused(target, "modelslim", with_description(changes), DESCRIPTION, LAYER, "W3A5")


@pytest.mark.needs("modelslim")
def test_an_unknown_key_in_a_description(target):
    assert_refused(target, "modelslim", with_description({"novel_trick": True}), DESCRIPTION, "novel_trick")


@pytest.mark.needs("modelslim")
def test_an_unknown_tensor(target):
    tensor = f"{LAYER}.novel_scale"
    model = with_description({tensor: "W8A8_DYNAMIC"}, **{tensor: np.ones(256, np.float32)})
    assert_refused(target, "modelslim", model, f"{DESCRIPTION}|{SHARD}", LAYER, "novel_scale")


@pytest.mark.needs("awq")
def test_an_unknown_key_in_a_config(target):
    assert_refused(target, "awq", with_settings("awq", novel_trick=True), "config.json", "novel_trick")


@pytest.mark.needs("awq")
def test_a_group_size_that_disagrees_with_the_scales(target):
    model = with_settings("awq", group_size=64)
    assert_refused(target, "awq", model, r"config\.json|model\.safetensors", r"model\.layers\.\d")


@pytest.mark.needs("awq")
@pytest.mark.needs("tensor_parallel")
def test_a_group_size_that_the_ranks_do_not_divide(target):
    """Each rank would hold one and a half groups."""

    def model():
        config, _ = QUANTISED["awq"].model()
        return architectures.dense(config | {"intermediate_size": 384}, qkv_bias=True)

    folder = custom_checkpoint("three groups", *replace(QUANTISED["awq"], model=model)())
    named = r"config\.json|model\.safetensors", r"model\.layers\.\d\.mlp\.down_proj", "128"
    assert_refused(target, "awq", folder, *named, ranks=2)
