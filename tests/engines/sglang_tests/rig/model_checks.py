"""The checks of `patch_checks.py` for faults of models that a tiny checkpoint on a CPU does not show."""

import torch

from tests.engines.sglang_tests.rig.patch_checks import fails_with


@fails_with("state_layer_cache")
def nothing_to_precompile(scheduler):
    """SGLang asks for these only on a device that is named cuda."""
    from sglang.srt.models.nemotron_h import NemotronHForCausalLM, NemotronHMambaDecoderLayer

    from dlpatch.engines.sglang.layers.recurrent.backend import RecurrentBackend, _Mixers

    layer, backend = object.__new__(NemotronHMambaDecoderLayer), object.__new__(RecurrentBackend)
    torch.nn.Module.__init__(layer)
    layer.mixer, layer.layer_id, backend.linear_attn_backend = None, 0, _Mixers()
    assert NemotronHForCausalLM._mamba2_serving_conv_caches(layer, backend) == []


@fails_with("the experts take gelu\\b")
def gemma4_expert_activation(scheduler):
    """In a few layers, the two forms of GELU differ by less than the survey's tolerance."""
    from sglang.srt.models.gemma4_causal import Gemma4MoE
    from transformers import Gemma4TextConfig

    config = Gemma4TextConfig(hidden_size=64, num_experts=4, top_k_experts=2, moe_intermediate_size=32)
    activation = Gemma4MoE(hidden_size=64, layer_id=0, config=config).experts.moe_runner_config.activation
    assert activation == "gelu_tanh", f"the experts take {activation}"
