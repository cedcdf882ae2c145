"""Published variants of models that the survey's configs do not have, and weights that change."""

import shutil
from pathlib import Path

import pytest

from tests.engines.harness.checks import compare, situations
from tests.engines.harness.models.quantised.gpt_oss import gpt_oss_mxfp4
from tests.engines.harness.protocol import Options
from tests.engines.survey import outcomes, pairs
from tests.engines.vllm_tests.own_runner import in_engine
from tests.engines.vllm_tests.starts import IN_PROCESS

pytestmark = [pytest.mark.long, pytest.mark.newest, pytest.mark.on_host]

_TWICE = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_TWICE |= {"per_layer_config": {layer: {"head_dim": 512} for layer in "13"}}
VARIANTS = {
    "falcon_with_alibi": ("FalconForCausalLM", {"alibi": True}),
    "gemma3n_with_sparse_gates": (
        "Gemma3nForCausalLM",
        {"activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    ),
    "gemma4_with_shared_caches": ("Gemma4ForCausalLM", _TWICE | {"num_kv_shared_layers": 2}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_is_right(target, variant):
    architecture, changes = VARIANTS[variant]
    outcome = pairs.run(target, architecture, **changes)
    assert outcome.kind == outcomes.RIGHT, f"{outcome.detail}\n{outcome.output[-4000:]}"


def test_interleaved_experts_take_new_weights(target, tmp_path):
    from safetensors.torch import load_file, save_file

    _, model = gpt_oss_mxfp4()
    other = shutil.copytree(model, tmp_path / "other")
    weights = load_file(Path(model, "model.safetensors"))
    weights |= {name: x.roll(1, 0) for name, x in weights.items() if "gate_up_proj" in name}
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    arguments = {"worker_extension_cls": f"{in_engine.__name__}.Extension"}
    options = Options(
        str(other), "float32", engine_arguments=arguments, environment=IN_PROCESS, **pairs.SIZES
    )
    with target.offline(options) as engine:
        engine.run(in_engine.rpc, "load_from", {"folder": model})
        answers = situations.answer(engine, pairs.PROMPTS, [8, 8], logprobs=3)
    compare.assert_all_greedy(model, answers, "float32")
