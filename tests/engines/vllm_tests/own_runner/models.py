"""vLLM's settings for the drafters, and LoRA adapters."""

import json
from functools import cache
from pathlib import Path

from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.architectures import HIDDEN
from tests.engines.harness.models.drafters.separate import drafter, predictable
from tests.engines.harness.models.tokenizer import VOCABULARY_SIZE
from tests.engines.harness.models.weights import Weights

__all__ = ["ALL_PROJECTIONS", "adapter", "predictable", "speculation"]


def speculation(method, drafts, **more):
    """Returns a `speculative_config` for the model `predictable()`."""
    source = (
        {"prompt_lookup_min": 1, "prompt_lookup_max": 3} if method == "ngram" else {"model": drafter(method)}
    )
    return {"method": method, "num_speculative_tokens": drafts, **source, **more}


_SHAPES = {
    "self_attn.q_proj": (512, HIDDEN),
    "self_attn.k_proj": (256, HIDDEN),
    "self_attn.v_proj": (256, HIDDEN),
    "self_attn.o_proj": (HIDDEN, 512),
    "mlp.gate_proj": (512, HIDDEN),
    "mlp.up_proj": (512, HIDDEN),
    "mlp.down_proj": (HIDDEN, 512),
}
ALL_PROJECTIONS = tuple(name.partition(".")[2] for name in _SHAPES)


@cache
def adapter(base, rank, modules=ALL_PROJECTIONS):
    """A LoRA adapter in PEFT's form, for a model of Qwen3's shape. The reference takes it for a model."""
    shapes = {f"model.layers.{layer}.{name}": shape for layer in (0, 1) for name, shape in _SHAPES.items()}
    weights = Weights()
    for name, (outputs, inputs) in (shapes | {"lm_head": (VOCABULARY_SIZE, HIDDEN)}).items():
        if name.endswith(modules):
            weights.linear(f"base_model.model.{name}.lora_A", rank, inputs)
            weights.random(
                f"base_model.model.{name}.lora_B.weight", outputs, rank, deviation=0.15 / rank**0.5
            )
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": list(modules)}
    files = {"adapter_config.json": settings | {"base_model_name_or_path": base}}
    config = json.loads((Path(base) / "config.json").read_text())
    return custom_checkpoint("adapter", config, weights, files, weights_file="adapter_model.safetensors")
