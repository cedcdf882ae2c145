"""Accounts for every op that lmdeploy can ask its backend for, so that one of a new release fails."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from dlpatch.errors import UnsupportedError
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.lmdeploy_tests.driver import before
from tests.engines.lmdeploy_tests.scenarios.support import assert_refused

# lmdeploy builds these only for a config that names the format. dlpatch loads each of the formats into
# `Linear` and `FusedMoE`, which then run its quantised ops. By the harness's checkpoint of that format.
OF_FORMATS = {
    "awq": {"LinearW4A16"},
    "smooth_quant": {"LinearW8A8", "RMSNormW8A8", "FusedMoEW8A8"},
    "fp8_deepseek": {"LinearBlockedF8", "FusedMoEBlockedF8", "LinearStaticF8", "FusedMoEStaticF8"},
    "compressed_tensors_packed": {"FusedMoEW4A16"},
}
OF_DEEPSEEK_V4 = {"V4Attention", "V4Compressor", "V4Indexer", "FusedMoEV4FP4", "HCPrePost", "HcPrePost"}


def _ops():
    from lmdeploy.pytorch import backends
    from lmdeploy.pytorch.backends import base

    if before("0.18"):
        return {op.name for op in base.OpType}
    for module in pkgutil.iter_modules(backends.__path__):
        if not module.ispkg:
            importlib.import_module(f"{backends.__name__}.{module.name}")
    return {spec.__name__.removesuffix("BuildSpec") for spec in base.BuildSpec.__subclasses__()}


def _is_served(op):
    from dlpatch.engines.lmdeploy.platform import implementation

    try:
        implementation(op)
    except UnsupportedError:
        return False
    return True


def every_spec_is_served_or_belongs_to_a_refused_model():
    from lmdeploy.pytorch import models
    from lmdeploy.pytorch.config import ModelConfig

    ops = _ops()
    assert len(ops) > 15
    of_formats = set().union(*OF_FORMATS.values())
    assert {op for op in ops if not _is_served(op)} == ops & (of_formats | OF_DEEPSEEK_V4)
    for name in OF_FORMATS:
        config = ModelConfig.from_pretrained(checkpoint(name), device_type="cpu")
        assert not hasattr(config.hf_config, "quantization_config"), name
    if ops & OF_DEEPSEEK_V4:
        layers = re.compile("|".join(OF_DEEPSEEK_V4))
        files = Path(models.__file__).parent.rglob("*.py")
        assert {file.stem for file in files if layers.search(file.read_text())} == {"deepseek_v4"}
        config, weights = architectures.qwen2()
        config |= {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
        assert_refused("DeepSeek-V4's compressed sparse attention", custom_checkpoint("v4", config, weights))
    with pytest.raises(UnsupportedError, match="lmdeploy's NewOp"):
        importlib.import_module("dlpatch.engines.lmdeploy.platform").implementation("NewOp")
