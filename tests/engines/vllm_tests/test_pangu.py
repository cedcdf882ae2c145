"""PanguProMoE, which the pack adds with `pack.model`."""

import shutil
from dataclasses import replace

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models import architectures, custom_checkpoint
from tests.engines.harness.models.weights import Weights
from tests.engines.harness.running.processes import EngineError
from tests.engines.harness.text import random_prompt
from tests.engines.vllm_tests import pangu_reference
from tests.engines.vllm_tests.starts import since, small

pytestmark = [pytest.mark.long, since("0.35")]

# The published checkpoint brings its config class too.
CONFIG_CLASS = """
from transformers import PretrainedConfig

class PanguProMoEConfig(PretrainedConfig):
    model_type = "PanguProMoE"
"""


@pytest.fixture
def options(target, tmp_path):
    config = architectures.base_config(
        "PanguProMoEForCausalLM",
        "PanguProMoE",
        hidden_size=512,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=256,
        auto_map={"AutoConfig": "configuration_pangu_moe.PanguProMoEConfig"},
    )
    weights = Weights()
    for layer in weights.decoder(config):
        weights.attention(f"{layer}.self_attn", config, qkv_bias=True, output_bias=True)
        architectures.add_experts(weights, f"{layer}.mlp", count=8, hidden=512)
        weights.gated(f"{layer}.mlp.shared_expert", 512, 256)
        weights.random(f"{layer}.mlp.router_scale", 1, 8, mean=1.5, deviation=0.5)
    model = shutil.copytree(custom_checkpoint("pangu", config, weights), tmp_path / "model")
    (model / "configuration_pangu_moe.py").write_text(CONFIG_CLASS)
    changes = {"engine_arguments": {"trust_remote_code": True}}
    environment = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    return replace(small(target, "llama", environment=environment, **changes), model=str(model))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", ["pangu"])
def test_tokens_equal_plain_torch(target, options, family, ranks):
    with target.offline(replace(options, ranks=ranks)) as engine:
        prompts = [random_prompt(length, "pangu") for length in (3, 40, 170)]
        shortfalls, errors = [], []
        for prompt, answer in situations.answer(engine, prompts, [16] * 3, logprobs=3):
            rows = engine.run(pangu_reference.logprobs, engine.model, prompt + answer.tokens[:-1])[-16:]
            shortfalls.extend(compare.shortfall(rows, answer.tokens))
            errors.extend(compare.logprob_errors(rows, answer))
        compare.assert_best(engine.model, shortfalls, engine.dtype)
        compare.assert_close(engine.model, errors, engine.dtype)
        assert "experts" in engine.observed.ops()


def test_without_the_override_the_architecture_is_unknown(target, options):
    options.environment["DLPATCH_DISABLE"] = "vllm.PanguProMoEForCausalLM"
    with pytest.raises(EngineError, match=r"PanguProMoEForCausalLM.*not supported"), target.offline(options):
        pass
