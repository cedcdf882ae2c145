"""gpt-oss as it is published: float attention, and stacks of MXFP4 experts with alternating gates."""

from functools import cache

import numpy as np

from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN, base_config
from tests.engines.harness.models.quantised.schemes import Scheme, exponents, pack, round_layer
from tests.engines.harness.models.storage_types import cast
from tests.engines.harness.models.weights import Weights

#: Each of two ranks gets three groups, which like the published 45 fill no whole block of 128.
EXPERTS, INNER = 8, 192
_FLOAT_MODULES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


@cache
def gpt_oss_mxfp4() -> tuple[str, str]:
    """Returns the folders of the checkpoint, and of the float model with the weights that it stands for."""
    config = _config()
    weights, floats, packed = Weights(), {}, {}
    for layer in weights.decoder(config):
        weights.attention(f"{layer}.self_attn", config, qkv_bias=True, output_bias=True)
        weights.random(f"{layer}.self_attn.sinks", config["num_attention_heads"], mean=4.0, deviation=2.0)
        weights.linear(f"{layer}.mlp.router", EXPERTS, HIDDEN, bias=True, gain=2.0)
        # The first gain takes some values beyond the limit.
        for part, outputs, inputs, gain in ("gate_up", 2 * INNER, HIDDEN, 4.0), ("down", HIDDEN, INNER, 0.1):
            name = f"{layer}.mlp.experts.{part}_proj"
            weights.random(f"{name}_bias", EXPERTS, outputs, deviation=0.3)
            weights.linear(name, EXPERTS * outputs, inputs, gain=gain)
            rows = weights.pop(f"{name}.weight").astype(np.float32)
            rounded = round_layer(name, rows, None, Scheme(4, 32, "mx"), "float32")
            floats[name] = cast(rounded.values.reshape(EXPERTS, outputs, inputs).swapaxes(1, 2), "bfloat16")
            packed[f"{name}_blocks"] = pack(rounded.levels, 4, 1, np.uint8).reshape(EXPERTS, outputs, -1, 16)
            packed[f"{name}_scales"] = exponents(rounded.scales).reshape(EXPERTS, outputs, -1)
    others = {name: cast(weight, "bfloat16") for name, weight in weights.items()}
    settings = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": _FLOAT_MODULES}}
    return (
        custom_checkpoint("gpt-oss", config | settings, others | packed),
        custom_checkpoint("gpt-oss in floats", config, others | floats),
    )


def _config():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "truncate": False}
    return base_config(
        "GptOssForCausalLM",
        "gpt_oss",
        torch_dtype="bfloat16",
        num_attention_heads=16,
        head_dim=64,
        attention_bias=True,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=128,
        rope_scaling=yarn | {"beta_fast": 32.0, "beta_slow": 1.0},
        rms_norm_eps=1e-5,
        intermediate_size=INNER,
        num_local_experts=EXPERTS,
        num_experts_per_tok=4,
        experts_per_token=4,
        swiglu_limit=7.0,
    )
