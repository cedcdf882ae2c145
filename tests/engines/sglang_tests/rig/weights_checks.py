"""The checks of patches/weights.py, in the form of `patch_checks`."""

import pytest
import torch
from safetensors.torch import load_file

from tests.engines.guarantees.weights import checkpoints
from tests.engines.sglang_tests.rig.patch_checks import fails_with


def load(scheduler, path, dtype="float32"):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import get_model

    return get_model(
        model_config=ModelConfig(path, dtype=dtype),
        load_config=scheduler.tp_worker.model_runner.load_config,
        device_config=DeviceConfig("cpu"),
    )


@fails_with("DID NOT RAISE")
def check_weights(scheduler):
    from dlpatch.errors import UnsupportedError

    # DeepSeek's loader works in threads.
    path = checkpoints.without("deepseek_v3", "model.layers.1.mlp.experts.9.down_proj.weight")
    with pytest.raises(UnsupportedError, match=r"parameters: \S+\.w2_weight\[9\]\. The answers"):
        load(scheduler, path)


@fails_with(r"does not use .*: lm_head\.weight")
def untie_own_head(scheduler):
    path = checkpoints.own_head()
    head = load_file(f"{path}/model.safetensors")["lm_head.weight"].float()
    assert torch.equal(load(scheduler, path).lm_head.weight[: len(head)], head)
