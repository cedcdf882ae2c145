"""Drafters for the tiny checkpoints. They are seldom right, because the models depend on their context."""

from tests.engines.vllm_tests.groups import test_deepseek_v4
from tests.engines.vllm_tests.own_runner import models, test_mtp_families
from tests.engines.vllm_tests.recurrent import test_mtp

SEPARATE = {"eagle3": models.eagle3, "dflash": models.dflash}


def mtp_module(architecture, weights, config):
    """Returns the tensors of one module."""
    if architecture.startswith("DeepseekV4"):
        drafting = dict(weights)
        test_deepseek_v4.add_drafter(drafting)
        module = {name: x for name, x in drafting.items() if name not in weights}
    elif architecture.startswith("Qwen"):
        module = test_mtp.module(weights, config["hidden_size"])
    else:
        known = architecture if architecture in test_mtp_families.NAMES else "DeepseekV3ForCausalLM"
        module = test_mtp_families.module(known, weights, config, 0)
    return {name: x.clone() for name, x in module.items()}
