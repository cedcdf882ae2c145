"""Every layer of a real SGLang model is on the kernels, needs none, or is recorded as a fallback."""

from functools import partial
from unittest import mock

import pytest

from tests.engines.harness.models import checkpoint
from tests.engines.harness.running.processes import EngineError

pytestmark = pytest.mark.on_host

LATENT = {
    "the absorbed up-projection of latent attention has no op",
    "MoEGate has no op",
}


def bind(build):
    """Builds a model. Returns it, the outcome of each layer, and the fallbacks that were recorded."""
    import torch

    from dlpatch.engines.sglang.layers.binding import BINDINGS
    from dlpatch.engines.shared import active
    from dlpatch.engines.shared.layers.binder import bind_model, recording_arguments
    from dlpatch.kernels import fallbacks

    with recording_arguments(BINDINGS):
        model = build()
    with fallbacks.diverted() as recorded:
        outcomes = bind_model(model, BINDINGS, active.context(), torch.float32)
    return model, outcomes, {reason.partition(", so")[0] for reason in recorded}


def bind_checkpoint(scheduler, path):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.model_loader import get_model

    # Otherwise this model would share the rotary embedding of the scheduler's model.
    factory._ROPE_DICT.clear()
    build = partial(
        get_model,
        model_config=ModelConfig(path, dtype="float32"),
        load_config=scheduler.tp_worker.model_runner.load_config,
        device_config=DeviceConfig("cpu"),
    )
    model, outcomes, recorded = bind(build)
    with_weights = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    return with_weights - outcomes.keys(), recorded


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        *((family, set()) for family in ("llama", "qwen2", "qwen3", "mistral", "qwen3_moe", "mixtral")),
        ("deepseek_v2", LATENT),
        ("deepseek_v3", LATENT),
    ],
)
def test_a_family_has_only_its_real_fallbacks(bench, family, expected):
    assert bench(bind_checkpoint, checkpoint(family)) == (set(), expected)


def bind_unusual_layers(scheduler):
    import torch
    from sglang.srt.layers.activation import QuickGELU
    from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm
    from sglang.srt.layers.rotary_embedding.mrope import MRotaryEmbedding

    def build():
        return torch.nn.ModuleDict(
            {
                "usual_norm": RMSNorm(8),
                "norm": RMSNorm(8, fp32_residual=True),
                "gemma_norm": GemmaRMSNorm(8),
                "rotary": MRotaryEmbedding(8, 8, 16, 10000, True, torch.float32, mrope_section=[2, 1, 1]),
                "activation": QuickGELU(),
                "linear": torch.nn.Linear(8, 8),
            }
        )

    layers, outcomes, recorded = bind(build)
    assert recorded == {outcome.reason for outcome in outcomes.values() if outcome}
    on_kernels = [name for name, module in layers.items() if "forward" in vars(module)]
    return on_kernels, {name: (outcome.op, outcome.reason) for name, outcome in outcomes.items() if outcome}


def test_a_layer_that_keeps_sglangs_forward_is_recorded_with_its_reason(bench):
    on_kernels, reasons = bench(bind_unusual_layers)
    assert on_kernels == ["usual_norm", "gemma_norm", "rotary"]
    assert reasons == {
        "norm": ("rms_norm", "an RMSNorm has fp32_residual"),
        "activation": ("layer", "QuickGELU has no op"),
        "linear": ("linear", "Linear has none of the quantisation methods that dlpatch binds"),
    }


def bind_with_an_argument_of_a_later_release(scheduler):
    import torch
    from sglang.srt.layers.layernorm import RMSNorm

    initialise = RMSNorm.__init__

    def later(self, hidden_size, weight_offset=0.0):
        initialise(self, hidden_size)

    with mock.patch.object(RMSNorm, "__init__", later):
        bind(lambda: torch.nn.ModuleDict({"usual": RMSNorm(8, 0.0), "odd": RMSNorm(8, 1.0)}))


def test_an_unknown_argument_stops_the_start_unless_it_has_its_default(bench):
    with pytest.raises(EngineError, match=r"the layer odd \(RMSNorm\) an argument .* `weight_offset=1.0`"):
        bench(bind_with_an_argument_of_a_later_release)
