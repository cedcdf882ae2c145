"""A checkpoint whose activations overflow float16 at one token, and nowhere else."""

from tests.engines.harness.models import custom_checkpoint
from tests.engines.harness.models.architectures import qwen2

#: The byte "!", which the model never chooses by itself.
OVERFLOWING = ord("!")
CHANNEL = 1


def overflowing_checkpoint() -> str:
    """Only that token has anything in one channel, which the first MLP squares and makes huge."""
    config, weights = qwen2()
    weights["model.embed_tokens.weight"][:, CHANNEL] = 0
    weights["model.embed_tokens.weight"][OVERFLOWING, CHANNEL] = 16
    weights["model.layers.0.self_attn.o_proj.weight"][CHANNEL] = 0
    for name in ("gate_proj", "up_proj"):
        weights[f"model.layers.0.mlp.{name}.weight"][0, CHANNEL] = 1024
    return custom_checkpoint("overflowing", config, weights)
