"""Model families, quantised checkpoints, and the binder's account of their layers."""

from types import SimpleNamespace

import lmdeploy
import pytest
import torch

from tests.engines.harness.checks import compare
from tests.engines.harness.models import architectures, checkpoint, custom_checkpoint
from tests.engines.lmdeploy_tests.driver import engine_of
from tests.engines.lmdeploy_tests.scenarios.engine import PROMPT, answer, generates, started


def deepseek_generates():
    generates("deepseek_v2")


def a_latent_cache_keeps_its_block_size():
    with started(checkpoint("deepseek_v3"), cache_tokens=2048) as engine:
        assert engine_of(engine).cache_config.block_size == 128, "the block size was changed"


def images_may_be_float32():
    from lmdeploy.vl.engine import _resolve_mm_feature_dtype

    assert _resolve_mm_feature_dtype(None, lmdeploy.PytorchEngineConfig(dtype="float32")) == torch.float32


def the_vision_tower_takes_the_configs_activation():
    from lmdeploy.pytorch.models.qwen2_vl import VisionMlp

    config = SimpleNamespace(embed_dim=32, mlp_ratio=2, hidden_act="quick_gelu")
    x = torch.linspace(-3, 3, 7)
    activation = VisionMlp(config, torch.float32, "cpu").act
    assert torch.allclose(activation(x), x * (1.702 * x).sigmoid()), "the activation is not quick GELU"


def another_vision_tower_is_refused():
    from lmdeploy.vl.engine import ImageEncoder

    config, weights = architectures.llama()
    llava = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    message = ""
    try:
        ImageEncoder(custom_checkpoint("llava", config | llava, weights), "pytorch")
    except Exception as error:
        message = str(error)
    assert "encoders other than" in message, "it was not refused"


def a_reward_model_gives_its_score():
    from transformers import AutoModel

    config, weights = architectures.qwen2()
    weights.linear("score.0", config["hidden_size"], config["hidden_size"], bias=True)
    weights.linear("score.2", 1, config["hidden_size"], bias=True)
    model = custom_checkpoint("reward", config | {"architectures": ["Qwen2ForRewardModel"]}, weights)
    with started(model) as pipeline:
        (score,) = pipeline.get_reward_score(PROMPT)

    def head(name, x):
        return x @ torch.tensor(weights[f"{name}.weight"]).float().T + torch.tensor(weights[f"{name}.bias"])

    hidden = AutoModel.from_pretrained(checkpoint("qwen2")).float()(torch.tensor([PROMPT]))[0][0, -1]
    expected = head("score.2", head("score.0", hidden).relu()).item()
    assert score == pytest.approx(expected, abs=1e-3), (
        f"the score is {score / expected:.2f} times the model's"
    )


def layers_off_the_kernels(family, dtype):
    """Starts the model, checks its tokens, and returns the classes of the layers that are fallbacks."""
    from dlpatch.engines.lmdeploy.layers.binding import BINDINGS
    from dlpatch.engines.shared import active
    from dlpatch.engines.shared.layers.binder import bind_model
    from dlpatch.kernels import fallbacks

    with fallbacks.diverted() as recorded_at_start, started(checkpoint(family), dtype=dtype) as pipeline:
        completion = answer(pipeline, logprobs=3)
        model = engine_of(pipeline).executor.model_agent.patched_model.get_model()
        with fallbacks.diverted() as recorded_again:
            outcomes = bind_model(model, BINDINGS, active.context(), getattr(torch, dtype))
    assert set(recorded_again) <= set(recorded_at_start), "the start did not record the fallbacks"
    assert outcomes["lm_head"] is outcomes["model.layers.0.self_attn.attn_fwd"] is None
    if family == "awq":
        compare.assert_greedy(checkpoint("awq_dequantised"), PROMPT, completion, dtype)
    elif family == "smooth_quant":
        compare.assert_greedy(checkpoint("smooth_quant_dequantised"), PROMPT, completion, "int8")
    else:
        compare.assert_greedy(checkpoint(family), PROMPT, completion, dtype)
    return {type(model.get_submodule(name)).__name__ for name, outcome in outcomes.items() if outcome}
